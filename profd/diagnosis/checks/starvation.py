"""A job that was short of cores throughout. A shortage that begins later is a slowdown."""

from collections.abc import Iterator

from profd import evidence
from profd.diagnosis.contention import time_without_a_core, what_had_the_core
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.wording import SECOND, and_others, iterations, seconds, took
from profd.summaries.tables import Window

_MIN_COST = 2 * SECOND
_MIN_SHARE = 1 / 3
# Threads that keep all their cores busy get in one another's way a little, at no loss.
_MIN_SHARE_FOR_THREADS = 0.5


def _lost(job: Job, pid: int) -> tuple[float, Window]:
    """Its time without a core, and the window in which that was measured."""
    process, loop = job.summary.processes[pid], job.loops.get(pid)
    if loop and loop.warm_from and not loop.is_concurrent:
        wall, cpu, delay, dry = (
            float(loop.blocks[each].sum()) for each in ("duration", "cpu_time", "run_queue", "dry")
        )
        lost = time_without_a_core(wall, cpu, delay)
        # On a GPU it costs only the time for which that ran dry.
        return min(lost, dry) if process.gpu_steps else lost, (loop.warm_from, loop.end)
    first, last = job.lifetime(pid)
    levels = (
        job.summary.levels.get((pid, name)) for name in (evidence.CPU, evidence.RUN_QUEUE_DELAY)
    )
    cpu, delay = (level.area / 100 if level else 0 for level in levels)
    return time_without_a_core(last - first, cpu, delay), (first, last)


def cpu_starved(job: Job) -> Iterator[Finding]:
    found = []
    for pid in job.loops or job.pids:
        lost, window = _lost(job, pid)
        length = window[1] - window[0] if job.loops else job.window[1] - job.window[0]
        if lost >= max(_MIN_COST, _MIN_SHARE * length):
            found.append((lost / length, lost, pid, window))
    if not found:
        return
    share, lost, pid, window = max(found)
    cause, loop = what_had_the_core(job, pid, window), job.loops.get(pid)
    if cause.evidence["cause"] == "threads" and (not loop or share < _MIN_SHARE_FOR_THREADS):
        return
    whole = f"the time in its {iterations(loop)}" if loop else "the job"
    yield job.finding(
        "cpu_starved",
        pid,
        f"{job.who(pid)} was ready to run, but had no core, for {took(lost)}: {share:.0%} of "
        f"{whole}.{and_others(len(found) - 1)} {cause.text}",
        cause.where,
        cause.remedy or "",
        cost_s=seconds(lost),
        share=round(share, 3),
        **cause.evidence,
    )
