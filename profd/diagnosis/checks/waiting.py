"""Steps that wait all along: for data, or for other ranks."""

from collections import Counter
from collections.abc import Iterator

from profd.diagnosis.follow import FOR_COMMUNICATION
from profd.diagnosis.job import Finding, Job, weights_of
from profd.diagnosis.waits import follow_data, is_at_a_queue
from profd.diagnosis.wording import SECOND, and_others, iterations, quoted, seconds, took
from profd.evidence import LOADER_START
from profd.stacks import Stack
from profd.summaries.names import is_communication
from profd.summaries.reading.processes import Wait
from profd.summaries.reading.summary import Sampled
from profd.summaries.tables import NOT_TRAINING, PHASES

_MIN_SHARE = 0.2  # of the training time
_MIN_TIME = SECOND // 2
_MIN_SAMPLED_TIME = 2 * SECOND
_MAX_SAMPLED = 16  # processes
_MIN_WAITS = 5
_KEEP_WORKERS = "Its workers start anew for each epoch: set persistent_workers=True. "


def _cost_of(job: Job, pid: int, phase: str, wait: Wait, excused: float = 0) -> tuple[float, float]:
    """Returns the phase's time and its share of training, or zeros if that does not matter."""
    phases, loop = job.summary.processes[pid].phases, job.loops[pid]
    span = max(loop.span - sum(int(loop.blocks[each].sum()) for each in NOT_TRAINING), 1)
    # The longest wait is start-up or one slow step.
    steady = min(wait.steady, phases[phase]) - excused
    is_enough = job.is_foreign or (wait.count >= _MIN_WAITS and steady >= _MIN_TIME)
    matters = is_enough and steady >= _MIN_SHARE * span
    return (phases[phase], min(phases[phase] / span, 1)) if matters else (0, 0)


def _data_waits(job: Job, pid: int) -> dict[str, Wait]:
    waits = job.summary.processes[pid].for_data.items()
    return {name: wait for (tid, name), wait in waits if tid == job.main_tid(pid)}


def _together(waits: list[Wait]) -> Wait:
    longest = max((each.longest for each in waits), default=0)
    return Wait(sum(each.count for each in waits), sum(each.total for each in waits), longest)


def input_bound(job: Job) -> Iterator[Finding]:
    if not any(_data_waits(job, pid) for pid in job.loops):
        yield from _input_bound_by_samples(job)
        return
    costs = {
        pid: _cost_of(job, pid, "data", _together(list(_data_waits(job, pid).values())))
        for pid in job.loops
    }
    if not (costs := {pid: cost for pid, cost in costs.items() if cost[0]}):
        return
    pid = max(costs, key=lambda each: costs[each][1])
    (time, share), loop, waits = costs[pid], job.loops[pid], _data_waits(job, pid)
    name = max(waits, key=lambda each: waits[each].total)
    cause = follow_data(job, pid, (loop.warm_from or loop.first.start, loop.end), name)
    starts = waits.get(LOADER_START, Wait())
    restarts_matter = starts.count > 1 and starts.steady >= _MIN_SHARE * time
    yield job.finding(
        cause.check or "input_bound",
        pid,
        f"{job.who(pid)} spent {share:.0%} of its training time waiting for data, in "
        f"{quoted(name)}: "
        f"{took(time)} over {loop.count:,} {iterations(loop)}."
        + f"{and_others(len(costs) - 1)} {cause.text}".rstrip(),
        cause.where,
        _KEEP_WORKERS * restarts_matter + (cause.remedy or ""),
        range=name,
        share=round(share, 3),
        waited_s=seconds(time),
        cost_s=seconds(time),
        steps=loop.count,
        **cause.evidence,
    )


def _waits_for_a_batch(stack: Stack, has_steps: bool) -> bool:
    """Whether a stack is in PyTorch's DataLoader or, in a job with steps, reads a queue."""
    frames = stack.frames
    if any(each.function == "_worker_loop" for each in frames):
        return False
    if (
        has_steps
        and is_at_a_queue(stack)
        and any(each.function.endswith(("get", "recv")) for each in frames)
    ):
        return True
    return any(
        each.file.endswith("data/dataloader.py") and each.function.endswith("__next__")
        for each in frames
    )


def _input_bound_by_samples(job: Job) -> Iterator[Finding]:
    """Finds waits for data from samples, for a job with no ranges around them."""
    stepping = [pid for pid, process in job.processes if process.steps]

    def is_a_wait(sampled: Sampled) -> bool:
        is_its_own = sampled.group == job.group and (sampled.is_leading or not stepping)
        return is_its_own and _waits_for_a_batch(sampled.stack, bool(stepping))

    if weights_of(job.summary, is_a_wait).total() < _MIN_SAMPLED_TIME:
        return
    # Its workers may come and go, so a trainer is among those that lived the longest.
    pids = stepping or sorted(job.pids, key=lambda pid: job.lifetime(pid)[0] - job.lifetime(pid)[1])
    waits: Counter[int] = Counter()
    for sampled, weight in job.engine.of_processes(pids[:_MAX_SAMPLED], job.window).samples.items():
        pid, tid = sampled.thread or (0, 0)
        if tid == job.main_tid(pid) and _waits_for_a_batch(sampled.stack, bool(stepping)):
            waits[pid] += weight
    for pid, time in waits.most_common(1):
        process = job.summary.processes[pid]
        first, last = (
            (process.steps.first.start, process.steps.end) if process.steps else job.lifetime(pid)
        )
        if process.steps and process.steps.warm_from:
            # The wait cannot exceed the steps' time outside their phases, or the GPU's idle time.
            blocks = process.steps.blocks
            known = sum(int(blocks[each].sum()) for each in PHASES)
            time = min(
                time,
                process.gpu.dry if process.gpu_steps else last - process.steps.warm_from - known,
            )
        if time < max(_MIN_SAMPLED_TIME, _MIN_SHARE * (last - first)):
            return
        cause, share = follow_data(job, pid, (first, last), None), time / (last - first)
        yield job.finding(
            cause.check or "input_bound",
            pid,
            f"Samples find {job.who(pid)} waiting for its data {share:.0%} of the time: "
            f"{took(time)}. {cause.text}".strip(),
            cause.where,
            cause.remedy or "",
            share=round(share, 3),
            waited_s=seconds(time),
            cost_s=seconds(time),
            **cause.evidence,
        )


def other_work_of(job: Job, pid: int) -> int:
    """Its time in evaluation and the like, in which the other ranks may wait for it."""
    return sum(job.summary.processes[pid].phases[each] for each in (*NOT_TRAINING, "gc"))


def communication(job: Job) -> Iterator[Finding]:
    most_other_work = max((other_work_of(job, pid) for pid in job.loops), default=0)
    costs = {
        pid: _cost_of(
            job,
            pid,
            "communication",
            job.summary.processes[pid].for_others,
            most_other_work - other_work_of(job, pid),
        )
        for pid in job.loops
    }
    if not costs or not min(costs.values())[0]:  # then some rank is late, and the rest wait for it
        return
    pid = min(costs, key=costs.__getitem__)  # the shortest wait is due to the network alone
    (time, share), loop = costs[pid], job.loops[pid]
    name = max(filter(is_communication, job.names), key=lambda each: job.names[each].total)
    yield job.finding(
        "communication",
        pid,
        f"{job.who(pid)} spent {share:.0%} of its training time in communication that no work "
        f"overlapped: {took(time)} over {loop.count:,} {iterations(loop)}."
        + and_others(len(costs) - 1),
        f"{quoted(name)} takes the most; `profctl stats --by rank` compares the ranks",
        FOR_COMMUNICATION,
        range=name.name,
        share=round(share, 3),
        waited_s=seconds(time),
        cost_s=seconds(time),
        steps=loop.count,
    )
