"""Moves one owner's events into that owner's trace file, and rotates the file.

A file is rotated here when it is full, and when the Recorder asks: after each dump_period, or for a
request. All of this runs on the recorder thread.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from profd.config import Config
from profd.daemon.ingest.client import Client, count_fitting
from profd.daemon.observers.observer import BatchObserver
from profd.daemon.peers import Owner
from profd.daemon.recording.losses import Losses
from profd.daemon.recording.output import Buffer, FileOutput
from profd.daemon.recording.storage import Storage
from profd.events import Batch
from profd.sources.gauges import Gauges
from profd.trace.format import Cursor

_CHUNK_BYTES = 2 << 20  # of trace for one owner in one round, so that owners take turns
_MIN_CLIENT_BYTES = 4096  # of a chunk for each client, so that many clients still make progress


class Pipeline:
    def __init__(
        self,
        owner: Owner,
        storage: Storage,
        losses: Losses,
        source_gauges: Callable[[Owner], list[Gauges]],
        observers: Sequence[BatchObserver],
    ) -> None:
        self.owner = owner
        self.losses = losses
        self.clients: list[Client] = []
        self.output = FileOutput(owner, storage, losses.add)
        self.finished_files: list[Path] = []  # until the recorder takes them
        self.period_began = time.monotonic()
        self._source_gauges = source_gauges
        self._observers = observers
        self._queued: list[Batch] = []  # from data sources
        self._buffer = Buffer(losses.add)  # takes the file's place while continuous_dump is off
        self._next_file_begins = time.monotonic_ns()  # nothing is left to write from before this
        self._snapshot_at = 0
        self._rotated_at = 0

    @property
    def has_backlog(self) -> bool:
        return any(client.has_backlog for client in self.clients)

    @property
    def is_idle(self) -> bool:
        """Whether it can be dropped with nothing lost."""
        has_events = (
            self.output.is_open or self._buffer or self._queued or self.losses.are_unreported
        )
        return not (self.clients or has_events or self.output.failure)

    def snapshot_heads(self) -> None:
        self._snapshot_at = time.monotonic_ns()
        for client in self.clients:
            client.snapshot_head()

    def enqueue(self, batch: Batch) -> None:
        """Adds a data source's events to the next chunk."""
        if len(batch):
            self._queued.append(replace(batch, rotation_boundary=self._rotated_at))

    def advance(self, config: Config, counters: list[Batch], background: list[Batch]) -> None:
        """Reads one chunk from the clients, and writes it along with the sources' events.

        The counters in `background` are not worth a file: they are written only if one is open.
        """
        batches = self._clip_to_file(counters) + self._queued
        self._queued = []
        background = self._clip_to_file(background)
        budget = self._budget_per_client(config)
        cursors: dict[str, Cursor] = {}
        to_commit = []
        for client in self.clients:
            had_backlog = client.has_backlog
            events = client.read(budget)
            losses = client.new_losses()
            for cause, count in losses.items():
                client.program.lost[cause] += count
                self.losses.add(client.process, cause, count)
            if events or losses or had_backlog or client.is_done:
                cursors |= client.cursors()
                to_commit.append(client)
            for observer in self._observers:
                observer.observe(client, events)
            batches += events + self._clip_to_file(client.gauges.changes())

        if config.continuous_dump:
            self._write(batches, background, cursors, config)
        else:
            self._buffer.append(batches + background, config.buffer_size)
        for client in to_commit:
            client.commit()
        if self.output.is_full(config):
            self.rotate(config)

    def rotate(self, config: Config, even_if_empty: bool = False) -> None:
        """Finishes the current file, with a fragment of each range that is still open."""
        self._write_buffer(config)
        fragments = [batch for client in self.clients for batch in client.take_fragments()]
        self._write(fragments, [], {}, config, even_if_empty)
        self._finish_file()
        for client in self.clients:
            client.commit()
        self.period_began = time.monotonic()

    def discard_events(self) -> None:
        """Drops all that the clients have recorded so far. Open ranges count from now."""
        self.snapshot_heads()
        self._queued = []
        now = self._next_file_begins = time.monotonic_ns()
        for client in self.clients:
            client.steps_left = None
            client.discard()
            client.gauges.changes()
            client.rotation_boundary = now
            client.is_done = client.is_done or client.ended_at is not None
            client.commit()
        self.period_began = time.monotonic()

    def _budget_per_client(self, config: Config) -> int:
        """Divides a chunk, or the room left in the file, among the clients that have events."""
        room = self.output.room(config) if config.continuous_dump else _CHUNK_BYTES
        room = max(1, min(room, _CHUNK_BYTES))
        busy = sum(client.has_backlog for client in self.clients)
        return max(room // max(busy, 1), min(_MIN_CLIENT_BYTES, room))

    def _clip_to_file(self, counters: list[Batch]) -> list[Batch]:
        """Moves readings from before the last rotation up to it, so that files do not overlap.

        There are such readings because a mean is stamped at the start of its interval.
        """
        clipped = list(counters)
        for index, batch in enumerate(counters):
            if self._rotated_at > batch.rows["start"].min():
                clipped[index] = replace(batch, rows=batch.rows.copy())  # other owners share it
                clipped[index].rows["start"] = batch.rows["start"].clip(self._rotated_at)
        return clipped

    def _write(
        self,
        batches: list[Batch],
        background: list[Batch],
        cursors: dict[str, Cursor],
        config: Config,
        even_if_empty: bool = False,
    ) -> None:
        loss_marks = self.losses.take_marks()
        if not (batches or loss_marks or even_if_empty or (background and self.output.is_open)):
            # Not now, since a counter that was set after the snapshot would be written twice.
            self._next_file_begins = max(self._next_file_begins, self._snapshot_at)
            return
        initial = [] if self.output.is_open else self._initial_counters()
        batches = initial + batches + background + loss_marks
        if batches and not self.output.append(batches, cursors, config):
            self.losses.put_back(loss_marks)

    def _initial_counters(self) -> list[Batch]:
        """Returns the value of every counter at the start of a new file."""
        gauges = self._source_gauges(self.owner) + [client.gauges for client in self.clients]
        return [batch for each in gauges for batch in each.unchanged_since(self._next_file_begins)]

    def _finish_file(self) -> None:
        if path := self.output.finish():
            self.finished_files.append(path)
            self._rotated_at = time.monotonic_ns()
        self._next_file_begins = time.monotonic_ns()

    def _write_buffer(self, config: Config) -> None:
        """Empties the buffer into as many files as it takes, and leaves the last one open."""
        if not self._buffer:
            return
        self._next_file_begins = self._buffer.begins_at
        waiting = self._buffer.take()
        while waiting:
            chunk: list[Batch] = []
            room = min(self.output.room(config), _CHUNK_BYTES)
            while waiting and (room > 0 or not chunk):
                batch = waiting.popleft()
                count = count_fitting(batch, room)
                chunk.append(batch[:count])
                room -= int(chunk[-1].sizes().sum())
                if count < len(batch):
                    waiting.appendleft(batch[count:])
                    break
            self._write(chunk, [], {}, config)
            if waiting and self.output.is_full(config):
                self._finish_file()
