"""What a GPU's kernels show: why it was idle, exposed communication, and one costly operation.

Kernels cover a few steps. A finding gives their figures, and its cost is their share of the job.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from profd.diagnosis.checks.expensive import is_as_expected, layer_of
from profd.diagnosis.follow import FOR_COMMUNICATION
from profd.diagnosis.gaps import describe_gap, place_in
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.wording import and_others, quoted, seconds, took
from profd.kernels.timeline import Timeline, total, without_steps
from profd.summaries.building.intervals import intersection
from profd.summaries.names import Name, Role, is_data
from profd.summaries.tables import length
from profd.text import count

FOR_LAUNCHES = (
    "Launch fewer, larger kernels: a larger batch, torch.compile, fused optimizers or CUDA graphs. "
    "A faster GPU will not help."
)

_SEE_LAYERS = "`profctl stats --by scope` shows each layer's time on the CPU and in kernels"
_MIN_RECORDS = 100  # of one GPU, to judge it by
_MIN_SHARE = 0.2  # of the GPU's time
_MIN_UNEXPLAINED_SHARE = 0.5
_MIN_SYNC_SHARE = 0.1  # less, since one line is to blame and it is easy to mend
_MIN_EXPENSIVE_SHARE = 0.5  # of the compute kernels' time
_MIN_EXPENSIVE_FACTOR = 4  # times that of the next operation
_MIN_OPERATIONS = 5
# A model should spend its time in these.
_HEAVY_MATH = re.compile(r"gem[mv]|conv(?!ert)|cutlass|cudnn|xmma|nvjet|Cijk|flash|fmha|attn", re.I)
_ONE_OPERATION = ("operator", "cpu_op")  # categories; the others hold many


def _judged(job: Job) -> list[Timeline]:
    return [
        each
        for each in job.timelines
        if length(each.records) >= _MIN_RECORDS and total(each.compute)
    ]


def _worst(
    job: Job, time: Callable[[Timeline], int], threshold: float
) -> tuple[Timeline | None, int]:
    """Returns the GPU with the largest share of `time`, if that reaches the threshold.

    Also returns how many other GPUs reach it.
    """
    found = [each for each in _judged(job) if time(each) >= threshold * each.span]
    return max(found, key=lambda each: time(each) / each.span, default=None), len(found) - 1


def _subject(job: Job, gpu: Timeline) -> str:
    steps = len(gpu.profile.steps)
    when = count(steps, "step") if steps else took(gpu.span)
    return f"In {when} with kernels, GPU {gpu.device} of {job.who(gpu.profile.pid)}"


def _of_span(time: int, gpu: Timeline) -> str:
    return f"{took(time)} of {took(gpu.span)}, or {time / gpu.span:.0%}"


def _figures(job: Job, gpu: Timeline, time: int) -> dict[str, Any]:
    loop, share = job.summary.processes[gpu.profile.pid].steps, time / gpu.span
    return {
        "share": round(share, 3),
        "cost_s": seconds(share * max(loop.span if loop else 0, gpu.span)),
        "steps": len(gpu.profile.steps),
        "device": gpu.device,
        "observed_s": seconds(gpu.span),
    }


def input_bound(job: Job) -> Iterator[Finding]:
    gpu, others = _worst(job, lambda each: each.split_idle().for_data, _MIN_SHARE)
    if not gpu:
        return
    profile, idle = gpu.profile, gpu.split_idle().for_data
    waits = {name: each.total for name, each in job.names.items() if is_data(name)}
    name, waiting = max(waits, key=waits.__getitem__), profile.time_in(Role.DATA)
    message = f"{_subject(job, gpu)} was idle for {_of_span(idle, gpu)}, while it waited for data."
    if steps := total(step_times := profile.ranges.time_of(profile.steps)):
        waited = total(intersection(waiting, step_times))
        message += f" {quoted(name)} took {took(waited)}, or {waited / steps:.0%} of the steps."
    yield job.finding(
        "input_bound",
        profile.pid,
        message + and_others(others),
        place_in(profile, (name,), intersection(waiting, gpu.host_gaps)),
        "Load further ahead, in other processes: a DataLoader with more num_workers and with "
        "pin_memory. Fetch the next batch before anything that waits for the GPU, such as .item().",
        range=name.name,
        waited_s=seconds(idle),
        **_figures(job, gpu, idle),
    )


def communication(job: Job) -> Iterator[Finding]:
    """Judges the rank that waits least, since any longer wait is caused by a late rank."""
    gpus = _judged(job)
    gpu = min(gpus, key=lambda each: each.exposed / each.span, default=None)
    if not gpu or gpu.exposed < _MIN_SHARE * gpu.span:
        return
    times = _communication_by_name(gpu)
    name, overlapped = times.most_common(1)[0][0], 1 - gpu.exposed / total(gpu.communication)
    yield job.finding(
        "communication",
        gpu.profile.pid,
        f"{_subject(job, gpu)} spent {_of_span(gpu.exposed, gpu)}, in communication that no "
        f"compute overlapped.{and_others(len(gpus) - 1)} Only {overlapped:.0%} of its "
        "communication was overlapped. That includes any wait for a late rank whose kernels are "
        "not here.",
        f"{quoted(name)} takes the most; `profctl stats --by gpu` compares the ranks",
        FOR_COMMUNICATION,
        range=name.name,
        waited_s=seconds(gpu.exposed),
        **_figures(job, gpu, gpu.exposed),
    )


def _communication_by_name(gpu: Timeline) -> Counter[Name]:
    records, times = gpu.records, Counter[Name]()
    chosen = records["is_communication"]
    durations = (records["stop"] - records["start"])[chosen].tolist()
    for number, time in zip(records["name"][chosen].tolist(), durations, strict=True):
        times[gpu.profile.ranges.name_of(number)] += time
    return times


def needless_sync(job: Job) -> Iterator[Finding]:
    gpu, others = _worst(job, lambda each: each.split_idle().after_waits, _MIN_SYNC_SHARE)
    if not gpu:
        return
    idle, worst = gpu.split_idle().after_waits, gpu.waits[0]
    yield job.finding(
        "needless_sync",
        gpu.profile.pid,
        f"{_subject(job, gpu)} ran dry for {_of_span(idle, gpu)}, because the program had waited "
        f"for it and so had launched nothing ahead. {took(worst.cost)} of that followed "
        f"{count(worst.calls, 'wait')} at one place, in {quoted(worst.call)}." + and_others(others),
        place_in(gpu.profile, worst.scope, worst.times),
        "Keep that value on the GPU, or read it less often. .item(), .cpu(), .tolist(), printing a "
        "tensor and `if tensor:` all wait, as does a copy to the GPU without non_blocking=True.",
        range=worst.scope[-1].name if worst.scope else None,
        count=worst.calls,
        **_figures(job, gpu, idle),
    )


def _waiting_for_launches(job: Job, gpu: Timeline) -> int:
    """Returns the time for which a GPU waited for launches, without the cost of profiling.

    That cost is taken to be the time by which the captured steps outlast usual ones.
    """
    loop, steps = job.summary.processes[gpu.profile.pid].steps, len(gpu.profile.steps)
    has_others = loop and steps and loop.timing.count > 2 * steps
    overhead = gpu.span - steps * loop.timing.quantile(0.5) if loop and has_others else 0
    return int(gpu.split_idle().launching - max(overhead, 0))


def launch_bound(job: Job) -> Iterator[Finding]:
    """Reports `launch_bound` for many short gaps, or `gpu_idle` for a few long ones."""
    gpu, others = _worst(job, lambda each: _waiting_for_launches(job, each), _MIN_SHARE)
    if not gpu:
        return
    idle, time = gpu.split_idle(), _waiting_for_launches(job, gpu)
    message = f"{_subject(job, gpu)} waited for the CPU for {_of_span(idle.launching, gpu)}"
    if 2 * idle.in_short_gaps >= idle.launching:
        records = length(gpu.records)
        message += (
            f", mostly in gaps under 1 ms. It ran {records:,} kernels and copies, which took "
            f"{took(total(gpu.busy) / records)} each."
        )
        check, where = "launch_bound", _SEE_LAYERS
        remedy, more = FOR_LAUNCHES, {}
    else:
        (gap,) = gpu.longest_gaps(1, only_unexplained=True)
        message += f", mostly in long gaps. The longest took {took(gap.stop - gap.start)}."
        check, where = "gpu_idle", f"in that gap, {describe_gap(gpu.profile, gap)}"
        remedy = "Make that work cheaper, or move it to another process or to the GPU."
        name = doing[-1].name if (doing := without_steps(gap.doing)) else None
        more = {"utilization": round(100 - 100 * gpu.idle / gpu.span, 1), "range": name}
    message += and_others(others)
    figures = _figures(job, gpu, time) | more
    yield job.finding(check, gpu.profile.pid, message, where, remedy, **figures)


def gpu_idle(job: Job) -> Iterator[Finding]:
    """Reports idle time that the launches do not explain, as when none were recorded."""
    gpu, others = _worst(
        job, lambda each: each.idle - total(each.host_gaps), _MIN_UNEXPLAINED_SHARE
    )
    if gpu:
        yield job.finding(
            "gpu_idle",
            gpu.profile.pid,
            f"{_subject(job, gpu)} was idle for {_of_span(gpu.idle, gpu)}.{and_others(others)} Its "
            "launches were in time or are not in the trace, so profd cannot tell why.",
            "`profctl stats --by gpu` lists the longest gaps",
            "Look at those gaps in `profctl view`: for another process on that GPU, or for a "
            "stream that waits for an event.",
            utilization=round(100 - 100 * gpu.idle / gpu.span, 1),
            range=None,
            **_figures(job, gpu, gpu.idle),
        )


def _time_by_operation(gpu: Timeline) -> dict[str, Counter[Name]]:
    """Groups kernel time by the layer or operator that launched it, or else by the kernel."""
    records, profile, found = gpu.records, gpu.profile, dict[str, Counter[Name]]()
    chosen = records["is_kernel"] & ~records["is_communication"]
    columns = records["name"], records["launcher"], records["stop"] - records["start"]
    for number, launcher, time in zip(*(each[chosen].tolist() for each in columns), strict=True):
        kernel, scope = profile.ranges.name_of(number), profile.scope_of(launcher)
        key = layer_of(scope[-1]) if scope and scope[-1].category in _ONE_OPERATION else kernel.name
        found.setdefault(key, Counter())[kernel] += time
    return found


def expensive_operation(job: Job) -> Iterator[Finding]:
    for gpu in _judged(job)[:1]:  # ranks run the same model
        kernels = _time_by_operation(gpu)
        times = Counter({key: each.total() for key, each in kernels.items()})
        if len(times) < _MIN_OPERATIONS:
            return
        (top, time), (second, runner_up) = times.most_common(2)
        kernel, share = kernels[top].most_common(1)[0][0], time / times.total()
        threshold = max(_MIN_EXPENSIVE_FACTOR * runner_up, _MIN_SHARE * gpu.span)
        is_expected = _HEAVY_MATH.search(kernel.name) or is_as_expected(job, top)
        if share < _MIN_EXPENSIVE_SHARE or time < threshold or is_expected:
            return
        mostly = f", mostly in {quoted(kernel)}" * (kernel.name != top)
        yield job.finding(
            "expensive_operation",
            gpu.profile.pid,
            f"{_subject(job, gpu)} spent {share:.0%} of its compute time on {quoted(top)}: "
            f"{took(time)}{mostly}. The next, {quoted(second)}, takes {took(runner_up)}.",
            job.site_of(top) if mostly else f"the kernel {quoted(kernel)}",
            "Speed this up before anything else; `profctl stats --by kernel` lists the kernels.",
            range=top,
            kernel=kernel.name,
            self_s=seconds(time),
            count=int(gpu.profile.named(gpu.records, kernel.__eq__).sum()),
            **_figures(job, gpu, time) | {"share": round(share, 3)},
        )
