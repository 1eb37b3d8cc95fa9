"""Follows a server's slow requests to their cause: what they awaited, or what held their loop."""

import ast
import contextlib
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from profd.diagnosis.cause import Cause
from profd.diagnosis.compare import MIN_SHARE
from profd.diagnosis.contention import what_had_the_core
from profd.diagnosis.follow import FOR_THE_GIL
from profd.diagnosis.lines import Place, dominant_line, evidence_of, is_own, lines_of
from profd.diagnosis.traffic import Request, Traffic, Weights
from profd.diagnosis.wording import NO_LINE, quoted, took
from profd.evidence import LOOP_LAG
from profd.stacks import Frame, Sample, Stack, ThreadState
from profd.summaries.tables import Window
from profd.text import count

LOAD = "load"  # a value of the evidence's `cause`

_FOR_A_THREAD = re.compile(r"\b(to_thread|run_in_executor|run_sync_in_worker_thread)\b")
_POOL_FILES = ("concurrent/futures/thread.py", "anyio/_backends/_asyncio.py")
_TAKES_A_LOCK = re.compile(r"^with .*(lock|mutex|sem)|\.acquire\(", re.I)
_MIN_RATE_RATIO = 1.3  # of requests a second, to be more load
_MIN_CROWDING_RATIO = 2  # of requests that come at once
_MIN_SAME_RATE = 0.8  # a server that is at its limit keeps its rate under more load
_MIN_IN_FLIGHT_RATIO = 1.5
_MIN_CODE_RATIO = 2  # of the loop's time for one request; a CPU drifts by less
_MIN_LAG_GAIN = 2e6  # ns
_MAX_TURNS = 30  # of the loop that a request takes, each of which its lag delays
_MIN_THREAD_GAIN = 0.25  # of a core
_MIN_RUNNABLE_SHARE = 1 / 3  # of the loop's thread's time
_FULL = 0.85  # of the time of all a pool's threads
_MIN_QUEUED_SHARE = 0.1  # of the requests' time, in a pool's queue

MOVE_OFF_THE_LOOP = (
    "Use an async client for that call, or move it off the loop: asyncio.to_thread() if it waits, "
    "and a process pool if it computes."
)
_FOR_AN_AWAIT = "See why what it awaits there is slow, and give that a timeout."
_FOR_A_LOCK = "Hold the lock for less time, and above all not across an await, or split it by key."
_FOR_A_POOL = (
    "Make that line quicker, or give the pool more threads, or give slow work a pool of its own."
)
_FOR_LOAD = "Add workers or hosts, or limit how many requests are let in at once."


def _scaled(weights: Mapping[Stack, float], factor: float) -> dict[Stack, float]:
    return {stack: weight * factor for stack, weight in weights.items()}


def _at(place: Place, text: str, remedy: str, cause: str) -> Cause:
    facts = {"cause": cause, "stack": evidence_of(place.stack)}
    return Cause(text, str(place), remedy, None, facts)


def _text_of(place: Place) -> str:
    return place.frames[place.lead].text


def _library_calls(stack: Stack) -> str:
    """The names of the functions that the user's innermost line is in."""
    return " ".join(each.function for each in takewhile(_is_not_own, reversed(stack.frames)))


def _is_not_own(frame: Frame) -> bool:
    return not is_own(frame)


def _awaits_a_thread(stack: Stack) -> bool:
    return bool(_FOR_A_THREAD.search(f"{_library_calls(stack)} {_text_of(Place.of(stack))}"))


def _queues_for_a_thread(stack: Stack) -> bool:
    """Whether a task waits at anyio's limiter, as in Starlette when all threads are taken."""
    return _awaits_a_thread(stack) and "acquire" in _library_calls(stack)


def _awaits_a_lock(stack: Stack) -> bool:
    """Whether a task awaits a lock, or a semaphore such as that of a connection pool."""
    last = stack.frames[-1]
    return last.function.rpartition(".")[2].startswith("acquire") and not is_own(last)


def _is_in_a_pool(sample: Sample) -> bool:
    return any(frame.file.endswith(_POOL_FILES) for frame in sample.stack.frames[:6])


def _is_pools_work(sample: Sample) -> bool:
    if not _is_in_a_pool(sample):
        return False
    last = lines_of(sample.stack)[-1]
    is_at_its_queue = last.function == "_worker" or last.file_name in ("queue.py", "threading.py")
    return not is_at_its_queue or any(map(is_own, sample.stack.frames))


def _in_the_pool(
    bad: Traffic, awaits: Weights, window: Window, usual: Mapping[Stack, float]
) -> Cause | None:
    """Finds what the thread pool was doing while requests awaited it.

    `usual` is what the pool's threads normally do in a window of that length.
    """
    work = bad.samples(lambda each: each.tid != bad.tid and _is_pools_work(each), window)
    if not (found := dominant_line(work, usual) or dominant_line(work)):
        return None
    place = found[0]
    threads = len(bad.threads(lambda each: each.tid != bad.tid and _is_in_a_pool(each)))
    if _TAKES_A_LOCK.search(_text_of(place)):
        holders = {s: t for s, t in work.items() if not _TAKES_A_LOCK.search(_text_of(Place.of(s)))}
        return _convoy("Its pool's threads queued for a lock", place, holders)
    queued = sum(time for stack, time in awaits.items() if _queues_for_a_thread(stack))
    is_busy = work.total() >= _FULL * threads * (window[1] - window[0])
    if is_busy or queued > _MIN_QUEUED_SHARE * awaits.total():
        text = f"The pool of {count(threads, 'thread')} was full, and mostly busy in"
        return _at(place, f"{text} {quoted(place.function)}.", _FOR_A_POOL, "thread_pool")
    text = f"A thread of its pool did the work, in {quoted(place.function)}."
    return _at(place, text, "See why that line is slow.", "code")


def _lines_that_hold(frame: Frame) -> range:
    """Returns the lines that hold the lock which this frame's line takes.

    They are the body of its `with` statement, or all later lines if it is not one.
    """
    line = frame.line or 0
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(frame.source.text if frame.source else "")):
            if isinstance(node, ast.With | ast.AsyncWith) and node.lineno == line:
                return range(line, (node.end_lineno or line) + 1)
    return range(line + 1, sys.maxsize)


def _convoy(text: str, place: Place, others: Mapping[Stack, float]) -> Cause:
    """Describes a queue for a lock. Its holder is sought in the function that takes the lock."""
    frame = place.frames[place.lead]
    lines = _lines_that_hold(frame)
    inside = {
        stack: time
        for stack, time in others.items()
        if any(each[:2] == frame[:2] and (each.line or 0) in lines for each in stack.frames)
    }
    text += f" in {quoted(place.function)}."
    if holder := dominant_line(inside):
        text += f" Whichever held it was mostly at {holder[0]}."
    return _at(place, text, _FOR_A_LOCK, "lock")


def _of_await(
    bad: Traffic, place: Place, awaits: Weights, window: Window, usual: Mapping[Stack, float]
) -> Cause:
    """Returns the cause of a slow await. `awaits` has those of all requests in the window."""
    if _awaits_a_thread(place.stack) and (cause := _in_the_pool(bad, awaits, window, usual)):
        return cause
    if _awaits_a_lock(place.stack):
        holders = {stack: time for stack, time in awaits.items() if not _awaits_a_lock(stack)}
        return _convoy("Requests queued for a lock", Place.of(place.stack), holders)
    return _at(place, "", _FOR_AN_AWAIT, "await")


def cause_of_request(traffic: Traffic, request: Request, normal: list[Request]) -> Cause:
    window = request.start, request.stop
    own = traffic.callbacks(lambda s: s.task == request.task and request.start < s.at)
    if own.total() >= request.duration / 2 and (found := dominant_line(own)):
        text = f"It held the event loop for about {took(min(own.total(), request.duration))}."
        return _at(found[0], text, MOVE_OFF_THE_LOOP, "code")
    if not (found := dominant_line(traffic.awaits_of([request]), traffic.awaits_of(normal))):
        return Cause("", "no mark shows what it awaited", evidence={"cause": None, "stack": None})
    place, time = found
    is_around = [r for r in traffic.requests if r.start < request.stop and r.stop > request.start]
    before = traffic.window[0], request.start
    usual = _scaled(
        traffic.samples(_is_pools_work, before), request.duration / max(before[1] - before[0], 1)
    )
    cause = _of_await(traffic, place, traffic.awaits_of(is_around), window, usual)
    what = "a thread" if _awaits_a_thread(place.stack) else f"in {quoted(place.function)}"
    return replace(cause, text=f"It awaited {what} for about {took(time)}. {cause.text}".strip())


def _lag_gain(bad: Traffic, good: Traffic) -> float:
    after, before = (each.job.mean_of(each.pid, LOOP_LAG, each.window) or 0 for each in (bad, good))
    return (after - before) * 1e6


def _holder_of_the_gil(bad: Traffic, good: Traffic, counts_pool: bool) -> Cause | None:
    def is_rival(sample: Sample) -> bool:
        is_running = sample.state is not ThreadState.WAITING and sample.tid != bad.tid
        return is_running and (counts_pool or not _is_in_a_pool(sample))

    usual = _scaled(good.samples(is_rival), bad.length / good.length)
    found = dominant_line(bad.samples(is_rival), usual)
    if not found or found[1] < _MIN_THREAD_GAIN * bad.length or found[0].frames[0].line is None:
        return None
    text = (
        f"Another thread ran for {found[1] / bad.length:.0%} more of the time, in "
        f"{quoted(found[0].function)}, and the event loop had to wait for the GIL."
    )
    return _at(found[0], text, FOR_THE_GIL, "thread")


def _slower_code(bad: Traffic, good: Traffic) -> Cause | None:
    after, before = (_scaled(each.callbacks(), 1 / each.arrivals) for each in (bad, good))
    time, usual = sum(after.values()), sum(before.values())
    if time < _MIN_CODE_RATIO * usual or not (found := dominant_line(after, before)):
        return None
    text = (
        f"The code got slower: each request took {took(time)} of the event loop's time, against "
        f"{took(usual) if usual else 'next to none'}, and most of that is in "
        f"{quoted(found[0].function)}."
    )
    return _at(found[0], text, f"Make that line cheaper. {MOVE_OFF_THE_LOOP}", "code")


def _has_heavier_work(bad: Traffic, good: Traffic) -> bool:
    """Whether the pool did more for each request, which more load alone would not make it do."""
    after, before = (each.samples(_is_pools_work).total() / each.arrivals for each in (bad, good))
    return after >= _MIN_CODE_RATIO * before


def _more_load(bad: Traffic, good: Traffic, is_loop_busy: bool) -> str | None:
    """Describes a rise in load, or returns None. Slower code alone never raises the rate."""
    if bad.rate >= _MIN_RATE_RATIO * good.rate:
        return f"{bad.rate:,.0f} requests came each second, against {good.rate:,.0f}"
    crowding = [each.crowding(each.requests) for each in (bad, good)]
    if crowding[0] >= _MIN_CROWDING_RATIO * crowding[1]:
        return f"requests came {crowding[0]:,.0f} at a time, against {crowding[1]:,.0f}"
    was_at_its_limit = is_loop_busy and good.callbacks().total() >= good.length / 2
    has_more = bad.in_flight >= _MIN_IN_FLIGHT_RATIO * good.in_flight
    if was_at_its_limit and has_more and bad.rate >= _MIN_SAME_RATE * good.rate:
        return f"it had {bad.in_flight:,.0f} requests at once, against {good.in_flight:,.0f}"
    return None


def cause_of_slowdown(bad: Traffic, good: Traffic, excess: float) -> Cause | None:
    """Returns why requests got slower, or None if the CPU's own drift may be the cause.

    `excess` is the extra time of each request, in ns.
    """
    # While the loop lags, every await takes longer, and none of them is the cause.
    is_loop_busy = _lag_gain(bad, good) >= max(_MIN_LAG_GAIN, excess / _MAX_TURNS)
    runnable = bad.samples(lambda s: s.tid == bad.tid and s.state is ThreadState.RUNNABLE)
    if is_loop_busy and runnable.total() >= _MIN_RUNNABLE_SHARE * bad.length:
        return what_had_the_core(bad.job, bad.pid, bad.window)

    awaits = bad.awaits_of(bad.requests)
    found = dominant_line(awaits, good.awaits_of(good.requests))
    place = found[0] if found and found[1] >= MIN_SHARE * excess else None
    is_at_the_pool = bool(place and _awaits_a_thread(place.stack))
    if is_loop_busy and (cause := _holder_of_the_gil(bad, good, not is_at_the_pool)):
        return cause
    if is_loop_busy and not is_at_the_pool and (cause := _slower_code(bad, good)):
        return cause

    cause = None
    if place and (is_at_the_pool or not is_loop_busy):
        usual = _scaled(good.samples(_is_pools_work), bad.length / good.length)
        cause = _of_await(bad, place, awaits, bad.window, usual)
        text = f"They spent that time awaiting, in {quoted(place.function)}."
        cause = replace(cause, text=cause.text or text)
    if cause and is_at_the_pool and _has_heavier_work(bad, good):
        return cause
    if load := _more_load(bad, good, is_loop_busy):
        text = f"That is more load, not slower code: {load}."
        if cause:
            facts = cause.evidence | {"cause": LOAD}
            return Cause(f"{text} {cause.text}", cause.where, _FOR_LOAD, None, facts)
        busiest = dominant_line(bad.callbacks()) if is_loop_busy else None
        if busiest:
            return _at(busiest[0], f"{text} Its event loop could not keep up.", _FOR_LOAD, LOAD)
        return Cause(text, NO_LINE, _FOR_LOAD, None, {"cause": LOAD, "stack": None})
    if cause or is_loop_busy or (cause := _slower_code(bad, good)):
        return cause
    return Cause("No await or line explains it.", NO_LINE, evidence={"cause": None, "stack": None})
