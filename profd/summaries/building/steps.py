"""The table `steps`: each iteration of what a process does over and over.

That is its steps, or else its largest repeated ranges, such as a server's requests. Which of those
is the main loop is known only once all the summaries are merged.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from profd.summaries.building.gpu_use import ProcessGpus
from profd.summaries.building.phases import Phases
from profd.summaries.building.ranges import Ranges, track_ids
from profd.summaries.building.step_figures import StepFigures
from profd.summaries.names import STEPS, Role, loop_name, step_number_in
from profd.summaries.tables import (
    STEP_MAXIMA,
    STEP_SUMS,
    UNKNOWN,
    Integers,
    StepKind,
    Table,
    TableSet,
    length,
    reduce_runs,
    run_starts,
    take,
)
from profd.summaries.timing import buckets_of

WARM_UP = 3  # iterations at the start, which are kept apart and count for no usual time
_SLOWEST_KEPT = 8
_MAX_ROWS = 2000  # of one loop in a trace's summary; past that, iterations are grouped
_MAX_REPEATED = 3  # ranges that are taken for loops, in a process with no steps
_MIN_REPEATED_NS = 10**6  # the mean duration of such a range
_WAITS = Role.DATA | Role.COMMUNICATION | Role.IDLE
_NOT_A_LOOP = _WAITS | Role.GC | Role.NOT_TRAINING | Role.ON_A_STREAM


class Loop(NamedTuple):
    kind: StepKind
    name: str
    rows: Integers  # by their start


def find_loops(ranges: Ranges) -> list[Loop]:
    on_gpu = ranges.having(Role.GPU_STEP)
    on_gpu = on_gpu[ranges.rows["number"][on_gpu] != UNKNOWN]
    names = ranges.rows["name"]
    # The numbers of the names that make up each loop.
    members: defaultdict[tuple[StepKind, str], list[int]] = defaultdict(list)
    if len(rows := ranges.having(Role.STEP)) or len(on_gpu):
        members[StepKind.STEP, STEPS] = np.unique(names[rows]).tolist()
    elif len(rows := _candidates(ranges, ranges.having(Role.NAMED_STEP))):
        for number in np.unique(names[rows]).tolist():
            members[StepKind.NAMED, loop_name(ranges.name_of(number))].append(number)
    elif largest := _largest_repeated(ranges):
        rows = _candidates(ranges, np.flatnonzero(np.isin(names, largest)))
        for number in largest:
            members[StepKind.REPEATED, ranges.name_of(number).name].append(number)
    found = {key: rows[np.isin(names[rows], numbers)] for key, numbers in members.items()}
    found[StepKind.GPU, STEPS] = ranges.finished(on_gpu)
    return [
        Loop(kind, name, rows[np.argsort(ranges.start[rows], kind="stable")])
        for (kind, name), rows in found.items()
        if len(rows)
    ]


def _candidates(ranges: Ranges, rows: Integers) -> Integers:
    is_no_loop = ranges.has(_NOT_A_LOOP, rows) | ranges.may_overlap(rows)
    return ranges.finished(rows[~(is_no_loop | ranges.rows["is_untimed"][rows])])


def _largest_repeated(ranges: Ranges) -> list[int]:
    """Returns the numbers of the names with the most time in the two outermost levels."""
    rows = _candidates(ranges, np.flatnonzero((ranges.scopes["depth"] <= 1).take(ranges.scope)))
    names = ranges.rows["name"][rows]
    totals, counts = np.bincount(names, ranges.duration(rows)), np.bincount(names)
    largest = np.argsort(-totals)[:_MAX_REPEATED].tolist()
    return [each for each in largest if each and totals[each] > _MIN_REPEATED_NS * counts[each]]


class LoopWriter(NamedTuple):
    """Writes the loops of one process in one trace."""

    pid: int
    ranges: Ranges
    main_tid: int  # steps on a GPU get this thread, which launched them
    on_cpu: Phases
    on_gpu: Phases
    figures: StepFigures
    gpus: ProcessGpus | None

    def write(self, tables: TableSet, loop: Loop, keeps_every_step: bool) -> None:
        ranges, count = self.ranges, len(loop.rows)
        needed = "name", "number", "start", "id", "tid", "task", "track_kind"
        rows = {name: ranges.rows[name][loop.rows] for name in needed}
        starts, stops = ranges.start_in_trace(loop.rows), ranges.stop[loop.rows]
        if loop.kind is not StepKind.STEP:  # then no other trace has a row for the earlier part
            starts = ranges.start[loop.rows]
        table = {
            "number": rows["number"],
            "start": rows["start"],
            "duration": stops - rows["start"],
            "gaps": np.zeros(count, np.int64),
            "calls": ranges.is_finished[loop.rows].astype(np.int64),
            "is_piece": ranges.is_piece[loop.rows] & (loop.kind is StepKind.STEP),
            "tid": rows["tid"],
            "track": track_ids(rows),
            "track_kind": rows["track_kind"],
            **(self.on_gpu if loop.kind is StepKind.GPU else self.on_cpu).between(starts, stops),
            **self.figures.resources(starts, stops),
        }
        if loop.kind is StepKind.GPU:
            table |= self._of_gpu_steps(rows["number"], starts, stops)
        else:
            table |= self.figures.work(loop.rows)
            table["skipped"] = self.figures.skipped(starts, stops)
        numbers, places = np.unique(rows["name"], return_inverse=True)
        names = [ranges.name_of(each).name for each in numbers.tolist()]
        if loop.kind in (StepKind.NAMED, StepKind.STEP):
            in_names = np.array(list(map(step_number_in, names)))[places]
            table["number"] = np.where(rows["number"] == UNKNOWN, in_names, rows["number"])
        if loop.kind is StepKind.STEP:
            table["name"] = np.array(names, object)[places]
            table["in_children"] = _time_in_children(ranges, loop.rows)
            if self.gpus:
                use = self.gpus.use_between(starts, stops)
                table |= {name: values.round().astype(np.int64) for name, values in use.items()}
                table |= {name: np.full(count, value) for name, value in self.gpus.facts.items()}
        key = {"process": self.pid, "kind": loop.kind.value, "name": loop.name}
        write_grouped(tables, key, table, count if keeps_every_step else _MAX_ROWS)

    def _of_gpu_steps(self, numbers: Integers, starts: Integers, stops: Integers) -> Table:
        """Each gets the work of the CPU's step with its number, or of the nearest in this trace."""
        ranges = self.ranges
        table = {
            "tid": np.full(len(numbers), self.main_tid),
            "dry": self.on_gpu.in_own_work(
                starts, stops, ranges.time_of(ranges.having(Role.GPU_DRY))
            ),
        }
        if len(steps := ranges.finished(ranges.having(Role.STEP))):
            steps = steps[np.argsort(ranges.rows["number"][steps])]
            nearest = ranges.rows["number"][steps].searchsorted(numbers).clip(max=len(steps) - 1)
            table |= self.figures.work(steps[nearest])
        return table


def _time_in_children(ranges: Ranges, steps: Integers) -> Integers:
    assert ranges.step_of is not None
    children = np.flatnonzero((ranges.step_of >= 0) & ~ranges.is_piece)
    totals = np.zeros(len(ranges), np.int64)
    np.add.at(totals, ranges.step_of[children], ranges.duration(children))
    return totals[steps]


def write_grouped(tables: TableSet, key: dict[str, Any], table: Table, max_rows: int) -> None:
    """Writes one loop's rows, which are in order, and groups them by time if they are too many.

    The slowest of each stretch of time keeps its row, as do the first and last ones, and pieces.
    """
    count = length(table)
    if count <= max_rows:
        tables.add("steps", count, **(key | table))
        return
    starts, is_single = table["start"], table["calls"] == 1
    width = (int(starts[-1] - starts[0]) + 1) // max(max_rows // 4, 1) + 1
    bins = (starts - starts[0]) // width
    firsts = run_starts(bins)
    durations = np.where(is_single, table["duration"], -1)
    longest = np.repeat(np.maximum.reduceat(durations, firsts), np.diff(firsts, append=count))
    slowest = np.flatnonzero(durations == longest)
    is_kept = table["is_piece"].copy()
    is_kept[slowest[run_starts(bins[slowest])]] = True
    is_kept[np.argsort(durations, kind="stable")[-_SLOWEST_KEPT - WARM_UP :]] = True
    is_kept[:WARM_UP] = is_kept[-1] = True
    # A group of one would count both by its row and in the histogram.
    rest = np.flatnonzero(~is_kept)
    is_kept[rest[np.bincount(bins[rest])[bins[rest]] == 1]] = True
    kept = take(table, is_kept)
    tables.add("steps", length(kept), **(key | kept))

    rest = np.flatnonzero(~is_kept)
    if not len(rest):
        return
    grouped = take(table, rest)
    buckets, calls = np.unique(buckets_of(grouped["duration"][is_single[rest]]), return_counts=True)
    tables.add("step_histograms", len(calls), **key, bucket=buckets, calls=calls)
    grouped["stop"] = grouped["start"] + grouped["duration"] + grouped["gaps"]
    sums, maxima = {"duration", "calls", *STEP_SUMS}, {"stop", *STEP_MAXIMA}
    groups = reduce_runs(
        grouped, run_starts(bins[rest]), sums & grouped.keys(), maxima & grouped.keys()
    )
    groups["gaps"] = groups.pop("stop") - groups["start"] - groups["duration"]
    tables.add("steps", length(groups), **(key | groups))
