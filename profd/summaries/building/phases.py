"""Splits a process's time into phases that do not overlap, for the tables `steps` and `phases`."""

import numpy as np

from profd.events import TrackKind
from profd.summaries.building.intervals import Intervals, intersection, overlap, union
from profd.summaries.building.ranges import Ranges
from profd.summaries.names import Role
from profd.summaries.tables import NOT_TRAINING, PHASES, Integers, Table, TableSet


class Phases:
    """One process's phases in one trace. Time in two of them counts for the earlier in PHASES."""

    def __init__(self, times: dict[str, Intervals]) -> None:
        self._times = times
        self._so_far: dict[str, Intervals] = {}  # each phase's time, with that of the earlier ones
        starts, stops = np.zeros((2, 0), np.int64)
        for phase in PHASES:
            if len(times[phase][0]):
                starts, stops = self._so_far[phase] = union(
                    np.append(starts, times[phase][0]), np.append(stops, times[phase][1])
                )

    def between(self, starts: Integers, stops: Integers) -> Table:
        """Returns the time of each phase in each interval. A phase with none may be missing."""
        phases, counted = {}, np.zeros(len(starts), np.int64)
        for phase, so_far in self._so_far.items():
            covered = overlap(starts, stops, so_far)
            phases[phase], counted = covered - counted, covered
        return phases

    def in_own_work(self, starts: Integers, stops: Integers, others: Intervals) -> Integers:
        """Returns how much of each interval is in `others`, while it trained and did not wait."""
        parts = [self._times[phase] for phase in (*NOT_TRAINING, "communication")]
        apart, both = (union(*np.hstack(each)) for each in (parts, [*parts, others]))
        return overlap(starts, stops, both) - overlap(starts, stops, apart)

    def write(self, tables: TableSet, pid: int, edges: list[int]) -> None:
        """Adds up the time between each edge and the next."""
        starts, stops = np.array(edges[:-1]), np.array(edges[1:])
        for phase, totals in self.between(starts, stops).items():
            rows = zip(starts.tolist(), stops.tolist(), totals.tolist(), strict=True)
            tables.add_rows("phases", [(pid, phase, *row) for row in rows if row[-1]])


def times_on_cpu(ranges: Ranges, tid: int, waits_for_ranks: Intervals) -> dict[str, Intervals]:
    """Returns when one thread was in each phase. These may still overlap."""

    def time_of(rows: Integers) -> Intervals:
        return ranges.start_in_trace(rows), ranges.stop[rows]

    def outermost(roles: Role) -> Integers:
        rows = ranges.having(roles)
        parents = ranges.parent[rows].astype(np.int64)
        is_outermost = (parents < 0) | ~ranges.has(roles, parents)
        chosen: Integers = rows[is_outermost & (ranges.rows["tid"][rows] == tid)]
        return chosen

    data = outermost(Role.DATA)
    # A task that loads is a producer, unless it says that it waits.
    blocks = (ranges.rows["track_kind"][data] != TrackKind.TASK) | ranges.has(Role.SAYS_WAIT, data)
    return {
        "checkpoint": time_of(outermost(Role.CHECKPOINT)),
        "compile": time_of(outermost(Role.COMPILE)),
        "evaluation": time_of(outermost(Role.EVALUATION)),
        "communication": waits_for_ranks,
        "gc": time_of(ranges.having(Role.GC)),  # on any thread, since it holds the GIL
        "data": time_of(data[blocks]),
        "optimizer": time_of(outermost(Role.OPTIMIZER)),
        "backward": time_of(outermost(Role.BACKWARD | Role.LAYER_BACKWARD)),
        "forward": time_of(outermost(Role.FORWARD)),
    }


def times_on_gpu(ranges: Ranges, on_cpu: dict[str, Intervals]) -> dict[str, Intervals]:
    """The same by the GPU's clock, where a pause on the CPU counts only while the GPU ran dry."""
    dry = ranges.time_of(ranges.having(Role.GPU_DRY))
    backward = ranges.time_of(ranges.having(Role.GPU_BACKWARD))
    return on_cpu | {
        **{phase: _after_backlog(ranges, on_cpu[phase]) for phase in NOT_TRAINING},
        "gc": intersection(union(*on_cpu["gc"]), dry),
        "data": intersection(union(*on_cpu["data"]), dry),
        "optimizer": _after_backward(ranges, backward)
        if len(on_cpu["optimizer"][0])
        else on_cpu["optimizer"],
        "backward": backward,
        "forward": ranges.time_of(_models_on_gpu(ranges)),
    }


def _after_backlog(ranges: Ranges, times: Intervals) -> Intervals:
    """Leaves out the time in which the GPU still ran the steps before the one that each lies in."""
    starts, stops = times
    steps, on_gpu = ranges.having(Role.STEP), ranges.having(Role.GPU_STEP)
    if not len(starts) or not len(steps):
        return times
    numbers = ranges.rows["number"]
    steps = steps[np.argsort(ranges.start[steps])]
    own_steps = steps[(ranges.start[steps].searchsorted(starts, "right") - 1).clip(0)]
    ends = dict(zip(numbers[on_gpu].tolist(), ranges.stop[on_gpu].tolist(), strict=True))
    drained = [ends.get(number - 1, 0) for number in numbers[own_steps].tolist()]
    return np.minimum(np.maximum(starts, drained), stops), stops


def _after_backward(ranges: Ranges, backward: Intervals) -> Intervals:
    """Returns the optimizer's time on the GPU: from the end of backward to that of the step."""
    starts, stops = ranges.time_of(ranges.having(Role.GPU_STEP))
    last_ends = np.append(0, backward[1])[np.searchsorted(backward[1], stops, "right")]
    return last_ends[last_ends > starts], stops[last_ends > starts]


def _models_on_gpu(ranges: Ranges) -> Integers:
    """Returns the models' ranges on the GPU, which are named like their ranges on the CPU."""
    rows, numbers = ranges.having(Role.ON_GPU), ranges.rows["name"]
    models = ranges.names_having(Role.FORWARD)
    used = np.unique(numbers[rows]).tolist()
    return rows[np.isin(numbers[rows], [n for n in used if ranges.name_of(n).name in models])]
