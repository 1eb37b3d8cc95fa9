"""Calls that held an asyncio event loop, so that no other task could run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import Enum, auto

from profd.diagnosis.awaits import MOVE_OFF_THE_LOOP
from profd.diagnosis.follow import FOR_MANY_OBJECTS, FOR_THE_GIL
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, dominant_line, evidence_of, is_own
from profd.diagnosis.wording import SECOND, quoted, seconds, took, when
from profd.stacks import Stack
from profd.summaries.reading.processes import Stall
from profd.summaries.servers import callback_in
from profd.summaries.tables import UNKNOWN
from profd.text import count

_MIN_COST = SECOND // 2
_MIN_SHARE = 0.005  # of the job's time
_LONG_STALL = SECOND  # it matters whatever its share
_MIN_UNSEEN = 3  # stalls that no sample saw; one may be a process that was stopped
_MAX_FINDINGS = 3
_NO_SAMPLE = "no sample shows the call; `profctl status` says why the sampler did not see it"


class _Holder(Enum):
    CALL = auto()
    THREAD = auto()  # another one, with the GIL
    GC = auto()
    UNSEEN = auto()


def _holder_of(stall: Stall) -> tuple[_Holder, Stack | None] | None:
    """Returns what held the event loop, with its stack.

    Returns None for a burst of short callbacks, and for a process that was stopped.
    """
    if not stall.stack:
        return (_Holder.UNSEEN, None) if stall.is_one_call else None
    if callback := callback_in(stall.stack):
        # Calls that wait are at fault however short each is.
        return (_Holder.CALL, callback) if stall.is_one_call or not stall.is_running else None
    other = stall.other_stack
    return (_Holder.THREAD, other) if other and any(map(is_own, other.frames)) else None


def _has_victims(stall: Stall) -> bool:
    return stall.delayed > 0 or stall.tasks > 1


def _matters(job: Job, holder: _Holder, stalls: list[Stall]) -> bool:
    """Whether these stalls deserve a finding.

    A program may harmlessly block its loop while it starts, or while nothing else has to run.
    """
    counts = Counter(stall.pid for stall in stalls)
    if all(stall.is_startup for stall in stalls) and max(counts.values()) == 1:
        return False
    if len(stalls) < (_MIN_UNSEEN if holder is _Holder.UNSEEN else 1):
        return False
    durations = [stall.duration for stall in stalls]
    is_long = max(durations) >= _LONG_STALL
    if len(stalls) == 1 and stalls[0].delayed <= 0 and (stalls[0].delayed == 0 or not is_long):
        return False
    threshold = 0 if is_long else _MIN_SHARE * (job.window[1] - job.window[0])
    return sum(durations) >= max(_MIN_COST, threshold)


def _groups(job: Job) -> list[tuple[_Holder, list[Stall]]]:
    """The stalls that matter, by what held the loop, with the most costly first."""
    groups: defaultdict[tuple[_Holder, object], list[Stall]] = defaultdict(list)
    functions: dict[Stack | None, object] = {None: None}
    for _, process in job.processes:
        for stall in filter(_has_victims, process.stalls):
            if found := _holder_of(stall):
                holder, stack = found
                if stack and stack not in functions:
                    place = Place.of(stack)
                    functions[stack] = place.frames[place.lead][:2]
                groups[holder, functions[stack]].append(stall._replace(stack=stack))
    # A garbage collection can happen on any line, so those stalls are grouped together.
    for key, stalls in list(groups.items()):
        if all(each.has_full_gc and each.is_running for each in stalls):
            groups[_Holder.GC, None] += groups.pop(key)
    found_groups = [(key[0], each) for key, each in groups.items() if _matters(job, key[0], each)]
    return sorted(found_groups, key=lambda each: -sum(stall.duration for stall in each[1]))


def _describe(job: Job, holder: _Holder, stalls: list[Stall]) -> Finding:
    times: Counter[Stack] = Counter()
    for stall in stalls:
        times.update({stall.stack: stall.duration} if stall.stack else {})
    found = dominant_line(times)
    place, cost = found and found[0], sum(stall.duration for stall in stalls)
    longest = max(stalls, key=lambda stall: stall.duration)
    first, last = min(stall.start for stall in stalls), max(stall.stop for stall in stalls)
    who, remedy = f"A call in {quoted(place.function)}" if place else "A call", MOVE_OFF_THE_LOOP
    if holder is _Holder.THREAD and place:
        who, remedy = f"Another thread, with the GIL in {quoted(place.function)},", FOR_THE_GIL
    elif holder is _Holder.GC:
        who = "Garbage collection, or a call that allocates enough to set it off,"
        remedy = FOR_MANY_OBJECTS
    message = f"{who} held the event loop of {job.who(longest.pid)}"
    if others := len({stall.pid for stall in stalls}) - 1:
        message += f" and of {count(others, 'other process', 'other processes')}"
    if len(stalls) == 1:
        message += f" for {took(cost)}, at {when(first)}."
    else:
        message += (
            f" {len(stalls):,} times from {when(first)}, for {took(cost)} in all, and for "
            f"{took(longest.duration)} at most."
        )
    counted = [stall.delayed for stall in stalls if stall.delayed != UNKNOWN]
    if sum(counted):
        message += f" That delayed {count(sum(counted), 'request')}."
    elif counted:
        message += " No other request was waiting, but any that came would have been delayed."
    else:
        waiting = max(stall.tasks for stall in stalls) - 1
        message += f" Up to {count(waiting, 'other task')} could not run meanwhile."
    return job.finding(
        "blocked_loop",
        longest.pid,
        message,
        place or _NO_SAMPLE,
        remedy,
        time=seconds(first),
        until=seconds(last),
        count=len(stalls),
        longest_s=seconds(longest.duration),
        cost_s=seconds(cost),
        delayed=sum(counted) if counted else None,
        stack=evidence_of(place.stack if place else None),
    )


def explained_stalls(job: Job) -> list[Stall]:
    """Returns the stalls that `blocked_loop` accounts for."""
    return [stall for _, stalls in _groups(job) for stall in stalls]


def blocked_loop(job: Job) -> Iterator[Finding]:
    return (_describe(job, *group) for group in _groups(job)[:_MAX_FINDINGS])
