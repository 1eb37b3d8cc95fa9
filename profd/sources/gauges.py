"""Counters that hold their value until it is set again. Sources set them; the recorder reads them.

A value is written when it changes, and repeated at the start of every file, so that each file can
be read alone.
"""

import threading
from typing import Any

import numpy as np

from profd.events import (
    NO_DETAILS,
    ROW,
    Batch,
    Ending,
    Event,
    Kind,
    Label,
    Process,
    batch_of,
    mark_event,
)

_MAX_PENDING = 20_000  # changes, or marks; reached only while the recorder waits for the disk
_MAX_REMEMBERED = 1024  # a program's own counters, whose names it can make up without end

_Replaced = dict[Label, tuple[float, int, int]]  # an old value, and from when until when it held


class Gauges:
    """The gauges of one process in the trace, and marks about that process. Safe on any thread."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self._lock = threading.Lock()
        self._values: dict[Label, tuple[float, int]] = {}  # with the time of the last change
        self._changed: list[tuple[Label, int, float]] = []
        self._marks: list[Event] = []
        # A file can begin at a time before the latest changes, and then needs the older values.
        self._replaced_by_taken: _Replaced = {}  # by those that `changes` last returned
        self._replaced_by_pending: _Replaced = {}

    def set(self, label: Label, value: float, at: int) -> None:
        """Sets a counter from the monotonic time `at`, in ns. The same value again is ignored."""
        with self._lock:
            known = self._values.get(label)
            if (not known or known[0] != value) and len(self._changed) < _MAX_PENDING:
                if known:
                    self._replaced_by_pending.setdefault(label, (*known, at))
                self._values[label] = value, at
                self._changed.append((label, at, value))

    def remember(self, label: Label, value: float, at: int) -> None:
        """Notes a value that a client has itself recorded, so that later files repeat it."""
        with self._lock:
            if len(self._values) < _MAX_REMEMBERED or label in self._values:
                self._values[label] = value, at

    def forget(self, label: Label) -> bool:
        """Stops repeating a counter. Returns whether it had a value."""
        with self._lock:
            return self._values.pop(label, None) is not None

    def mark(self, label: Label, at: int, args: dict[str, Any]) -> None:
        """Records an instant event for the process."""
        with self._lock:
            if len(self._marks) < _MAX_PENDING:
                self._marks.append(mark_event(label, at, args))

    def gap(self, labels: list[Label], at: int, reason: str) -> None:
        """Forgets counters that can no longer be read, and marks the time.

        Without the mark, a viewer would extend their last values as if those were still true.
        """
        with self._lock:
            for label in self._values.keys() & labels:
                self._replaced_by_pending.setdefault(label, (*self._values[label], at))
        if missing := [label.name for label in labels if self.forget(label)]:
            self.mark(Label("no reading", "gap"), at, {"counters": missing, "reason": reason})

    @property
    def has_marks(self) -> bool:
        """Whether `changes` would return any."""
        return bool(self._marks)

    def values(self) -> dict[Label, float]:
        with self._lock:
            return {label: value for label, (value, _) in self._values.items()}

    def changes(self) -> list[Batch]:
        """Takes the changes and marks since the last call."""
        with self._lock:
            changed, self._changed = self._changed, []
            marks, self._marks = self._marks, []
            self._replaced_by_taken, self._replaced_by_pending = self._replaced_by_pending, {}
        counters = [self._counters(changed, Ending.FINISHED)] if changed else []
        return counters + ([batch_of(self.process, marks)] if marks else [])

    def unchanged_since(self, at: int) -> list[Batch]:
        """Returns the earlier values that still held at `at`, for a file that begins then."""
        with self._lock:
            values = {label: value for label, (value, since) in self._values.items() if since < at}
            for replaced in self._replaced_by_taken, self._replaced_by_pending:
                for label, (value, since, until) in replaced.items():
                    if since < at < until:
                        values[label] = value
        steady = [(label, at, value) for label, value in values.items()]
        return [self._counters(steady, Ending.CONTINUES)] if steady else []

    def _counters(self, readings: list[tuple[Label, int, float]], ending: Ending) -> Batch:
        """Builds the batch by columns, for speed: this is most of what an idle daemon does."""
        labels, times, values = zip(*readings, strict=True)
        numbers: dict[Label, int] = {}
        rows = np.zeros(len(readings), ROW)
        rows["label"] = [numbers.setdefault(label, len(numbers)) for label in labels]
        rows["start"] = times
        rows["kind"] = Kind.COUNTER
        rows["ending"] = ending
        rows["end"].view(np.float64)[:] = values
        return Batch(self.process, rows, list(numbers), [NO_DETAILS])
