"""The table `stalls`: each time that an event loop was held up, with the stack from within it."""

from typing import Any, NamedTuple

import numpy as np

from profd.events import TrackKind
from profd.stacks import NOT_SAMPLED, TORN, Stack
from profd.summaries.building.args import amount
from profd.summaries.building.ranges import Ranges
from profd.summaries.building.samples import CollectedSamples, Samples
from profd.summaries.servers import callback_in
from profd.summaries.tables import UNKNOWN, TableSet

_MS = 10**6
_MAX_STALL_MS = 10**9  # so that a wrong arg overflows nothing
_MAX_CATCH_UP = 50 * _MS  # after a stall, in which the requests that arrived during it begin
_MIN_SAMPLES_PER_TASK = 1.5  # with fewer, each of many tasks ran only briefly
_MIN_CALLBACK = 20 * _MS  # the mean in a stall, if the samples do not tell the tasks apart
_MIN_OTHER_SHARE = 0.6  # of a stall, for which another thread must have run


class StallMark(NamedTuple):
    at: int
    tid: int
    args: dict[str, Any]


def _time_by_stack(samples: Samples, start: int, stop: int) -> dict[int, int]:
    ends = samples["stop"]
    times = (ends.clip(max=stop) - (ends - samples["weight"]).clip(start)).clip(0)
    totals = np.bincount(samples["stack"], times)
    return {number: int(totals[number]) for number in np.flatnonzero(totals).tolist()}


def _is_one_call(within: Samples, mean_callback: float) -> bool:
    """Whether a stall was one call or a few long ones, and not a burst of short callbacks."""
    tasks = within["task"][within["task"] != 0]
    if len(tasks) > 1:
        return len(tasks) >= _MIN_SAMPLES_PER_TASK * len(np.unique(tasks))
    return mean_callback >= _MIN_CALLBACK


def _main_stack(times: dict[int, int], stacks: list[Stack]) -> int | None:
    """The callback with the most time, unless the loop was idle for longer than all of them."""
    seen = {n: time for n, time in times.items() if stacks[n].frames[0] not in (NOT_SAMPLED, TORN)}
    busy = {number: time for number, time in seen.items() if callback_in(stacks[number])}
    chosen = busy if 2 * sum(busy.values()) >= sum(seen.values()) else seen.keys() - busy.keys()
    return max(sorted(chosen, key=lambda n: stacks[n].id), key=seen.__getitem__, default=None)


class _Requests:
    """The outermost ranges of one process's tasks."""

    def __init__(self, ranges: Ranges) -> None:
        rows = np.flatnonzero((ranges.rows["track_kind"] == TrackKind.TASK) & (ranges.parent < 0))
        self._starts, self._stops = ranges.start[rows], ranges.stop[rows]
        self._tids, self._tasks = ranges.rows["tid"][rows], ranges.rows["task"][rows]

    def delayed(self, tid: int, start: int, until: int, holders: set[int]) -> int:
        if not (is_own := self._tids == tid).any():
            return UNKNOWN
        tasks = set(self._tasks[is_own & (self._starts <= until) & (self._stops > start)].tolist())
        return len(tasks) - (len(tasks & holders) == 1)  # several holders delay one another


def write_stalls(
    tables: TableSet,
    pid: int,
    marks: list[StallMark],
    collected: CollectedSamples,
    ranges: Ranges | None,
) -> list[Stack]:
    """Returns the stacks that its rows refer to."""
    if not marks:
        return []
    samples, stacks = collected.samples, collected.stacks
    running = samples[samples["is_running"]]
    by_thread = {tid: samples[samples["tid"] == tid] for tid in {mark.tid for mark in marks}}
    requests, rows, used = _Requests(ranges) if ranges else None, [], []
    for at, tid, args in marks:
        ago, length = (
            round(min(amount(args.get(name)), _MAX_STALL_MS) * _MS)
            for name in ("ended_ms_ago", "duration_ms")
        )
        start, stop = at - ago - length, at - ago
        own = by_thread[tid]
        own = own[(own["stop"] > start) & (own["stop"] - own["weight"] < stop)]
        main = _main_stack(times := _time_by_stack(own, start, stop), stacks)
        on_a_core = own[own["is_running"] | own["is_runnable"]]
        is_running = 2 * sum(_time_by_stack(on_a_core, start, stop).values()) > sum(times.values())
        others = running[(running["stop"] > start) & (running["stop"] <= stop)]
        of_others = _time_by_stack(others[others["tid"] != tid], start, stop)
        other = None
        if not is_running and sum(of_others.values()) >= _MIN_OTHER_SHARE * length:
            other = _main_stack(of_others, stacks)
        holders = set(own["task"][own["stack"] == main].tolist())
        until = stop + min(ago, _MAX_CATCH_UP)
        mean_callback = length / max(amount(args.get("callbacks")), 1)
        used += [stacks[number] for number in (main, other) if number is not None]
        rows.append(
            (
                *(pid, tid, start, stop),
                *("" if number is None else stacks[number].id for number in (main, other)),
                int(min(amount(args.get("tasks")), _MAX_STALL_MS)),
                requests.delayed(tid, start, until, holders) if requests else UNKNOWN,
                is_running,
                _is_one_call(own[own["stop"] <= stop], mean_callback),
                *(args.get(name) is True for name in ("full_gc", "startup")),
            )
        )
    tables.add_rows("stalls", rows)
    return used
