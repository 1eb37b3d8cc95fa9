"""The base class of clients: what the recorder needs of one, however its events arrive.

In each round the recorder calls `snapshot_head`, then `read`, then, once the batches are in a file,
`commit`. When it rotates a file it also calls `take_fragments`, so that ranges which are still open
appear in both files. The time at which they are split is the client's rotation boundary.

For `profctl start --steps`, a client can be *held*: reading stops at the end of a step, so that the
file can be rotated exactly there. For a capture of kernels, it stops at the program's own marks.
"""

import shlex
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from profd import identity
from profd.config import Config
from profd.daemon.ingest.details import args_of
from profd.daemon.ingest.program import ClientProgram
from profd.events import (
    STEP,
    UNCAUGHT_EXCEPTION,
    Batch,
    Ending,
    Exit,
    Kind,
    Loss,
    Process,
    TrackKind,
    batch_of,
    exit_event,
)
from profd.evidence import KERNELS_CAPTURED
from profd.trace.format import Cursor

MAX_NAME_LENGTH = 256  # of a process's name, and of its job's
_MAX_COMMAND_LENGTH = 1024  # characters; every file repeats the command


def count_fitting(batch: Batch, budget: int) -> int:
    """Returns how many of a batch's first events fit in `budget` bytes of trace; at least one."""
    sizes = batch.sizes()
    if sizes.sum() <= budget:
        return len(batch)
    return max(1, int(np.searchsorted(sizes.cumsum(), budget)))


def _is_step(batch: Batch) -> NDArray[np.bool_]:
    labels = np.array([label[:2] == STEP for label in batch.labels], bool)
    is_step: NDArray[np.bool_] = labels[batch.rows["label"]] & (batch.rows["kind"] == Kind.RANGE)
    return is_step


def _split_off_steps(batch: Batch) -> tuple[Batch, Batch]:
    """Returns the steps on tracks of their own, which nothing nests with, and the other events."""
    chosen = _is_step(batch) & (batch.rows["track"] == TrackKind.OWN)
    return batch[chosen], batch[~chosen]


class Client(ABC):
    """One ring, or one connection that sends events.

    The recorder thread owns the read position, the rotation boundary and the hold. The event loop
    creates and ends the client, and may read its attributes and its open ranges at any time.
    """

    def __init__(self, program: ClientProgram) -> None:
        self.program = program
        self.peer = program.peer
        self.owner = program.owner
        self.gauges = program.gauges
        self.own_pid = self.process.pid  # as it sees itself, which differs in a container
        self.parent: int | None = None  # the pid in traces of its nearest ancestor among clients
        self.warnings: list[str] = []  # those that the program has reported
        self.ended_at: int | None = None
        self.exit = Exit()  # how it ended, as far as the event loop knows
        self.is_done = False  # it has ended, and all its events have been read
        self.rotation_boundary = 0  # earlier files hold what its ranges did before this time
        self.snapshot_at = 0  # when `snapshot_head` was last called
        self.is_claimed = False  # a capture is counting its steps; the event loop sets this
        self.steps_left: int | None = None  # until it is held; None unless a capture is counting
        self.capture_report: dict[str, Any] | None = None  # the args of its KERNELS_CAPTURED
        self._capture_request = 0  # the request for kernels, which that capture's marks repeat
        self._hold_marks: Collection[tuple[str, str]] = ()
        self._ended_before_snapshot: int | None = None  # `ended_at`, as of the snapshot
        self._uncaught_error: str | None = None
        self._latest_read = 0  # the latest time in the events that have been read
        self._boundary_between_steps: int | None = None  # the rotation boundary, if it was held
        self._awaits_step_boundary = False
        self._all_layers_since = 0  # when it was told to stop sampling its layers

    @property
    def process(self) -> Process:
        return self.gauges.process

    @property
    def reports_exit(self) -> bool:
        """Whether it stores a status if it calls exit()."""
        return False

    @property
    def is_held(self) -> bool:
        return self.steps_left == 0

    @property
    def has_backlog(self) -> bool:
        """Whether `read` has more to return before the next snapshot."""
        return self._has_unread and not self.is_held

    def hold_after(self, steps: int | None) -> None:
        """Holds its events back after this many more steps have ended. None lifts the hold.

        They add to the steps left from an earlier call, so a client that is late first ends its
        partial step.
        """
        if self.steps_left is None:
            self._awaits_step_boundary = True
        self.steps_left = None if steps is None else (self.steps_left or 0) + steps
        self._hold_marks = ()

    def hold_at(self, marks: Collection[tuple[str, str]]) -> None:
        """Holds its events back after the next of these marks, which it makes between steps."""
        self.steps_left, self._hold_marks = 1, marks

    @property
    def captures_kernels(self) -> bool:
        return False

    def ask_for_kernels(self, first_step: int, steps: int) -> None:  # noqa: B027
        """Has the program capture the kernels of these steps. Zeros withdraw the request."""

    def step_number(self) -> int | None:
        """Returns the number of its open step, if any. A scan of the slots can miss a brief one."""
        batch = self.open_ranges()
        for details in batch.rows["details"][_is_step(batch)].tolist():
            if isinstance(number := args_of(batch.details[details]).get("step"), int):
                return number
        return None

    def is_in_a_step(self) -> bool:
        batch = self.open_ranges()
        return any(batch.labels[label][:2] == STEP for label in set(batch.rows["label"].tolist()))

    def threads_taken_until(self) -> int:
        """Until this time, another client's ranges on these threads could overlap this one's."""
        return self.ended_at or sys.maxsize

    def set_description(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Derives the process's name, job, rank and settings."""
        job = identity.job_of(environment)
        self.gauges.process = Process(
            self.process.pid,
            identity.name_of(command)[:MAX_NAME_LENGTH],
            self.process.host,
            shlex.join(command)[:_MAX_COMMAND_LENGTH] or "?",
            job and job[:MAX_NAME_LENGTH],
            identity.rank_of(environment),
            self.process.started,
            parent=self.parent,
        )
        self.program.settings.read_environment(environment)

    def set_parent(self, pid: int) -> None:
        """The event loop calls this when it finds a nearer ancestor among the clients."""
        self.parent = pid
        self._show_parent()

    def _show_parent(self) -> None:
        if self.process.parent != self.parent:
            self.gauges.process = msgspec.structs.replace(self.process, parent=self.parent)

    def end(self, at: int | None = None) -> None:
        """Notes that the client has ended, at `at` or now. The earliest time given counts."""
        self.program.has_ended = True
        self.ended_at = min(filter(None, (at, self.ended_at, time.monotonic_ns())))

    def snapshot_head(self) -> None:
        """Sets how far the next reads go: to the last event that the client has recorded by now."""
        # The end is noted first, so that the snapshot of an ended client has all its events.
        self._ended_before_snapshot = self.ended_at
        self._snapshot_head()
        self.snapshot_at = time.monotonic_ns()

    def read(self, budget: int) -> list[Batch]:
        """Returns the next events before the snapshot, up to about `budget` bytes of trace.

        After an ended client's last events come the ranges that it left open, as unfinished.
        """
        batches = [self._read(budget)] if self.has_backlog else []
        if batches and len(batches[0]):
            self._latest_read = max(self._latest_read, int(batches[0].ends().max()))
            if batches[0].rows["kind"].any():  # not only ranges
                self._remember_counters(batches[0])
                self._remember_uncaught_error(batches[0])
        if self._ended_before_snapshot and not (self._has_unread or self.is_held or self.is_done):
            at = max(self._ended_before_snapshot, self._latest_read + 1, self.rotation_boundary + 1)
            still_open = self.open_ranges(with_stacks=True)
            if len(still_open):
                at = int(still_open.rows["start"].max(initial=at))
                batches.append(still_open.ended(at, Ending.UNFINISHED))
            if self.program.is_primary:
                batches.append(
                    batch_of(self.process, [exit_event(self._final_exit(still_open), at)])
                )
            self.is_done = True
        return self._with_rotation_boundary(batches)

    def _with_rotation_boundary(self, batches: list[Batch]) -> list[Batch]:
        """Tells the encoder where the batches' ranges were last split, and drops empty batches."""
        parts = []
        for batch in batches:
            if self.rotation_boundary == self._boundary_between_steps:
                steps, others = _split_off_steps(batch)  # steps were not split there
                parts += [replace(others, rotation_boundary=self.rotation_boundary), steps]
            else:
                parts.append(replace(batch, rotation_boundary=self.rotation_boundary))
        return [part for part in parts if len(part)]

    def _consume_budget(self, batch: Batch, budget: int) -> int:
        """Returns how many of a batch's first events to read, and counts the steps among them.

        It stops when `budget` bytes are used, or after the step at which the client is to be held.
        """
        count = count_fitting(batch, budget) if len(batch) > 1 else len(batch)
        if self.steps_left and self._hold_marks:
            return self._count_until_mark(batch[:count])
        if self.steps_left:
            step_rows = np.flatnonzero(_is_step(batch[:count]))
            if self._awaits_step_boundary:
                # A step can be read after a rotation that came later than its end. That rotation
                # split the next step, so the next is not whole. Nor is one that may lack layers.
                whole_from = max(self.rotation_boundary, self._all_layers_since)
                step_rows = step_rows[batch.rows["end"][step_rows] > whole_from]
                self._awaits_step_boundary = not len(step_rows)
            if len(step_rows) >= self.steps_left:
                count = int(step_rows[self.steps_left - 1]) + 1
            self.steps_left = max(self.steps_left - len(step_rows), 0)
        return count

    def _count_until_mark(self, batch: Batch) -> int:
        labels = np.array([label[:2] in self._hold_marks for label in batch.labels], bool)
        found = np.flatnonzero(labels[batch.rows["label"]] & (batch.rows["kind"] == Kind.MARK))
        for row in found.tolist():
            args = args_of(batch.details[batch.rows["details"][row]])
            if args.get("request") == self._capture_request:  # and not one that was cancelled
                self.steps_left = 0
                if batch.labels[batch.rows["label"][row]][:2] == KERNELS_CAPTURED:
                    self.capture_report = args
                return int(row) + 1
        return len(batch)

    def _remember_counters(self, batch: Batch) -> None:
        """Keeps the last value of each of the client's counters, for later files to repeat."""
        newest_first = batch.rows[np.flatnonzero(batch.rows["kind"] == Kind.COUNTER)[::-1]]
        _, first_of_each_label = np.unique(newest_first["label"], return_index=True)
        latest = newest_first[first_of_each_label]
        values = latest["end"].view(np.float64).tolist()
        for (label, at), value in zip(latest[["label", "start"]].tolist(), values, strict=True):
            self.gauges.remember(batch.labels[label], value, at)

    def _remember_uncaught_error(self, batch: Batch) -> None:
        marks = batch.rows[batch.rows["kind"] == Kind.MARK]
        for label, details in set(marks[["label", "details"]].tolist()):
            if batch.labels[label][:2] == UNCAUGHT_EXCEPTION:
                args = args_of(batch.details[details])
                self._uncaught_error = str(args.get("error"))[:MAX_NAME_LENGTH]

    def _final_exit(self, still_open: Batch) -> Exit:
        """Adds what the client's own events say of its end. Other threads' ranges say nothing."""
        exit = msgspec.structs.replace(self.exit, error=self._uncaught_error)
        if exit != Exit() or self.reports_exit or not len(still_open):
            return exit
        rows = still_open.rows
        is_in_range = (
            (rows["tid"] == self.process.pid) & (rows["track"] == TrackKind.THREAD)
        ).any()
        return Exit(is_abrupt=bool(is_in_range))

    def take_fragments(self) -> list[Batch]:
        """Moves the rotation boundary to where reading has got, and splits the ranges open there.

        Returns the fragments before the boundary. The rest of each range goes to later files.
        """
        at = self._latest_read
        if not (self._has_unread or self.is_held):
            at = max(at, self.snapshot_at)
        if self.is_done or at <= self.rotation_boundary:
            return []
        # In this order, a range that ends meanwhile is seen twice and not missed.
        still_open = self.open_ranges(with_stacks=True)
        unread = self._unread_spanning(at)
        still_open = still_open[~np.isin(still_open.rows["id"], unread.rows["id"])]
        spanning = [unread, still_open]
        if self.is_held:
            # The next step goes whole to the next file. It may have begun by `at`, as when another
            # thread's event was stamped after the last step's end but written before it.
            spanning = [_split_off_steps(batch)[1] for batch in spanning]
        fragments = [batch.ended(at, Ending.CONTINUES) for batch in spanning]
        fragments = self._with_rotation_boundary(fragments)
        self.rotation_boundary = at
        self._boundary_between_steps = at if self.is_held else None
        return fragments

    def cursors(self) -> dict[str, Cursor]:
        """Returns the read position, which is written with the events for use after a crash."""
        return {}

    def commit(self) -> None:  # noqa: B027
        """Frees what has been read, now that it is in a file or has been counted as lost."""

    def apply_settings(self, config: Config) -> None:  # noqa: B027
        """Tells the program its settings, if there is a way to."""

    def set_recording(self, recording: bool) -> None:  # noqa: B027
        """Tells the program whether to record events, if there is a way to."""

    @abstractmethod
    def open_ranges(self, with_stacks: bool = False) -> Batch:
        """Returns the ranges that are open now. Only the recorder thread may ask for stacks."""

    @abstractmethod
    def new_losses(self) -> dict[Loss, int]:
        """Returns the losses since the last call."""

    @abstractmethod
    def discard(self) -> None:
        """Skips the events before the snapshot, and the losses so far."""

    @property
    @abstractmethod
    def _has_unread(self) -> bool:
        """Whether any events before the snapshot have yet to be read."""

    @abstractmethod
    def _snapshot_head(self) -> None: ...

    @abstractmethod
    def _read(self, budget: int) -> Batch:
        """Returns as many of the next events as `_consume_budget` allows."""

    @abstractmethod
    def _unread_spanning(self, at: int) -> Batch:
        """Returns the finished but unread ranges that were open at `at`."""
