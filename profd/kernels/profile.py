"""One process's kernels in one capture, each tied to the range that launched it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np

from profd.events import TrackKind
from profd.gpu_names import FIRST_CALLS_TID, KERNEL
from profd.stacks import Sample, Stack
from profd.summaries.building.intervals import Intervals, holds
from profd.summaries.building.ranges import Ranges
from profd.summaries.names import Name, Role, Scope, step_number_in, unnumbered
from profd.summaries.reading.sampled_layers import plain_scope
from profd.summaries.tables import UNKNOWN, Integers, Mask, Table, Window, length, take

NONE = -1  # in place of a row
_COMMUNICATION = ("nccl", "rccl")  # what the names of such kernels begin with
_AUTOGRAD = "autograd::engine"  # and those of torch.profiler's ranges on autograd's thread
_NOT_ON_THE_CPU = Role.ON_A_STREAM | Role.ON_GPU

_Number = Annotated[int, msgspec.Meta(ge=UNKNOWN, lt=2**63 - 1)]


class Args(msgspec.Struct, gc=False):
    """The args of a kernel, a copy, a memset or a CUDA call."""

    correlation: _Number = UNKNOWN  # a launch and its kernels share it
    device: _Number = UNKNOWN
    stream: _Number = UNKNOWN
    bytes: _Number = UNKNOWN
    full_name: str = ""  # only the first kernel of its name has it
    capture: _Number = 0  # the first step of profd's capture
    thread: _Number = 0  # of a call that is drawn beside its thread; 0 for the main thread


_COLUMNS = ("correlation", "device", "stream", "bytes", "capture", "thread")


class Profile:
    """`records` are its kernels, copies and sets, and `calls` those of CUDA, both by their start.

    Both have the columns of Args, with `row`, `name`, `start` and `stop` as `ranges` has them. A
    record also has its launch's `launched` and `tid`, and the innermost range then as `launcher`.
    """

    def __init__(
        self,
        pid: int,
        ranges: Ranges,
        records: Table,
        calls: Table,
        full_names: dict[int, str],
        samples: list[Sample],
    ) -> None:
        self.pid = pid
        self.ranges = ranges
        self.records = records
        self.calls = calls
        self.full_names = full_names  # by the column `name`
        self.window: Window = int(records["start"][0]), int(records["stop"].max())
        self._samples = samples
        self._scopes: dict[int, Scope] = {NONE: ()}
        own_tids = ranges.rows["tid"][calls["row"]].astype(np.int64)
        drawn_apart = np.where(calls["thread"] > 0, calls["thread"], self.main_tid)
        calls["tid"] = np.where(own_tids >= FIRST_CALLS_TID, drawn_apart, own_tids)
        # Old traces have whole µs, so a call's start may be that of the next range too.
        calls["launcher"] = self._innermost(calls["tid"], (calls["start"] + calls["stop"]) // 2)
        self._join_launches()
        records["is_kernel"] = self.named(records, lambda name: name.category == KERNEL)
        records["is_communication"] = records["is_kernel"] & self.named(
            records, lambda name: name.name.startswith(_COMMUNICATION)
        )

    def _join_launches(self) -> None:
        numbers = self.calls["correlation"].tolist()
        places = {number: place for place, number in enumerate(numbers) if number != UNKNOWN}
        found = [places.get(number, NONE) for number in self.records["correlation"].tolist()]
        self.records["call"] = np.array(found, np.int64)
        for column, of_call in ("launched", "start"), ("tid", "tid"), ("launcher", "launcher"):
            self.records[column] = np.append(self.calls[of_call], NONE)[found]

    def named(self, table: Table, test: Callable[[Name], bool]) -> Mask:
        """Whether the name of each record or call passes."""
        numbers, places = np.unique(table["name"], return_inverse=True)
        passes = [test(self.ranges.name_of(number)) for number in numbers.tolist()]
        return np.array(passes, bool)[places]

    @cached_property
    def _is_on_a_thread(self) -> Mask:
        ranges = self.ranges
        is_nested: Mask = ranges.rows["track_kind"] != TrackKind.OWN
        return is_nested & ~ranges.has(_NOT_ON_THE_CPU | Role.CUDA_CALL)

    @cached_property
    def main_tid(self) -> int:
        """The thread that takes the steps, or else the one with the most ranges."""
        tids = self.ranges.rows["tid"]
        steps = tids[self.ranges.having(Role.STEP)]
        counts = Counter((steps if len(steps) else tids[self._is_on_a_thread]).tolist())
        return int(counts.most_common(1)[0][0]) if counts else 0

    def _rows_on(self, tid: int) -> Integers:
        """The thread's ranges by their start, each before those within it."""
        ranges = self.ranges
        rows = np.flatnonzero(self._is_on_a_thread & (ranges.rows["tid"] == tid))
        return rows[np.lexsort((ranges.rows["id"][rows], -ranges.stop[rows], ranges.start[rows]))]

    def _innermost(self, tids: Integers, times: Integers) -> Integers:
        """Returns the innermost range that was open on each thread at each time, or NONE."""
        ranges, found = self.ranges, np.full(len(times), NONE)
        for tid in np.unique(tids).tolist():
            rows, asked = self._rows_on(tid), np.flatnonzero(tids == tid)
            begun = ranges.start[rows].searchsorted(times[asked], "right")
            found[asked] = np.append(NONE, rows)[begun]
        while (has_ended := (found != NONE) & (ranges.stop[found] < times)).any():
            found[has_ended] = ranges.parent[found[has_ended]]
        return found

    def scope_of(self, row: int) -> Scope:
        """The range's name, within those around it."""
        if row == NONE:
            return ()
        if (number := int(self.ranges.scope[row])) not in self._scopes:
            scope, outer = list[Name](), number
            while outer != NONE:
                outer, name, _ = self.ranges.scopes[outer].tolist()
                scope.append(self.ranges.name_of(name))
            self._scopes[number] = plain_scope(unnumbered(tuple(reversed(scope))))
        return self._scopes[number]

    def time_by_scope(self) -> tuple[Counter[Scope], Counter[Scope]]:
        """Returns the time of the records that each scope launched: in all, and itself.

        What autograd's thread launches also counts for the ranges in which the main one waits.
        """
        records = self.records
        waiting = self._innermost(np.full(length(records), self.main_tid), records["launched"])
        pairs: Counter[tuple[Scope, Scope]] = Counter()
        columns = records["launcher"], waiting, records["stop"] - records["start"]
        for launcher, waiter, time in zip(*(each.tolist() for each in columns), strict=True):
            pairs[self.scope_of(launcher), self.scope_of(waiter)] += time
        total, own = Counter[Scope](), Counter[Scope]()
        for (scope, waiter), time in pairs.items():
            own[scope] += time
            is_apart = scope and scope[0].name.startswith(_AUTOGRAD) and scope[:1] != waiter[:1]
            for each in scope, waiter if is_apart else ():
                total.update({each[:depth]: time for depth in range(1, len(each) + 1)})
        return total, own

    @cached_property
    def steps(self) -> Integers:
        """The rows of the steps that launched its records."""
        steps, launches = self.ranges.having(Role.STEP), np.sort(self.records["launched"])
        steps = steps[np.argsort(self.ranges.start[steps])]
        firsts, lasts = (
            launches.searchsorted(each[steps]) for each in (self.ranges.start, self.ranges.stop)
        )
        launching: Integers = steps[lasts > firsts]
        return launching

    def step_numbers(self) -> Integers:
        """The number of the step that launched each record, or UNKNOWN."""
        ranges, steps, launched = self.ranges, self.steps, self.records["launched"]
        names = map(ranges.name_of, ranges.rows["name"][steps].tolist())
        in_names = [step_number_in(each.name) for each in names]
        numbers = np.append(np.maximum(ranges.rows["number"][steps], in_names), UNKNOWN)
        places = ranges.start[steps].searchsorted(launched, "right") - 1
        is_within = launched <= np.append(ranges.stop[steps], NONE)[places]
        return np.where(is_within, numbers[places], UNKNOWN).astype(np.int64)

    def time_in(self, roles: Role) -> Intervals:
        """When the main thread was in ranges with any of these roles."""
        rows = self.ranges.having(roles)
        return self.ranges.time_of(rows[self.ranges.rows["tid"][rows] == self.main_tid])

    def doing(self, tid: int, start: int, stop: int) -> Scope:
        """The innermost range in which a thread, or else the main one, spent most of this time."""
        ranges = self.ranges
        overlaps = np.minimum(ranges.stop, stop) - np.maximum(ranges.start, start)
        is_call = ranges.has(Role.CUDA_CALL)
        rows = np.flatnonzero((self._is_on_a_thread | is_call) & (2 * overlaps >= stop - start))
        for thread in tid, self.main_tid:
            if len(own := rows[ranges.rows["tid"][rows] == thread]):
                return self.scope_of(own[ranges.scopes["depth"][ranges.scope[own]].argmax()])
        return ()

    def stacks_in(self, times: Intervals) -> Counter[Stack]:
        """The main thread's samples in those times, which `union` has made."""
        samples = [each for each in self._samples if each.tid == self.main_tid]
        is_within = holds(times, np.array([each.at for each in samples], np.int64))
        weights: Counter[Stack] = Counter()
        for sample in itertools.compress(samples, is_within):
            weights[sample.stack] += sample.weight
        return weights


def _table(ranges: Ranges, role: Role, args: dict[int, Args]) -> Table:
    rows = ranges.having(role)
    rows = rows[np.isin(ranges.rows["id"][rows], list(args))]
    rows = rows[np.lexsort((ranges.stop[rows], ranges.start[rows]))]
    own = [args[number] for number in ranges.rows["id"][rows].tolist()]
    table: Table = {
        column: np.array([getattr(each, column) for each in own], np.int64) for column in _COLUMNS
    }
    table |= {"row": rows, "name": ranges.rows["name"][rows]}
    return table | {"start": ranges.start[rows], "stop": ranges.stop[rows]}


def profiles_in(
    pid: int, ranges: Ranges, args: dict[int, Args], samples: list[Sample], window: Window
) -> Iterator[Profile]:
    """Yields one for each capture that has records in the window. `args` are by a range's id."""
    records, calls = (_table(ranges, role, args) for role in (Role.ON_A_STREAM, Role.CUDA_CALL))
    ids = ranges.rows["id"][records["row"]].tolist()
    full_names = {
        name: args[number].full_name
        for name, number in zip(records["name"].tolist(), ids, strict=True)
        if args[number].full_name
    }
    is_within = (records["stop"] >= window[0]) & (records["start"] <= window[1])
    records = take(records, is_within & (records["device"] != UNKNOWN))
    for column in "start", "stop":
        records[column] = records[column].clip(*window)
    for capture in np.unique(records["capture"]).tolist():
        own_records, own_calls = (take(t, t["capture"] == capture) for t in (records, calls))
        yield Profile(pid, ranges, own_records, own_calls, full_names, samples)
