"""Follows each client's steps, its last progress and its end, for the watcher and for metrics."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from profd.daemon.ingest.client import Client
from profd.daemon.peers import Owner
from profd.events import (
    ASKED_TO_END,
    STEP,
    Batch,
    Ending,
    Exit,
    Kind,
    Label,
    Process,
    Rows,
    TrackKind,
)

_LONG_RANGE = 3 * 10**9  # ns; `Progress.longest` leaves out shorter ranges
_MAX_LONG_NAMES = 256  # of one client
_MAX_THREADS = 1024  # of one client
_MAX_DEATHS = 4096  # that are remembered


@dataclass
class Progress:
    """One client's progress, in monotonic ns. Only the recorder thread writes it."""

    began: int = field(default_factory=time.monotonic_ns)
    last_at: int = 0  # when a range last ended
    last_label: Label | None = None
    by_thread: dict[int, int] = field(default_factory=dict)  # when a range last ended, by thread
    longest: dict[str, int] = field(default_factory=dict)  # the longest duration of each name
    steps: int = 0
    step_time: int = 0  # the total duration of those steps
    last_step: int = 0  # the duration of the latest step

    def add(self, batch: Batch) -> None:
        rows = batch.rows
        if rows["kind"].any():
            rows = rows[rows["kind"] == Kind.RANGE]
        # Garbage collection is not progress, since a loop that only polls causes it too.
        while len(rows) and batch.labels[rows["label"][-1]].category == "gc":
            rows = rows[rows["label"] != rows["label"][-1]]
        if not len(rows):
            return
        self.last_at = max(self.last_at, int(rows["end"][-1]))
        self.last_label = batch.labels[rows["label"][-1]]
        tids = rows["tid"]
        if len(self.by_thread) > _MAX_THREADS:
            self.by_thread = {}
        lasts = np.append(np.flatnonzero(tids[1:] != tids[:-1]), -1)[-_MAX_THREADS:]
        self.by_thread.update(zip(tids[lasts].tolist(), rows["end"][lasts].tolist(), strict=True))

        durations = rows["end"] - rows["start"]
        for row in np.flatnonzero(durations > _LONG_RANGE).tolist():
            name = batch.labels[rows["label"][row]].name
            if name in self.longest or len(self.longest) < _MAX_LONG_NAMES:
                self.longest[name] = max(self.longest.get(name, 0), int(durations[row]))
        self._add_steps(batch, rows[rows["track"] == TrackKind.OWN])

    def _add_steps(self, batch: Batch, rows: Rows) -> None:
        for index in set(rows["label"].tolist()):
            if batch.labels[index][:2] == STEP:
                steps = rows[(rows["label"] == index) & (rows["ending"] != Ending.UNFINISHED)]
                durations = (steps["end"] - steps["start"]).tolist()
                self.steps += len(durations)
                self.step_time += sum(durations)
                self.last_step = durations[-1] if durations else self.last_step


class Death(NamedTuple):
    at: int
    owner: Owner
    process: Process


def _has_died(exit: Exit, was_in_a_range: bool) -> bool:
    """Whether a process ended badly.

    Being told to stop counts only inside a range, since a pool ends its idle workers with SIGTERM,
    and a user ends a server with Ctrl-C.
    """
    if exit.signal in ASKED_TO_END or exit.error == "KeyboardInterrupt":
        return was_in_a_range
    return bool(exit.code or exit.signal or exit.error or exit.is_abrupt)


class ProgressObserver:
    """A BatchObserver that keeps each client's Progress, and the latest deaths."""

    def __init__(self) -> None:
        self.deaths: deque[Death] = deque(maxlen=_MAX_DEATHS)  # copy it before you iterate
        self._clients: WeakKeyDictionary[Client, Progress] = WeakKeyDictionary()

    def of(self, client: Client) -> Progress:
        return self._clients.get(client) or self._clients.setdefault(client, Progress())

    def observe(self, client: Client, batches: list[Batch]) -> None:
        progress = self.of(client)
        for batch in batches:
            progress.add(batch)
        if client.is_done and batches and (exit := batches[-1].details[-1].exit):
            was_in_a_range = any(
                (
                    (each.rows["ending"] == Ending.UNFINISHED)
                    & (each.rows["track"] != TrackKind.OWN)
                ).any()
                for each in batches
            )
            if _has_died(exit, was_in_a_range):
                self.deaths.append(Death(time.monotonic_ns(), client.owner, client.process))
