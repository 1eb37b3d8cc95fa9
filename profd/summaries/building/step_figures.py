"""The columns of `steps` that come from args, counters and marks: work done and resources used."""

import numpy as np

from profd import evidence
from profd.summaries.building.counters import Counter
from profd.summaries.building.ranges import Ranges
from profd.summaries.tables import INFERRED_WORK, Integers, Table

# Counters whose unit is percent of a core, by the column that has their time.
_SHARES_OF_A_CORE = {"cpu_time": evidence.CPU, "run_queue": evidence.RUN_QUEUE_DELAY}


class StepFigures:
    """The figures of one process's steps in one trace. A column with no data is left out."""

    def __init__(self, ranges: Ranges, counters: dict[str, Counter], skips: list[int]) -> None:
        """`skips` are the times at which an update was skipped."""
        self._ranges = ranges
        self._curves = {name: counter.curve for name, counter in counters.items()}
        self._skips = np.sort(np.array(skips, np.int64))

    def resources(self, starts: Integers, stops: Integers) -> Table:
        table = {
            column: curve.between(starts, stops)[1] / 100
            for column, name in _SHARES_OF_A_CORE.items()
            if (curve := self._curves.get(name))
        }
        if curve := self._curves.get(evidence.RSS):
            table["memory"] = np.nan_to_num(curve.at(stops))
        return _as_integers(table)

    def work(self, steps: Integers) -> Table:
        """Returns the work of these steps. One that spans traces has its work in the last."""
        ranges = self._ranges
        stops, is_finished = ranges.stop[steps], ranges.is_finished[steps]
        inferred = {
            name: np.nan_to_num(curve.at(stops)) * is_finished
            for name in INFERRED_WORK
            if (curve := self._curves.get(name))
        }
        declared = {name: ranges.rows[name][steps] * is_finished for name in evidence.WORK_ARGS}
        return _as_integers(inferred) | declared

    def skipped(self, starts: Integers, stops: Integers) -> Integers:
        counts: Integers = self._skips.searchsorted(stops) - self._skips.searchsorted(starts)
        return counts


def _as_integers(table: Table) -> Table:
    """A program may have a counter of its own with one of these names, and any value."""
    return {name: values.clip(0, 2**48).round().astype(np.int64) for name, values in table.items()}
