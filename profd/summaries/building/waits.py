"""The tables `waits`, `gpu_work` and `launches`: when a process waited, or its GPU ran dry."""

from functools import cached_property

import numpy as np

from profd.events import TrackKind
from profd.summaries.building.intervals import Intervals, overlap, union
from profd.summaries.building.ranges import Ranges
from profd.summaries.names import COMMUNICATION, Role
from profd.summaries.tables import Integers, TableSet, runs

MAX_WAITS = 256  # kinds of wait of one process; the longest are kept


class Waits:
    """The waits of one process in one trace."""

    def __init__(self, ranges: Ranges, has_dry_time: bool, main_tid: int) -> None:
        self._ranges = ranges
        self._has_dry_time = has_dry_time
        self._main_tid = main_tid

    def _cost(self, starts: Integers, stops: Integers) -> Integers:
        """A wait on the CPU costs only the time for which the GPU ran dry, where that is known."""
        if not self._has_dry_time:
            return stops - starts
        return overlap(starts, stops, self._ranges.time_of(self._ranges.having(Role.GPU_DRY)))

    @cached_property
    def for_ranks(self) -> Intervals:
        """When it waited for other ranks: on a GPU, while a call held up the compute stream."""
        ranges = self._ranges
        starts, stops = self._for_ranks_on_cpu()
        starts = stops - self._cost(starts, stops)
        on_gpu, is_wait = ranges.having(Role.GPU_WAIT_FOR_RANKS), stops > starts
        return union(
            np.append(starts[is_wait], ranges.start[on_gpu]),
            np.append(stops[is_wait], ranges.stop[on_gpu]),
        )

    def _for_ranks_on_cpu(self) -> Intervals:
        """Returns when the CPU waited for other ranks.

        A call that overlaps other work counts only from the thread's last start or end of a range.
        """
        ranges = self._ranges
        tids, names = ranges.rows["tid"], ranges.rows["name"]
        calls = ranges.finished(ranges.having(Role.COMMUNICATION))
        # On a GPU, DDP launches its buckets from autograd's own thread.
        calls = calls[ranges.may_overlap(calls) | (tids[calls] == self._main_tid)]
        if len(calls) and len(on_gpu := ranges.having(Role.ON_GPU)):
            # Beside NCCL's calls there may be gloo's, of the same names.
            timed = {ranges.name_of(number).name for number in np.unique(names[on_gpu]).tolist()}
            twins = [
                number
                for number in np.unique(names[calls]).tolist()
                if (name := ranges.name_of(number)).name in timed and name.category != COMMUNICATION
            ]
            calls = calls[~(np.isin(names[calls], twins) | ranges.rows["is_queued"][calls])]
        starts, stops = ranges.start[calls], ranges.stop[calls]
        if (is_apart := ranges.may_overlap(calls)).any():
            is_work = np.isin(tids, [self._main_tid, *np.unique(tids[calls])])
            is_work &= ~(ranges.has(Role.COMMUNICATION) | ranges.may_overlap())
            moves = np.sort(np.hstack([0, ranges.start[is_work], ranges.stop[is_work]]))
            last_moves = moves[np.searchsorted(moves, stops) - 1]
            starts = np.where(is_apart, np.maximum(starts, last_moves), starts)
        return union(starts, stops)

    def write(self, tables: TableSet, pid: int, loop_tids: set[int]) -> None:
        """`loop_tids` are the threads whose waits for data matter."""
        rows = [(pid, False, *wait) for tid in loop_tids for wait in self._for_data(tid)]
        rows = sorted(rows, key=lambda row: row[-2])[-MAX_WAITS:]
        starts, stops = self.for_ranks
        if len(starts):
            rows.append((pid, True, self._main_tid, "", *_totals(stops - starts)))
        tables.add_rows("waits", rows)
        self._write_gpu_work(tables, pid)
        self._write_launches(tables, pid)

    def _for_data(self, tid: int) -> list[tuple[int, str, int, int, int]]:
        ranges = self._ranges
        rows = ranges.finished(ranges.having(Role.DATA))
        # A task that loads is a producer, unless it says that it waits.
        blocks = ranges.rows["track_kind"][rows] == TrackKind.THREAD
        blocks |= ranges.has(Role.SAYS_WAIT, rows)
        rows = rows[blocks & (ranges.rows["tid"][rows] == tid)]
        rows = rows[np.argsort(ranges.rows["name"][rows])]
        names, costs = ranges.rows["name"][rows], self._cost(ranges.start[rows], ranges.stop[rows])
        return [
            (tid, ranges.name_of(names[run.start]).name, *_totals(costs[run]))
            for run in runs(names)
        ]

    def _write_gpu_work(self, tables: TableSet, pid: int) -> None:
        ranges = self._ranges
        dry, backward = ranges.having(Role.GPU_DRY), ranges.having(Role.GPU_BACKWARD)
        if not len(dry) and not len(backward):
            return
        durations, parents = ranges.duration(dry), ranges.parent[dry].astype(np.int64)
        is_in_a_pass = (parents >= 0) & ~ranges.has(Role.GPU_STEP, parents)
        # An idle GPU has caught up with the CPU, so the CPU's range tells what it waits for.
        optimizing = ranges.time_of(ranges.having(Role.OPTIMIZER))
        in_optimizer = overlap(ranges.start[dry], ranges.stop[dry], optimizing)
        tables.add(
            "gpu_work",
            1,
            process=pid,
            dry=durations.sum(),
            dry_while_launching=np.where(is_in_a_pass, durations, in_optimizer).sum(),
            backward=ranges.duration(backward).sum(),
            dry_in_backward=durations[is_in_a_pass & ranges.has(Role.GPU_BACKWARD, parents)].sum(),
        )

    def _write_launches(self, tables: TableSet, pid: int) -> None:
        rows = self._ranges.rows
        launches = self._ranges.having(Role.NCCL_LAUNCH)
        if len(times := np.sort(rows["start"][launches[rows["earlier"][launches] == 0]])):
            longest_gap = np.diff(times).max(initial=0)
            tables.add_rows("launches", [(pid, len(times), times[0], times[-1], longest_gap)])


def _totals(durations: Integers) -> tuple[int, int, int]:
    return len(durations), int(durations.sum()), int(durations.max())
