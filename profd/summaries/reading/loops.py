"""Reads what each process does over and over, and reduces it to a bounded size."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profd.events import TrackKind
from profd.summaries.building.steps import WARM_UP
from profd.summaries.merge import Merge
from profd.summaries.names import STEPS
from profd.summaries.servers import are_requests
from profd.summaries.tables import (
    NOT_TRAINING,
    STEP_FIGURES,
    UNKNOWN,
    Floats,
    StepKind,
    Table,
    reduce_runs,
    run_starts,
    runs,
    take,
)
from profd.summaries.timing import Timing

GPU_STEPS = "step (on the GPU)"  # the key of the same steps, for as long as they lasted there
MIN_NORMAL_SHARE = 0.1  # of requests; all the others may be slow ones
_MAX_LOOPS = 8  # of one process; those with the most time are kept
_ROWS_AT_ONCE = 250_000  # but a loop is always read whole
_MAX_POINTS = 400  # the blocks of one loop
_MIN_POINTS = 64
_MAX_TOTAL_POINTS = 200_000  # shared among the loops, to bound memory
_NEIGHBOURS = 32  # iterations, whose median is what is usual at that time
_OUTLIER_FACTOR = 1.5  # times that median, for an iteration to be kept among the slowest
_MAX_OVERLAP = 1.05  # the time of consecutive iterations, as a share of their span
_SUMS = ("calls", "duration", "training", *STEP_FIGURES)

# Steps make one loop, whatever their names.
_LOOP = f"""CASE kind WHEN '{StepKind.STEP.value}' THEN '{STEPS}'
    WHEN '{StepKind.GPU.value}' THEN '{GPU_STEPS}' ELSE name END"""


class Iteration(NamedTuple):
    duration: int
    start: int
    number: int
    tid: int
    track: int
    track_kind: int  # a TrackKind
    figures: dict[str, float]  # those of a row of `Loop.blocks`
    usual: float  # the training time of those around it

    @property
    def end(self) -> int:
        return self.start + self.duration


_COLUMNS = Iteration._fields[:-2]


@dataclass
class Loop:
    """The finished iterations of one process.

    Neighbouring ones share a row of `blocks`. It has their `start`, `stop`, first
    `number` and greatest `memory`, and the sums of `calls`, `duration` and STEP_FIGURES. `training`
    is the duration without NOT_TRAINING.
    """

    name: str
    first: Iteration
    last: Iteration
    count: int
    warm_from: int  # when its warm-up ended, or 0 if it never did
    timing: Timing  # after the warm-up, as are the next three
    blocks: Table
    typical: Iteration | None
    slowest: list[Iteration]  # those that stand out from their neighbours, in order of time

    @property
    def end(self) -> int:
        return self.last.end

    @property
    def span(self) -> int:
        return self.end - self.first.start

    @property
    def is_of_requests(self) -> bool:
        return are_requests(self.name, self.last.track_kind)

    @property
    def is_of_tasks(self) -> bool:
        """Whether it is of requests that run as asyncio tasks."""
        return self.is_of_requests and self.last.track_kind == TrackKind.TASK

    @property
    def is_concurrent(self) -> bool:
        """Whether its iterations overlap, as requests do. Their figures then count time twice."""
        return bool(self.blocks["duration"].sum() > _MAX_OVERLAP * self.span)


def _usual_nearby(times: Floats) -> Floats:
    """The median around each iteration. Near a lasting change, it is that of the slower side."""
    parts = max(len(times) // _NEIGHBOURS, 1)
    size = len(times) // parts
    medians = np.median(times[: parts * size].reshape(parts, size), axis=1)
    padded = np.pad(medians, 1, "edge")
    nearby = np.max([padded[:-2], medians, padded[2:]], axis=0)
    usual: Floats = nearby[(np.arange(len(times)) // size).clip(max=parts - 1)]
    return usual


def _blocks(table: Table, points: int) -> Table:
    count = len(table["start"])
    columns = {name: table[name] for name in ("start", "number", "memory", *_SUMS)}
    columns["stop"] = table["start"] + table["duration"] + table["gaps"]
    starts = run_starts(np.arange(count) * points // max(count, 1))
    return reduce_runs(columns, starts, _SUMS, ["stop", "memory"])


def _loop_of(
    name: str, table: Table, grouped: dict[int, int], detail_from: int, points: int, warm_up: int
) -> Loop:
    """`grouped` is the histogram of the iterations that have no row of their own."""
    calls, durations = table["calls"], table["duration"]
    positions = calls.cumsum() - calls
    table["number"] = np.where(table["number"] == UNKNOWN, positions, table["number"])

    table["training"] = (durations - sum(table[phase] for phase in NOT_TRAINING)).clip(0)
    usual, middle = _usual_nearby(table["training"] / calls), 0.5
    if name != GPU_STEPS and are_requests(name, table["track_kind"][-1]):
        middle = MIN_NORMAL_SHARE
        usual[:] = np.quantile(durations / calls, middle)

    def iteration(row: int) -> Iteration:
        values = [int(table[column][row]) for column in _COLUMNS]
        figures = {name: float(table[name][row]) for name in _SUMS}
        return Iteration._make([*values, figures, float(usual[row])])

    warm = np.flatnonzero((positions >= warm_up) & (calls == 1))
    timing = Timing.of(durations[warm])
    timing.add_histogram(grouped, int(durations[calls > 1].sum()))
    typical = None
    if len(warm):
        with_detail = warm[table["start"][warm] >= detail_from]
        choices = with_detail if len(with_detail) else warm
        typical = iteration(choices[np.abs(durations[choices] - timing.quantile(middle)).argmin()])
    slow = warm[durations[warm] > _OUTLIER_FACTOR * usual[warm]]
    slowest = slow[np.argsort(usual[slow] - durations[slow])[:points]]
    # A program's last step may hold all that it does before it ends.
    last = -1 if len(warm) > 1 and table["training"][-1] > _OUTLIER_FACTOR * usual[-1] else None

    return Loop(
        STEPS if name == GPU_STEPS else name,
        iteration(0),
        iteration(-1),
        int(calls.sum()),
        int(table["start"][warm[0]]) if len(warm) else 0,
        timing,
        _blocks(take(table, slice(int(positions.searchsorted(warm_up)), last)), points),
        typical,
        list(map(iteration, np.sort(slowest).tolist())),
    )


def read_loops(
    merge: Merge, detail_from: dict[int, int], warm: set[int]
) -> Iterator[tuple[int, str, Loop]]:
    """Yields each process, with each of its loops and their keys.

    A typical iteration is one from `detail_from` on if possible, since its trace is still there.
    The `warm` processes have no warm-up, since someone chose the few steps to record.
    """
    finished = (
        f"SELECT *, {_LOOP} AS loop FROM ({merge.steps(STEP_FIGURES, ['memory'])}) WHERE calls > 0"
    )
    numbered = merge.keep(
        "loops",
        f"""SELECT *, row_number() OVER (ORDER BY process, loop) - 1 AS loop_number FROM (
            SELECT process, loop, count(*) AS row_count FROM ({finished}) GROUP BY process, loop
            QUALIFY row_number() OVER (PARTITION BY process ORDER BY sum(duration) DESC, loop)
                <= {_MAX_LOOPS})""",
    )
    loops = merge.rows(f"SELECT process, loop, row_count {numbered} ORDER BY loop_number")
    points = min(max(_MAX_TOTAL_POINTS // max(len(loops), 1), _MIN_POINTS), _MAX_POINTS)
    grouped: defaultdict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    histograms = (
        f"SELECT process, {_LOOP}, bucket, sum(calls) FROM ({merge.step_histograms}) GROUP BY ALL"
    )
    for pid, name, bucket, calls in merge.rows(histograms):
        grouped[pid, name][bucket] = calls

    rows_so_far = np.cumsum([row_count for *_, row_count in loops], dtype=np.int64)
    for numbers in runs(rows_so_far // _ROWS_AT_ONCE):
        query = f"""
            SELECT loop_number, calls, gaps, memory, {", ".join((*_COLUMNS, *STEP_FIGURES))}
            FROM ({finished}) JOIN loops USING (process, loop)
            WHERE loop_number >= {numbers.start} AND loop_number < {numbers.stop}
                AND process BETWEEN {loops[numbers.start][0]} AND {loops[numbers.stop - 1][0]}"""
        for table in _each_loop(merge.table(query)):
            pid, name, _ = loops[table["loop_number"][0]]
            warm_up = 0 if pid in warm else WARM_UP
            loop = _loop_of(
                name, table, grouped[pid, name], detail_from.get(pid, 0), points, warm_up
            )
            yield pid, name, loop
            table.clear()  # before the next rows are fetched


def _each_loop(table: Table) -> Iterator[Table]:
    """Sorts the rows a column at a time, since a week's steps of one process take 100 MB."""
    order = np.lexsort((table["duration"], table["start"], table["loop_number"]))
    for name in table:
        table[name] = table[name][order]
    return (take(table, run) for run in runs(table["loop_number"]))
