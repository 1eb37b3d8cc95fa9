"""The table `marks`: how often each name was marked, and the last such mark."""

from dataclasses import dataclass

from profd.events import UNCAUGHT_EXCEPTION, Batch, Details
from profd.evidence import (
    COMPILE,
    INPUT_SHAPES,
    KERNELS_CAPTURED,
    LOOP_STALL,
    RECOMPILE_LIMIT,
    SKIPPED_UPDATE,
    THREAD_EXCEPTION,
)
from profd.stacks import Stack
from profd.summaries.building.args import own_args_as_json, parse_args, whole_number
from profd.summaries.building.counters import CollectedCounters
from profd.summaries.building.stalls import StallMark
from profd.summaries.tables import TableSet, Window

EXCEPTION = UNCAUGHT_EXCEPTION[0]
FATAL_SIGNAL = "fatal signal"
NO_MEMORY = "out of memory"
EXITED = "exited"
MAX_USER_MARKS = 256  # names, of one process
_MAX_STALLS = 2000  # of one process; a loop has at most ten a second

_DAEMONS_CATEGORIES = ("loss", "gpu", "process")  # its marks have no id
_CLIENTS_MARKS = (
    UNCAUGHT_EXCEPTION,
    (FATAL_SIGNAL, "exception"),
    (NO_MEMORY, "memory"),
    RECOMPILE_LIMIT,
    INPUT_SHAPES,
    THREAD_EXCEPTION,
    SKIPPED_UPDATE,
    KERNELS_CAPTURED,
)


@dataclass
class _Last:
    at: int
    details: Details
    times: int = 0


class CollectedMarks:
    """The marks of one process in one trace."""

    def __init__(self, window: Window, counters: CollectedCounters) -> None:
        self.skips: list[int] = []  # when updates were skipped
        self.stalls: list[StallMark] = []
        self._window = window
        self._counters = counters
        self._marks: dict[tuple[str, str, bool], _Last] = {}  # the last is whether it is profd's

    def add(self, batch: Batch) -> None:
        """Takes a batch that has only marks."""
        since, until = self._window
        rows = batch.rows[["label", "details", "start", "id", "tid"]].tolist()
        for index, details, at, id, tid in rows:
            name, category = batch.labels[index][:2]
            own, times = batch.details[details], 1
            is_daemons = not id and category in _DAEMONS_CATEGORIES
            if category == "gap" and isinstance(
                names := parse_args(own.args).get("counters"), list
            ):
                self._counters.add_gap(map(str, names), at)
            if is_daemons and category == "loss":
                times = max(whole_number(parse_args(own.args).get("count")), 0)
            if not since <= at <= until:
                continue
            if (name, category) == SKIPPED_UPDATE:
                self.skips.append(at)
            if (name, category) == LOOP_STALL and len(self.stalls) < _MAX_STALLS:
                self.stalls.append(StallMark(at, tid, parse_args(own.args)))
            is_always_kept = is_daemons or (name, category) in _CLIENTS_MARKS
            key = name, category, is_always_kept or category == COMPILE
            if not (last := self._marks.get(key)):
                if not is_always_kept and len(self._marks) >= MAX_USER_MARKS:
                    continue
                last = self._marks[key] = _Last(at, own)
            last.times += times
            if at >= last.at:
                last.at, last.details = at, own

    def write(self, tables: TableSet, pid: int) -> list[Stack]:
        """Returns the stacks that its rows refer to."""
        rows = []
        for key, last in self._marks.items():
            args, stack = own_args_as_json(last.details.args), last.details.stack
            rows.append((pid, *key, last.at, last.times, args, stack.id if stack else ""))
        tables.add_rows("marks", rows)
        return [last.details.stack for last in self._marks.values() if last.details.stack]
