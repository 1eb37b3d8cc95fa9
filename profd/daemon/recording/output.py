"""Where a Pipeline puts its batches: the current file, or a buffer in memory until a dump.

Both are used only on the recorder thread.
"""

import errno
import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from profd.config import Config
from profd.daemon.peers import Owner
from profd.daemon.recording.storage import Storage
from profd.daemon.recording.summarizer import Draft
from profd.events import Batch, Ending, Kind, Loss, Process
from profd.trace.encoder import Encoder
from profd.trace.format import Cursor, Manifest
from profd.trace.writer import TraceWriter

log = logging.getLogger(__name__)

OnLoss = Callable[[Process, Loss, int], None]
# Flow ends, stacks and threads, which stay in memory until a file is finished.
_MAX_PENDING = 50_000
_MIN_ROOM = 1000  # bytes; a file with less room than this, or than 1% of its size, is full
_LOG_PERIOD = 60.0  # seconds between errors in the log


def _count_as_lost(batch: Batch, cause: Loss, on_loss: OnLoss) -> None:
    """Counts a batch's events as lost, but for fragments: their ranges are still to come."""
    is_lost = (batch.rows["ending"] != Ending.CONTINUES) & (batch.rows["kind"] != Kind.EXIT)
    if count := int(np.count_nonzero(is_lost)):
        on_loss(batch.process, cause, count)


class FileOutput:
    """One owner's current file. The first write opens it, and no I/O error escapes."""

    def __init__(self, owner: Owner, storage: Storage, on_loss: OnLoss) -> None:
        self.failure: str | None = None  # why the last write failed, if it did
        self._owner = owner
        self._storage = storage
        self._on_loss = on_loss
        self._failure_is_logged = False
        self._next_log_at = 0.0
        self._file: tuple[TraceWriter, Encoder] | None = None
        self._summary = Draft()

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def writer(self) -> TraceWriter | None:
        return self._file and self._file[0]

    def room(self, config: Config) -> int:
        """Returns the bytes left in the file, keeping 2% for names and open ranges' fragments."""
        used = self._file[0].text_size if self._file else 0
        return config.max_file_size - config.max_file_size // 50 - used

    def is_full(self, config: Config) -> bool:
        return self._file is not None and (
            self.room(config) < max(_MIN_ROOM, config.max_file_size // 100)
            or self._file[1].pending_count > _MAX_PENDING
        )

    def append(self, batches: list[Batch], cursors: dict[str, Cursor], config: Config) -> bool:
        """Writes batches, and returns whether that worked. If not, they are counted as lost."""
        costs = []  # each batch, its CPU seconds in the encoder, and its bytes
        try:
            if not self._file:
                writer = self._storage.begin(self._owner, config)
                self._file = writer, Encoder(writer.header.profd.monotonic_ns)
            writer, encoder = self._file
            manifest = Manifest(cursors=cursors)
            parts = []
            batches = [self._drop_too_old(batch, encoder.base) for batch in batches]
            for batch in filter(len, batches):
                began = time.thread_time()
                texts = encoder.encode(batch, manifest)
                costs.append((batch, time.thread_time() - began, sum(map(len, texts))))
                parts += texts
            began = time.thread_time()
            writer.append(parts, manifest)
            encoder.code.commit()
        except OSError as error:
            self._fail(error)
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            for batch in batches:
                if not batch.lost:  # marks about losses are written later instead
                    _count_as_lost(
                        batch, Loss.disk_full if is_full else Loss.write_failed, self._on_loss
                    )
            return False
        self._storage.summarizer.add(self._summary, batches)
        per_byte = (time.thread_time() - began) / max(sum(size for _, _, size in costs), 1)
        for batch, seconds, size in costs:
            if batch.on_written:
                batch.on_written(seconds + size * per_byte)
        if self._failure_is_logged:
            log.info("writing traces again")
        self.failure = None
        self._failure_is_logged = False
        return True

    def _drop_too_old(self, batch: Batch, base: int) -> Batch:
        if not len(batch) or batch.rows["start"].min() >= base:
            return batch
        too_old = batch.ends() < base
        _count_as_lost(batch[too_old], Loss.too_old, self._on_loss)
        return batch[~too_old]

    def _fail(self, error: OSError) -> None:
        failure = f"cannot write traces in {self._storage.path}: {error.strerror}"
        # On a disk that is nearly full, small writes succeed and large ones fail, in turn.
        if not self._failure_is_logged and time.monotonic() >= self._next_log_at:
            log.error("%s", failure)
            self._failure_is_logged = True
            self._next_log_at = time.monotonic() + _LOG_PERIOD
        self.failure = failure
        if self._file and self._file[0].is_empty:
            self._file[0].discard()
            self._file = None
        elif self._file:
            self._file[1].reset_names()

    def finish(self) -> Path | None:
        """Ends the file, and returns the path that it will soon have. On failure it stays open."""
        if not self._file:
            return None
        writer, encoder = self._file
        try:
            if any(lines := encoder.last_lines()):
                writer.append(lines, Manifest())
        except OSError as error:
            self._fail(error)
        try:
            path = self._storage.finish(writer)
        except OSError as error:
            self._fail(error)
            return None
        published = self._storage.disk_sync.when_done()
        self._storage.summarizer.finish(self._summary, writer, path, published)
        self._file, self._summary = None, Draft()
        return path


class Buffer:
    """Keeps the newest events, up to a limit on the bytes that they would take in a file."""

    def __init__(self, on_loss: OnLoss) -> None:
        self.begins_at = time.monotonic_ns()
        self._on_loss = on_loss
        self._batches: deque[tuple[Batch, int]] = deque()
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def append(self, batches: list[Batch], limit: int) -> None:
        """Adds batches, and drops the oldest events that no longer fit."""
        for batch in batches:
            # Copy the rows, since a slice would keep the whole of a larger array alive.
            self._batches.append((batch[np.arange(len(batch))], int(batch.sizes().sum())))
            self._size += self._batches[-1][1]
        while self._size > limit:
            oldest, size = self._batches.popleft()
            sizes = oldest.sizes().cumsum()
            count = min(int(np.searchsorted(sizes, self._size - limit)) + 1, len(oldest))
            _count_as_lost(oldest[:count], Loss.buffer_full, self._on_loss)
            self.begins_at = max(self.begins_at, int(oldest[:count].ends().max()))
            self._size -= int(sizes[count - 1])
            if count < len(oldest):
                self._batches.appendleft((oldest[count:], size - int(sizes[count - 1])))

    def take(self) -> deque[Batch]:
        batches = deque(batch for batch, _ in self._batches)
        self._batches = deque()
        self._size = 0
        self.begins_at = time.monotonic_ns()
        return batches
