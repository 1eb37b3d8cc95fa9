"""Memory that keeps growing: a process's, a forked worker's own copy, or a GPU's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profd import evidence
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.wording import SECOND, quoted, seconds, took
from profd.summaries.reading.counters import GPU_MEMORY, Trend
from profd.summaries.reading.loops import Loop
from profd.summaries.tables import Window
from profd.text import count
from profd.units import about_size

_MIN_GROWTH = 50 * 10**6  # bytes
_MIN_SHARE = 0.05  # of what it had at first
_PARTS = 4  # of the time; its floor must rise from each to the next, and again by the end
_MIN_TIME_WITH_STEPS = 4 * SECOND
_MIN_TIME_WITHOUT = 60 * SECOND
_MAX_READING_AGE = 2 * SECOND  # memory is read about once a second
_MIN_READINGS = 6  # to tell in which phase it grows
_MIN_PHASE_SHARE = 0.7  # of the growth, for one phase to be named

_REMEDIES = {
    "training": "Look for what each step keeps: a list of tensors, losses that still hold their "
    "graphs (use .item() or .detach()), or a cache with no bound.",
    "evaluation": (
        "Look for what each evaluation keeps: predictions, or metrics that are never reset."
    ),
    "checkpoint": "Look for what each checkpoint keeps, such as a copy of the state in a list.",
    "data": "Look for a cache with no bound in the dataset, of which each worker has its own.",
}
_FOR_COPIES = (
    "A forked worker copies each page of Python objects that it reads. Keep the dataset's index in "
    "a NumPy or Arrow array, and not in a list or dict."
)


class Growth(NamedTuple):
    pid: int
    counter: str
    before: float  # bytes
    after: float
    rate: float  # bytes a ns
    window: Window

    @property
    def is_on_gpu(self) -> bool:
        return bool(GPU_MEMORY.fullmatch(self.counter))


def _loop_for(job: Job, pid: int) -> Loop | None:
    """Returns the process's main loop, or else that of its nearest ancestor with one."""
    return next((job.loops[each] for each in (pid, *job.ancestors(pid)) if each in job.loops), None)


def _next_reading(trend: Trend, time: int) -> int:
    """Returns when the value at `time` was replaced. Until then, it is an earlier time's value."""
    ends, held = trend.edges[1:], trend.mean_over((time, time + 1))
    changes = ends[(ends > time) & ~np.isclose(trend.means, held)]
    return int(changes.min(initial=time + _MAX_READING_AGE))


def _rise(pid: int, counter: str, trend: Trend, window: Window) -> Growth | None:
    chosen = (trend.edges[:-1] >= window[0]) & (trend.middles <= window[1]) & (trend.known > 0)
    means, times = trend.means[chosen], trend.middles[chosen]
    if len(means) < 2 * _PARTS:
        return None
    # In a short job, the last sixteenth may begin with the same reading as the last quarter.
    near_end = _next_reading(trend, window[1] - (window[1] - window[0]) // (4 * _PARTS))
    last_floor = means[times > near_end].min(initial=means[-1])
    floors = np.array([*(part.min() for part in np.array_split(means, _PARTS)), last_floor])
    rise = floors[-1] - floors[0]
    is_steady = (np.diff(floors) > rise / (4 * _PARTS)).all()
    if not is_steady or rise < max(_MIN_GROWTH, _MIN_SHARE * floors[0]):
        return None
    rate = float(np.polyfit(times - times[0], means, 1)[0])
    return Growth(
        pid, counter, float(floors[0]), float(means[-1]), rate, (int(times[0]), int(times[-1]))
    )


def growth_of(job: Job, pid: int, counter: str) -> Growth | None:
    level, loop = job.summary.levels.get((pid, counter)), _loop_for(job, pid)
    if not level or not level.trend or (loop and not loop.warm_from):
        return None
    first, last = job.lifetime(pid)
    since, until = (
        (max(loop.warm_from, first), min(loop.end, last))
        if loop
        else (first + (last - first) // 4, last)
    )
    first_reading = _next_reading(level.trend, since)  # what the warm-up took is no growth
    for start in since, (since + until) // 2:  # it may have begun late
        is_long_enough = until - start >= (_MIN_TIME_WITH_STEPS if loop else _MIN_TIME_WITHOUT)
        window = max(start, first_reading), until
        if is_long_enough and (growth := _rise(pid, counter, level.trend, window)):
            return growth if growth.rate > 0 else None
    return None


def host_growth(job: Job, pid: int) -> Growth | None:
    return growth_of(job, pid, evidence.RSS) or growth_of(job, pid, evidence.PRIVATE_MEMORY)


def _per_step(job: Job, growth: Growth) -> float | None:
    if not (loop := _loop_for(job, growth.pid)):
        return None
    blocks, (since, until) = loop.blocks, growth.window
    steps = blocks["calls"][(blocks["stop"] > since) & (blocks["stop"] <= until)].sum()
    return growth.rate * (until - since) / float(steps) if steps else None


def describe_rate(job: Job, growth: Growth) -> str:
    per_step = _per_step(job, growth)
    each_step = f"{about_size(per_step)} a step, or " if per_step else ""
    return f"{each_step}{about_size(growth.rate * 60 * SECOND)} a minute"


def _phase_of(job: Job, growth: Growth) -> str | None:
    """Fits the growth between readings to the steps, evaluations and checkpoints between them."""
    if job.is_loader_worker(growth.pid):
        return "data"
    if not (loop := job.summary.processes[growth.pid].steps):
        return None
    blocks = loop.blocks
    phases = [each for each in ("training", "evaluation", "checkpoint") if blocks[each].any()]
    if len(phases) <= 1:
        return "training"
    # A value holds until the next reading, so only a change says what it was at that time.
    levels = blocks["memory"].astype(np.float64)
    if growth.counter != evidence.RSS and (
        trend := job.summary.levels[growth.pid, growth.counter].trend
    ):
        levels = np.interp(
            blocks["stop"], trend.middles[trend.known > 0], trend.means[trend.known > 0]
        )
    rows = np.flatnonzero((np.diff(levels, prepend=0) != 0) & (blocks["stop"] >= growth.window[0]))
    if len(rows) < _MIN_READINGS:
        return None
    # A reading fell somewhere within its block, so half of that block came before it.
    counts = [blocks["calls"] if each == "training" else blocks[each] > 0 for each in phases]
    done = np.column_stack([np.diff((each.cumsum() - each / 2)[rows]) for each in counts])
    parts = np.linalg.lstsq(done, np.diff(levels[rows]), rcond=None)[0] * done.sum(axis=0)
    return (
        phases[int(parts.argmax())]
        if parts.max() >= _MIN_PHASE_SHARE * np.abs(parts).sum()
        else None
    )


def _headroom(job: Job, growth: Growth) -> tuple[float, float, str] | None:
    """The limit, the bytes that were left under it at the end, and whose limit it is."""
    pid = growth.pid
    if not growth.is_on_gpu and (limit := job.last_of(pid, evidence.MEMORY_LIMIT)):
        host, end = job.catalog.processes[pid].host, growth.window[1]
        present = [
            p
            for p in job.pids
            if job.catalog.processes[p].host == host and job.lifetime(p)[1] >= end
        ]
        # A worker shares the rest of its memory with its parent.
        used = sum(
            job.last_of(p, evidence.PRIVATE_MEMORY if job.is_loader_worker(p) else evidence.RSS)
            or 0
            for p in present
        )
        return limit, limit - used, "its cgroup's limit"
    owner = (
        min(job.summary.processes[pid].gpus, default=None) if growth.is_on_gpu else job.host_of(pid)
    )
    total, in_use = (
        job.last_of(owner, "memory_total"),
        job.mean_of(owner, "memory_used", (growth.window[1] - SECOND, growth.window[1])),
    )
    if not total or not in_use:
        return None
    return total, total - in_use, "the GPU's memory" if growth.is_on_gpu else "the host's memory"


def _describe(job: Job, found: list[Growth]) -> Finding:
    growth = max(found, key=lambda each: each.after - each.before)
    pid, phase = growth.pid, _phase_of(job, growth)
    is_private = growth.counter == evidence.PRIVATE_MEMORY
    kind = "GPU" if growth.is_on_gpu else "private" if is_private else "host"
    message = (
        f"The {kind} memory of {job.who(pid)} grew steadily, from {about_size(growth.before)} to "
        f"{about_size(growth.after)} in {took(growth.window[1] - growth.window[0])}: "
        f"{describe_rate(job, growth)}."
    )
    message += " Its `rss` does not show that." * is_private
    if phase:
        message += (
            f" It grows in the phase {quoted(phase)}."
            if phase != "training"
            else " It grows in the training steps."
        )
    if others := {each.pid for each in found} - {pid}:
        message += f" So did that of {count(len(others), 'other process', 'other processes')}."
    until_limit = None
    if room := _headroom(job, growth):
        host = job.catalog.processes[pid].host
        sharing = [
            each
            for each in found
            if job.catalog.processes[each.pid].host == host
            and each.window[1] >= growth.window[1] - SECOND
        ]
        rate = growth.rate if growth.is_on_gpu else sum(each.rate for each in sharing)
        until_limit = max(room[1], 0) / rate
        message += (
            f" At that rate it would reach {room[2]}, {about_size(room[0])}, {took(until_limit)} "
            "later."
        )
    per_step = _per_step(job, growth)
    return job.finding(
        "memory_growth",
        pid,
        message,
        f"its counter {quoted(growth.counter)}",
        _FOR_COPIES if is_private else _REMEDIES[phase or "training"],
        counter=growth.counter,
        from_bytes=round(growth.before),
        to_bytes=round(growth.after),
        bytes_per_minute=round(growth.rate * 60 * SECOND),
        bytes_per_step=per_step and round(per_step),
        phase=phase,
        limit_bytes=round(room[0]) if room else None,
        until_limit_s=None if until_limit is None else seconds(until_limit),
    )


def memory_growth(job: Job) -> Iterator[Finding]:
    if job.group is None:
        return
    pids = set(job.pids)
    on_gpu = [key for key in job.summary.levels if key[0] in pids and GPU_MEMORY.fullmatch(key[1])]
    for growths in (
        [host_growth(job, pid) for pid in job.pids],
        [growth_of(job, *key) for key in on_gpu],
    ):
        if found := list(filter(None, growths)):
            yield _describe(job, found)
