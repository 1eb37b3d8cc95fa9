"""One operation that outweighs all the others."""

from collections import Counter
from collections.abc import Iterator

from profd.diagnosis.job import Finding, Job
from profd.diagnosis.wording import SECOND, quoted, seconds, took
from profd.gpu_names import Work
from profd.summaries.names import COMMUNICATION, OTHER_NAMES, Name, Role, loop_name, roles_of

_MIN_SHARE = 0.5  # of all the names' self time
_MIN_FACTOR = 4  # times that of the next name
_MIN_NAMES = 5
_MIN_SHARE_OF_STEPS = 0.2
_MIN_TIME = SECOND // 2
_MIN_CALLS = 5
_WAITS = Role.DATA | Role.COMMUNICATION | Role.NOT_TRAINING | Role.GC | Role.CUDA_CALL
_WHOLE_PHASES = ("backward", "optimizer", "compiled")  # categories; each holds many operations


def _is_work(name: Name, loops: set[str]) -> bool:
    waits = roles_of(name) & _WAITS or name.category == "synchronize"
    return not (waits or name.work is Work.GPU or name == OTHER_NAMES or loop_name(name) in loops)


def layer_of(name: Name) -> str:
    return name.name.removesuffix(".backward") if name.category == "operator" else name.name


def is_as_expected(job: Job, top: str) -> bool:
    """Whether `top` is a whole phase, or a layer with at least half of the parameters."""
    sizes = {name.name: each.parameters for name, each in job.names.items() if each.parameters}
    is_phase = any(name.name == top and name.category in _WHOLE_PHASES for name in job.names)
    return is_phase or sizes.get(top, 0) >= _MIN_SHARE * max(sizes.values(), default=0) > 0


def expensive_operation(job: Job) -> Iterator[Finding]:
    loops = {loop.name for loop in job.loops.values()}
    times, calls = Counter[str](), Counter[str]()
    for name, timing in job.names.items():
        if timing.count >= _MIN_CALLS and _is_work(name, loops):
            layer = layer_of(name)
            # One long call is a slow step, and no standing cost.
            times[layer] += int(timing.own * min(timing.quantile(0.75) / (timing.mean or 1), 1))
            calls[layer] = max(calls[layer], timing.count)
    if len(times) < _MIN_NAMES:
        return
    (top, time), (second, runner_up) = times.most_common(2)
    processes = [process for _, process in job.processes]
    if any(name.category == COMMUNICATION for name in job.names):  # it may be where ranks wait
        time -= sum(process.for_others.total for process in processes)
    if any(process.gpu.backward for process in processes):
        # The CPU blocks at whichever launch finds the queue full, and that costs nothing.
        time = min(time, sum(process.gpu.dry for process in processes))
    in_steps = sum(loop.timing.total for loop in job.loops.values())
    share = time / max(times.total(), 1)
    threshold = max(_MIN_FACTOR * runner_up, _MIN_TIME, _MIN_SHARE_OF_STEPS * in_steps)
    if share < _MIN_SHARE or time < threshold or is_as_expected(job, top):
        return
    pid = next(iter(job.loops), job.pids[0])
    whose = job.who(pid) if len(job.loops) < 2 else "the job"
    window = (job.loops[pid].first.start, job.loops[pid].end) if job.loops else job.lifetime(pid)
    yield job.finding(
        "expensive_operation",
        pid,
        f"{quoted(top)} takes {share:.0%} of the work in {whose}: {took(time)} of its "
        f"own in {calls[top]:,} calls. The next, {quoted(second)}, takes {took(runner_up)}.",
        job.place_within(pid, top, window) or job.site_of(top),
        "Speed this up before anything else; `profctl stats --by code` shows its lines. On a "
        "GPU, a range that waits for earlier kernels is charged with their time.",
        range=top,
        share=round(share, 3),
        self_s=seconds(time),
        cost_s=seconds(time / max(len(job.loops), 1)),
        count=calls[top],
    )
