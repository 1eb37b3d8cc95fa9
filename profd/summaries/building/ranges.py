"""One process's ranges in one trace, nested and clipped to the window, and their totals."""

from functools import cached_property

import numpy as np

from profd.events import Ending, TrackKind
from profd.summaries.building import nesting
from profd.summaries.building.intervals import Intervals, holds, union
from profd.summaries.building.name_table import NameTable
from profd.summaries.building.options import ALL_TIME, Options
from profd.summaries.names import Name, Role, name_id, scope_ids
from profd.summaries.tables import NO_SCOPE, UNKNOWN, Integers, Mask, Table, length, runs, take
from profd.trace import schema

NO_ROWS = np.zeros(0, np.int64)
_MAX_OPEN = 16_384  # ranges that a process can have open at once


def track_ids(rows: Table) -> Integers:
    """Each range's track as the trace numbers it, or UNKNOWN on a thread."""
    kinds = rows["track_kind"]
    in_task, alone = (
        schema.task_track_id(rows["task"].astype(np.int64)),
        schema.own_track_id(rows["id"]),
    )
    return np.where(
        kinds == TrackKind.THREAD, UNKNOWN, np.where(kinds == TrackKind.TASK, in_task, alone)
    )


def _nesting_tracks(rows: Table) -> Integers:
    """A number that the ranges which can nest have in common."""
    tracks = rows["tid"].astype(np.int64)
    tracks += 1
    if (kinds := rows["track_kind"]).any():
        tracks = np.where(kinds == TrackKind.TASK.value, -1 - rows["task"].astype(np.int64), tracks)
        tracks[kinds == TrackKind.OWN.value] = nesting.NO_TRACK
    return tracks


class Ranges:
    """`rows` has the columns of CollectedRanges. A *row* elsewhere is an index into those."""

    def __init__(self, rows: Table, names: NameTable, options: Options, opened: int) -> None:
        """`opened` is when the trace was begun."""
        self._names = names
        self._any_roles = int(np.bitwise_or.reduce(names.roles))
        since, until = options.window
        if options.window != ALL_TIME:
            rows = take(rows, (rows["start"] <= until) & (rows["stop"] >= since))
            rows["ending"][rows["stop"] > until] = Ending.CONTINUES
        if options.track is not None:
            rows = take(rows, track_ids(rows) == options.track)
        self._use(rows)
        self.left_out: Intervals = NO_ROWS, NO_ROWS  # the time that the options leave out
        if options.only_training:
            other_work = self.having(Role.NOT_TRAINING)
            self.left_out = union(rows["start"][other_work], rows["stop"][other_work])
            self._use(take(rows, ~holds(self.left_out, rows["start"])))
        self._adopt_autograd_threads()
        if options.tid is not None:
            self._use(take(self.rows, self.rows["tid"] == options.tid))
        self._drop_redispatches()

        rows = self.rows
        self.start, self.stop = rows["start"], rows["stop"]  # within the window
        if options.window != ALL_TIME:
            self.start, self.stop = self.start.clip(since), self.stop.clip(max=until)
        endings = rows["ending"]
        self.is_finished: Mask = (endings == Ending.FINISHED.value) | (
            endings == Ending.FAILED.value
        )
        self.is_piece: Mask = ~self.is_finished | (rows["earlier"] > 0) | (rows["start"] < since)
        self.is_piece[self._perhaps_open_at(opened)] = True
        self.parent, self.scope, self.scopes = self._nesting

    def __len__(self) -> int:
        return length(self.rows)

    def _use(self, rows: Table) -> None:
        self.rows = rows
        self.__dict__.pop("_nesting", None)

    @cached_property
    def _nesting(self) -> nesting.Nesting:
        rows = self.rows
        return nesting.nest(
            _nesting_tracks(rows), rows["start"], rows["stop"], rows["id"], rows["name"]
        )

    def having(self, roles: Role) -> Integers:
        """Returns the rows whose name has any of these roles."""
        return np.flatnonzero(self.has(roles)) if self._any_roles & roles.value else NO_ROWS

    def has(self, roles: Role, rows: Integers | slice = slice(None)) -> Mask:
        names = self.rows["name"][rows]
        if not self._any_roles & roles.value:
            return np.zeros(len(names), bool)
        found: Mask = ((self._names.roles & roles.value) != 0).take(names)
        return found

    def duration(self, rows: Integers | slice) -> Integers:
        return self.stop[rows] - self.start[rows]

    def finished(self, rows: Integers) -> Integers:
        return rows[self.is_finished[rows]]

    def may_overlap(self, rows: Integers | slice = slice(None)) -> Mask:
        """Whether each can run beside the other ranges of its thread."""
        is_alone: Mask = self.rows["track_kind"][rows] == TrackKind.OWN.value
        return is_alone | self.has(Role.STEP, rows)

    def name_of(self, number: int) -> Name:
        return self._names.names[number]

    def names_having(self, roles: Role) -> set[str]:
        numbers = np.flatnonzero(self._names.roles & roles.value).tolist()
        return {self.name_of(number).name for number in numbers}

    def named(self, name: str) -> Integers:
        is_named = np.array([each.name == name for each in self._names.names])
        return np.flatnonzero(is_named[self.rows["name"]])

    def time_of(self, rows: Integers) -> Intervals:
        return union(self.start[rows], self.stop[rows])

    def start_in_trace(self, rows: Integers | slice) -> Integers:
        """Where the part of each range begins that no earlier trace has."""
        shown_from = self.rows["start"][rows] + self.rows["earlier"][rows]
        starts: Integers = np.minimum(np.maximum(shown_from, self.start[rows]), self.stop[rows])
        return starts

    @cached_property
    def scope_table(self) -> Table:
        """The table `scopes`, in the order that `self.scope` refers to."""
        scopes = self.scopes
        numbers, places = np.unique(scopes["name"], return_inverse=True)
        name_ids = np.array([name_id(self.name_of(each)) for each in numbers.tolist()])[places]
        ids = np.full(len(scopes) + 1, NO_SCOPE)  # the last is for a parent of -1
        by_depth = np.argsort(scopes["depth"], kind="stable")
        for level in (by_depth[run] for run in runs(scopes["depth"][by_depth])):
            ids[level] = scope_ids(ids[scopes["parent"][level]], name_ids[level])
        return {"scope": ids[:-1], "parent": ids[scopes["parent"]], "name_id": name_ids}

    def scope_id(self, rows: Integers) -> Integers:
        """Each row's scope as the tables have it. A row of -1 has NO_SCOPE."""
        return np.where(rows < 0, NO_SCOPE, self.scope_table["scope"][self.scope[rows]])

    def holders(self, outer: Integers, inner: Integers | slice = slice(None)) -> Integers:
        """For each inner row, the last outer row to begin before it, if that holds it; else -1."""
        starts, stops = self.rows["start"], self.rows["stop"]
        outer = outer[np.argsort(starts[outer])]
        found = outer[np.searchsorted(starts[outer], starts[inner], "right") - 1]
        found[(starts[found] > starts[inner]) | (stops[found] < stops[inner])] = -1
        return found

    @cached_property
    def step_of(self) -> Integers | None:
        """For each range that lies directly in a step on its thread, that step's row; else -1."""
        if not len(steps := self.having(Role.STEP)):
            return None
        step = self.holders(steps)
        is_in = (step >= 0) & (self.rows["tid"][step] == self.rows["tid"]) & ~self.may_overlap()
        is_in &= (self.parent < 0) | ~is_in[self.parent]
        step[~is_in] = -1
        return step

    def _adopt_autograd_threads(self) -> None:
        """On a GPU, autograd runs on a thread of its own. Its ranges go to the one that waits."""
        layers, wholes = self.having(Role.LAYER_BACKWARD), self.having(Role.BACKWARD)
        if not len(layers) or not len(wholes):
            return
        tids = self.rows["tid"]
        holders = self.holders(wholes, layers)
        is_elsewhere = (holders >= 0) & (tids[holders] != tids[layers])
        autograd_tids = np.setdiff1d(tids[layers[is_elsewhere]], tids[holders[is_elsewhere]])
        if len(autograd_tids):
            rows = np.flatnonzero(np.isin(tids, autograd_tids))
            holders = self.holders(wholes[~np.isin(tids[wholes], autograd_tids)], rows)
            adopted = tids.copy()
            adopted[rows] = np.where(holders >= 0, tids[holders], tids[rows])
            self._use(self.rows | {"tid": adopted})

    def _drop_redispatches(self) -> None:
        """As torch.profiler does, counts an operator that only calls its namesake once."""
        if len(self.having(Role.TORCH_PROFILER_OP)):
            parent, name = self._nesting.parent, self.rows["name"]
            siblings = np.bincount(parent + 1)[parent + 1]
            is_namesake = (parent >= 0) & (name == name[parent]) & (siblings == 1)
            self._use(take(self.rows, ~(self.has(Role.TORCH_PROFILER_OP) & is_namesake)))

    def _perhaps_open_at(self, opened: int) -> Integers:
        """Returns the rows that may have a fragment in the previous trace, and do not say so.

        That happens if a range ends just as the trace is finished, or the daemon is killed then.
        Such a range began before the first end on its track.
        """
        rows = np.flatnonzero(self.rows["start"] < opened)
        if not len(rows):
            return rows
        early = take(self.rows, rows)
        tracks = _nesting_tracks(early)
        _, numbers = np.unique(tracks, return_inverse=True)
        first_ends = np.full(len(rows), np.iinfo(np.int64).max)
        np.minimum.at(first_ends, numbers, early["stop"])
        rows = rows[(early["start"] <= first_ends[numbers]) | (tracks == nesting.NO_TRACK)]
        by_start: Integers = rows[np.argsort(self.rows["start"][rows], kind="stable")]
        return by_start[:_MAX_OPEN]
