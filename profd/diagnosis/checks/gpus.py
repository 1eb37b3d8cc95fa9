"""A GPU that waits for launches, is idle for some other reason, is throttled or has failed."""

from collections import Counter
from collections.abc import Iterator

from profd.diagnosis.checks.kernels import FOR_LAUNCHES
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.throttling import FOR_THROTTLING, throttled
from profd.diagnosis.wording import SECOND, and_others, iterations, quoted, seconds, took, when
from profd.gpu_names import Work
from profd.summaries.names import STEPS, Name, loop_name
from profd.summaries.reading.loops import GPU_STEPS, Loop
from profd.summaries.timing import GpuUse

_IDLE_BELOW = 50  # percent of utilization
_BUSY_ABOVE = 80  # a GPU that is this busy has little to gain from faster launches
_MIN_OBSERVED = 2 * SECOND
_MAX_BEYOND_STEPS = 1.2  # the readings' time, against that of the finished steps
_MIN_DRY_SHARE = 0.5  # of the steps, and of backward, for a job to be launch-bound


def _loops_with_gpus(job: Job) -> dict[int, Loop]:
    return {pid: loop for pid, loop in job.loops.items() if job.summary.processes[pid].gpus}


def _use_in_steps(job: Job) -> GpuUse | None:
    """The counters' readings over the steps, by the GPU's clock where that is known."""
    loops = {loop.name for loop in _loops_with_gpus(job).values()}
    is_timed = any(GPU_STEPS in job.summary.processes[pid].loops for pid in job.loops)
    use = GpuUse()
    for name, timing in job.names.items():
        if loop_name(name) in loops and (name.work is Work.GPU) == is_timed:
            use.add(timing.gpu)
    in_steps = sum(loop.span for loop in job.loops.values() if loop.name == STEPS)
    if in_steps and use.observed > _MAX_BEYOND_STEPS * in_steps:
        return None  # the last step never ended, as when a program idles after training
    return use if use.observed >= _MIN_OBSERVED else None


def launch_bound(job: Job) -> Iterator[Finding]:
    found = [
        (process.gpu.dry / loop.span, pid, loop)
        for pid, process in job.processes
        if (loop := job.loops.get(pid))
        and loop.name == STEPS
        and loop.span >= _MIN_OBSERVED
        and process.gpu.dry_while_launching >= _MIN_DRY_SHARE * loop.span
        and process.gpu.dry_in_backward >= _MIN_DRY_SHARE * process.gpu.backward > 0
    ]
    if not found:
        return
    share, pid, loop = max(found, key=lambda each: each[0])
    # Events show that the queue stayed empty, but not how much of that time the kernels took.
    figure = f"up to {(share := min(share, 1)):.0%}"
    if use := _use_in_steps(job):
        if 100 * use.busy / use.observed > _BUSY_ABOVE:
            return
        figure = f"{(share := min(share, 1 - use.busy / use.observed)):.0%}"
    yield job.finding(
        "launch_bound",
        pid,
        f"The GPU of {job.who(pid)} finished its kernels as fast as the CPU launched them, "
        f"forward and backward, and was idle for {figure} of its {loop.count:,} {iterations(loop)}."
        + and_others(len(found) - 1),
        "`profctl stats --by scope` shows how long each layer takes to launch",
        FOR_LAUNCHES,
        share=round(share, 3),
        cost_s=seconds(share * loop.span),
        steps=loop.count,
    )


def _idlest(job: Job, loops: set[str]) -> tuple[Name, float] | None:
    """The range in whose own time the GPUs idled the longest."""
    idle: Counter[Name] = Counter()
    for path, timing in job.scopes.items():
        if path[-1].work is not Work.GPU:
            time = int(timing.gpu.observed - timing.gpu.busy)
            idle[path[-1]] += time
            idle.subtract(dict.fromkeys(path[-2:-1], time))
    inner = ((name, time) for name, time in idle.most_common() if loop_name(name) not in loops)
    return next(inner, None)


def gpu_idle(job: Job) -> Iterator[Finding]:
    if not (use := _use_in_steps(job)):
        return
    observed, busy, loops = use.observed, use.busy, _loops_with_gpus(job)
    if (utilization := 100 * busy / observed) >= _IDLE_BELOW:
        return
    pid, loop = next(iter(loops.items()))
    message = (
        f"The GPUs of {job.who(pid)} were busy {utilization:.0f}% of the time in its "
        f"{loop.count:,} {iterations(loop)}."
    )
    where, name = "`profctl stats --by code` shows what the CPU was doing", None
    idlest = _idlest(job, {each.name for each in loops.values()})
    if idlest and idlest[1] > (observed - busy) / 4:
        name = idlest[0].name
        message += f" They idled longest in {quoted(name)}: {took(idlest[1])}."
        where = job.site_of(name)
    yield job.finding(
        "gpu_idle",
        pid,
        message,
        where,
        "The CPU is not keeping them fed. Move that work to other processes, avoid .item() and "
        "other waits within a step, and try a larger batch, torch.compile or CUDA graphs.",
        utilization=round(utilization, 1),
        observed_s=seconds(observed),
        cost_s=seconds((1 - busy / observed) * loop.span),
        range=name,
    )


def throttling(job: Job) -> Iterator[Finding]:
    for pid, _ in job.gpus:
        if not (found := throttled(job, pid)):
            continue
        clock, heat = (job.summary.levels.get((pid, name)) for name in ("sm_clock", "temperature"))
        message = (
            f"{job.who(pid)} was throttled for {took(found.time)}, {found.share:.0%} of the "
            f"time, by {' and '.join(found.reasons)}."
        )
        cost = None
        if clock and clock.lowest < clock.highest:
            message += f" Its clock ranged from {clock.lowest:.0f} to {clock.highest:.0f} MHz."
            cost = seconds(min(clock.time * (1 - clock.mean / clock.highest), found.time))
        message += f" It reached {heat.highest:.0f} C." if heat else ""
        where = "its counters `throttle_reasons`, `sm_clock` and `temperature`"
        yield job.finding(
            "throttling",
            pid,
            message,
            where,
            FOR_THROTTLING,
            **found.evidence(job, pid),
            cost_s=cost,
        )


def gpu_faults(job: Job) -> Iterator[Finding]:
    for pid, process in job.gpus:
        for name, mark in process.marks.items():
            if name.startswith("Xid") or name == "GPU failed":
                what = (
                    f"failed: {mark.args['reason']}"
                    if "reason" in mark.args
                    else f"reported {name}"
                )
                yield job.finding(
                    "crash",
                    pid,
                    f"At {when(mark.at)}, {job.who(pid)} {what}.",
                    "`dmesg` has the driver's own message",
                    "Look the error up in NVIDIA's list of Xids: some are a program's fault, and "
                    "others call for a reset of the GPU.",
                    time=seconds(mark.at),
                    **mark.args,
                )
