"""An asyncio server's requests: those that became slower and stayed so, and single slow ones.

Requests overlap on one thread, so its stacks say little about any of them. What they awaited does.
"""

from collections.abc import Iterator

import numpy as np

from profd.diagnosis import detect
from profd.diagnosis.awaits import LOAD, cause_of_request, cause_of_slowdown
from profd.diagnosis.cause import Cause
from profd.diagnosis.checks.event_loop import explained_stalls
from profd.diagnosis.compare import Comparison, Kind
from profd.diagnosis.job import MAX_DETAIL, Finding, Job
from profd.diagnosis.period import Period
from profd.diagnosis.traffic import Request, Traffic, distinguishing_args
from profd.diagnosis.wording import (
    NO_TRACE,
    SECOND,
    change,
    iterations,
    quoted,
    seconds,
    took,
    when,
)
from profd.summaries.building.intervals import Intervals, overlap, union
from profd.summaries.reading.loops import MIN_NORMAL_SHARE, Iteration, Loop
from profd.summaries.tables import Integers, Window

_MIN_RATIO = 1.5  # of a slowdown; latency varies far more than a step's time does
_MAX_BASELINE = 3  # times the latency of the server's best times
_MIN_EXCESS = 2e6  # ns for each request
_MIN_LENGTH = 2 * SECOND  # of a slowdown
_MIN_PASSING_LENGTH = 5 * SECOND
_MIN_LOAD_LENGTH = 10 * SECOND  # less is a burst
_MIN_STEADY_SHARE = 0.8  # of the time of more load, with a slow request in flight
_MIN_STALLED_SHARE = 0.2  # of a slowdown's time, for the loop's stalls to explain it
_COMPARED = 10 * SECOND  # of the traces, on each side
_MIN_COST = SECOND // 2  # of slow requests
_MIN_COST_SHARE = 0.02  # of all the requests' time
_ALWAYS_TOO_SLOW = 100  # times a normal request, if that is also _MIN_OUTLIER
_MIN_OUTLIER = 5 * SECOND
_BURST_RATIO = 1.7  # times as many arrivals around the slow requests as at an even rate
_MIN_BURST = 8  # slow requests at once
_MAX_CANDIDATES = 3  # slowdowns, or slow requests, that are examined in the traces
_MAX_ARGS = 4  # in a message
_MAX_VALUE_LENGTH = 60  # characters
_TRACE_IS_GONE = Cause(
    "Its trace has been deleted.",
    NO_TRACE,
    evidence={"cause": None, "stack": None},
)
_FOR_REQUESTS = "Give their parts ranges of their own, to see which one takes the time."


def _servers(job: Job) -> dict[int, Loop]:
    return {pid: loop for pid, loop in job.loops.items() if loop.is_of_tasks}


def _stalled_time(job: Job, pid: int) -> Intervals:
    times = [(stall.start, stall.stop) for stall in explained_stalls(job) if stall.pid == pid]
    starts, stops = np.array(times, np.int64).reshape(-1, 2).T
    return union(starts, stops)


def _time_in(intervals: Intervals, window: Window) -> int:
    return int(overlap(np.array(window[:1]), np.array(window[1:]), intervals)[0])


def _traffic(job: Job, pid: int, loop: Loop, window: Window) -> Traffic | None:
    has_trace = job.engine.has_detail([pid], window)
    return Traffic(job, pid, loop.last.tid, loop.name, window) if has_trace else None


class _Side:
    """The requests before a slowdown, or in it."""

    def __init__(self, loop: Loop, rows: Integers) -> None:
        blocks = loop.blocks
        self.latency = float(blocks["duration"][rows].sum() / blocks["calls"][rows].sum())
        since = int(blocks["start"][rows[0]])
        until = int(np.append(blocks["start"], loop.last.start)[rows[-1] + 1])
        calls = int(blocks["calls"][rows[0] : rows[-1] + 1].sum())
        self.rate = calls * SECOND / max(until - since, 1)
        self.window = max(since, until - _COMPARED), until


def _is_steady(traffic: Traffic, slow_from: float) -> bool:
    slow = [each[:2] for each in traffic.requests if each.duration >= slow_from]
    in_flight = union(*np.array(slow, np.int64).reshape(-1, 2).T)
    return _time_in(in_flight, traffic.window) >= _MIN_STEADY_SHARE * traffic.length


def _slowdown_of(job: Job, pid: int, loop: Loop, found: detect.Slowdown) -> Finding | None:
    bad, good = _Side(loop, found.bad), _Side(loop, found.good)
    window = int(loop.blocks["start"][found.onset]), int(loop.blocks["stop"][found.last])
    length, excess = window[1] - window[0], bad.latency - good.latency
    is_large = bad.latency >= _MIN_RATIO * good.latency and excess >= _MIN_EXCESS
    if not is_large or length < (_MIN_PASSING_LENGTH if found.has_ended else _MIN_LENGTH):
        return None
    if _time_in(_stalled_time(job, pid), window) >= _MIN_STALLED_SHARE * length:
        return None
    after, before = (_traffic(job, pid, loop, side.window) for side in (bad, good))
    if not after or not before:
        cause = _TRACE_IS_GONE if bad.rate <= good.rate else None  # else it may be more load
    elif _median_is_unchanged(after, good.latency):
        return None
    else:
        cause = cause_of_slowdown(after, before, excess)
        if cause and cause.evidence["cause"] == LOAD:
            is_lasting = length >= _MIN_LOAD_LENGTH and not found.has_ended
            cause = cause if is_lasting and _is_steady(after, _MIN_RATIO * good.latency) else None
    if not cause:
        return None
    message = f"From {when(window[0])}, the {iterations(loop)} of {job.who(pid)} "
    message += "gradually came to take" if found.is_gradual else "took"
    message += (
        f" {change(good.latency, bad.latency)}: {took(bad.latency)}, against "
        f"{took(good.latency)} before."
    )
    message += f" That ended at {when(window[1])}." * found.has_ended
    figures = {
        "time": seconds(window[0]),
        "until": seconds(window[1]) if found.has_ended else None,
        "before_s": seconds(good.latency),
        "after_s": seconds(bad.latency),
        "change_percent": round(100 * excess / good.latency, 1),
        "gradual": found.is_gradual,
        "rate_before": round(good.rate, 1),
        "rate_after": round(bad.rate, 1),
        "cost_s": seconds(found.cost),
    }
    return job.finding(
        cause.check or "slowdown",
        pid,
        f"{message} {cause.text}",
        cause.where,
        cause.remedy or _FOR_REQUESTS,
        **figures | cause.evidence,
    )


def _median_is_unchanged(traffic: Traffic, usual: float) -> bool:
    """Whether most requests were as quick as before, so that `slow_requests` says more."""
    durations = [each.duration for each in traffic.requests]
    return not durations or float(np.median(durations)) < (1 + _MIN_RATIO) / 2 * usual


def _slowdowns_from_baseline(loop: Loop) -> list[detect.Slowdown]:
    """Returns the slowdowns that began near the server's best latency.

    That leaves out a further rise within a slowdown, as when a queue grows.
    """
    if not (found := list(detect.slowdowns(loop))):
        return []
    best = np.quantile(loop.blocks["duration"] / loop.blocks["calls"], MIN_NORMAL_SHARE)
    return [each for each in found if _Side(loop, each.good).latency <= _MAX_BASELINE * best]


def slower_requests(job: Job) -> Iterator[Finding]:
    found = [
        (each, pid, loop)
        for pid, loop in _servers(job).items()
        for each in _slowdowns_from_baseline(loop)
    ]
    for slowdown, pid, loop in sorted(found, key=lambda each: -each[0].cost)[:_MAX_CANDIDATES]:
        if finding := _slowdown_of(job, pid, loop, slowdown):
            yield finding
            return


def _unexplained(job: Job, pid: int, loop: Loop) -> tuple[list[Iteration], detect.Tail] | None:
    """The slow requests that neither start-up nor a blocked loop explains, if they matter."""
    if not (tail := detect.slow_tail(loop.timing)) or not (spikes := detect.spikes(loop)):
        return None
    stalled = _stalled_time(job, pid)
    slow = [
        each
        for each in spikes
        if each.start > loop.first.end or loop.first.duration < tail.shortest
        if _time_in(stalled, (each.start, each.end)) < (each.duration - tail.normal) / 2
    ]
    # The loop keeps only its slowest requests, so the figures are scaled to all the slow ones.
    lost = [sum(each.duration - tail.normal for each in some) for some in (slow, spikes)]
    tail = tail._replace(
        calls=round(tail.calls * len(slow) / len(spikes)),
        cost=lost[0] if tail.calls == len(spikes) else tail.cost * lost[0] / lost[1],
    )
    longest = max((each.duration for each in slow), default=0)
    is_costly = tail.cost >= max(_MIN_COST, _MIN_COST_SHARE * loop.timing.total)
    is_far_out = longest >= max(_MIN_OUTLIER, _ALWAYS_TOO_SLOW * tail.normal)
    return (slow, tail) if is_costly or is_far_out else None


def _pairs(args: dict[str, object]) -> str:
    pairs = list(args.items())[:_MAX_ARGS]
    return ", ".join(f"{key}={str(value)[:_MAX_VALUE_LENGTH]}" for key, value in pairs)


def _examine(
    job: Job, pid: int, loop: Loop, worst: Iteration, slow: list[Iteration], tail: detect.Tail
) -> Finding | None:
    """Reads one slow request's trace for its cause. Returns None if it was part of a burst."""
    since = max(worst.start - _COMPARED, worst.end - MAX_DETAIL, loop.first.start)
    traffic = _traffic(job, pid, loop, (since, worst.end + _COMPARED // 2))
    requests = traffic.requests if traffic else []
    request = next((r for r in requests if (r.start, r.stop) == (worst.start, worst.end)), None)
    if not traffic or not request:
        # A summary keeps only a few of the requests in a burst.
        at_once = sum(each.start < worst.end and each.end > worst.start for each in slow)
        if at_once * tail.calls / len(slow) >= _MIN_BURST:
            return None
        return _describe(job, pid, loop, worst, slow, tail, _TRACE_IS_GONE, None, {})
    alike = [each for each in requests if each.duration >= tail.shortest]
    normal = [each for each in requests if each.duration < tail.shortest]
    common_args = distinguishing_args(alike, normal, request)
    if not common_args and _came_in_a_burst(traffic, request, alike):
        return None
    cause = cause_of_request(traffic, request, normal)
    return _describe(job, pid, loop, worst, slow, tail, cause, request, common_args)


def _came_in_a_burst(traffic: Traffic, request: Request, slow: list[Request]) -> bool:
    with_it = [each for each in slow if each.start < request.stop and each.stop > request.start]
    is_crowded = traffic.crowding(with_it) >= _BURST_RATIO * traffic.even_crowding
    return len(with_it) >= _MIN_BURST and is_crowded


def _describe(
    job: Job,
    pid: int,
    loop: Loop,
    worst: Iteration,
    slow: list[Iteration],
    tail: detect.Tail,
    cause: Cause,
    request: Request | None,
    common_args: dict[str, object],
) -> Finding:
    args = common_args | request.args if request else {}
    message = f"A {quoted(loop.name)}{f' with {_pairs(args)}' * bool(args)} of {job.who(pid)}, at "
    message += f"{when(worst.start)}, took {took(worst.duration)}; a normal one takes "
    message += f"{took(tail.normal)}."
    child = None
    if request:
        bad, good = (Period.of_step(job, pid, each) for each in (worst, loop.typical or loop.last))
        child = Comparison(bad, good, worst.duration - tail.normal).find(Kind.RANGE)
    message += "".join(f" {each}" for each in (child and f"{child.text}.", cause.text) if each)
    if tail.calls > 1:
        message += (
            f" Of its {loop.count:,} {iterations(loop)}, {tail.calls:,} were slow, which cost "
            f"{took(tail.cost)}."
        )
        if common_args:
            message += f" The slow ones have {_pairs(common_args)}; normal ones seldom do."
    remedy = cause.remedy or _FOR_REQUESTS
    if request:
        margin = int(tail.normal)
        view = job.view_command(pid, worst.start - 2 * margin, worst.end + margin)
        remedy += f" To see it: {view}"
    figures = {
        "step": worst.number,
        "time": seconds(worst.start),
        "until": seconds(max(each.end for each in slow)),
        "duration_s": seconds(worst.duration),
        "normal_s": seconds(tail.normal),
        "count": tail.calls,
        "cost_s": seconds(tail.cost),
        "args": args,
        "phase": None,
        "range": child.name if child else None,
    }
    where = job.site_of(child.name) if child and not cause.evidence["stack"] else cause.where
    return job.finding("slow_step", pid, message, where, remedy, **figures | cause.evidence)


def slow_requests(job: Job) -> Iterator[Finding]:
    found = [
        (pid, loop, *each)
        for pid, loop in _servers(job).items()
        if (each := _unexplained(job, pid, loop))
    ]
    if not found:
        return
    pid, loop, slow, tail = max(found, key=lambda each: each[3].cost)
    left = slow
    for _ in range(_MAX_CANDIDATES):
        if not left:
            return
        worst = max(left, key=lambda each: each.duration)
        if finding := _examine(job, pid, loop, worst, slow, tail):
            yield finding
            return
        left = [each for each in left if each.end < worst.start or each.start > worst.end]
