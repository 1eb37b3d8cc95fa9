"""A client whose events come through shared memory: its read position, losses and settings."""

import logging
import time
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from profd.config import Config
from profd.daemon.ingest.client import Client
from profd.daemon.ingest.shared_memory import layout, records
from profd.daemon.ingest.shared_memory.layout import Word
from profd.daemon.ingest.shared_memory.ring import Copied, CorruptRing, RawDetails, Ring
from profd.daemon.ingest.shared_memory.ring_program import RingProgram
from profd.daemon.peers import Owner, Peer
from profd.events import LINE_BYTES, ROW, Batch, Kind, Loss, batch_of
from profd.trace.format import Cursor

log = logging.getLogger(__name__)

_MAX_THREAD_NAMES = 4096  # remembered, since the program reuses the entries of its own table
_MAX_VERSIONS = 16  # of one program's software; every file repeats them
_PEEK_RECORDS = 1 << 16  # copied at a time while searching the unread records at a rotation
_MAX_PEEK_RECORDS = 16 * _PEEK_RECORDS  # in all, so that a huge backlog cannot stall a rotation
_DISCARD_BUDGET = 1 << 24  # bytes of trace that are skipped at a time
_MAX_NEW_LOSSES = 2**48  # a count that has risen by more must have been overwritten


@lru_cache(maxsize=16)  # a program's forks all have the same description
def _strings(block: bytes) -> tuple[str, ...]:
    return tuple(text.decode(errors="replace") for text in block.rstrip(b"\0").split(b"\0"))


def _with_good_times(batch: Batch) -> Batch:
    return batch[batch.rows["start"] != records.BAD_TIME] if len(batch) else batch


class RingClient(Client):
    """Shared between the event loop and the recorder thread, as Client describes."""

    def __init__(
        self, peer: Peer, owner: Owner, shown_pid: int, ring: Ring, not_before: int
    ) -> None:
        """Events that ended before `not_before`, when recording was started, are dropped."""
        program = RingProgram(peer, owner, shown_pid, ring)
        super().__init__(program)
        self.ring = ring
        self.failure: str | None = None  # why its ring is no longer read
        self._not_before = not_before
        self._cursor = ring.cursor()
        self._head = self._cursor.position  # as of the last snapshot
        self.own_pid = ring[Word.PID]
        self._declarations = program.declarations
        self._labels = records.LabelTable(ring)
        self._description_version = -1, 0  # with the number of facts
        self._thread_names: dict[int, str] = {}
        self._new_losses: dict[Loss, int] = {}
        self.rotation_boundary = max(
            min(ring[Word.ROTATION_BOUNDARY], time.monotonic_ns()), not_before
        )
        self._refresh_description()

    def _refresh_description(self) -> None:
        facts = self._declarations.facts()
        version = self.ring[Word.DESCRIPTION_VERSION], len(facts)
        if version == self._description_version or not (texts := self.ring.description()):
            return
        command, variables = map(_strings, texts)
        assignments = (variable.partition("=") for variable in variables)
        self.set_description(command, {name: value for name, _, value in assignments})
        self._description_version = version

        title = next((fact.title for fact in facts if fact.title), self.process.name)
        gpus = tuple(fact.gpu for fact in facts if fact.gpu)
        ranks = [fact.rank for fact in facts if fact.rank is not None]
        rank = ranks[-1] if ranks else self.process.rank
        versions = {name: text for fact in facts for name, text in fact.versions.items()}
        self.gauges.process = msgspec.structs.replace(
            self.process,
            name=title,
            gpus=gpus,
            rank=rank,
            versions=tuple(versions.items())[:_MAX_VERSIONS],
        )
        warnings = [fact.warning for fact in facts if fact.warning]
        for warning in warnings[len(self.warnings) :]:
            log.warning("%s (pid %d): %s", title, self.process.pid, warning)
            self.warnings.append(warning)

    def apply_settings(self, config: Config) -> None:
        settings = self.program.settings
        self._declarations.sends_source = settings.is_enabled("send_source", config)
        if self.ended_at is not None:
            return
        flags = layout.SETTING_BITS.items()
        bits = sum(bit for name, bit in flags if settings.is_enabled(name, config))
        period = 1 if self.is_claimed else settings.value("layer_period", config)
        period = layout.LAYER_PERIOD_AUTO if period == "auto" else period
        had_period = self.ring[Word.SETTINGS] >> layout.LAYER_PERIOD_SHIFT
        self.ring[Word.SETTINGS] = (
            period << layout.LAYER_PERIOD_SHIFT | bits | layout.SETTINGS_KNOWN
        )
        if period == 1 and had_period > 1:
            self._all_layers_since = time.monotonic_ns()

    def reported_wait_status(self) -> int | None:
        """Returns the status that the program stored as it ended, if it did."""
        word = self.ring[Word.EXIT_STATUS]
        return word % layout.EXIT_STATUS_KNOWN if word & layout.EXIT_STATUS_KNOWN else None

    @property
    def reports_exit(self) -> bool:
        return bool(self.ring[Word.FEATURES] & layout.FEATURE_EXIT_STATUS)

    def is_in_a_step(self) -> bool:
        """Reads the header, since a scan of the slots can miss brief steps."""
        return bool(self.ring[Word.STEP])

    @property
    def captures_kernels(self) -> bool:
        return any(fact.captures_kernels for fact in self._declarations.facts())

    def ask_for_kernels(self, first_step: int, steps: int) -> None:
        self._capture_request = (first_step << layout.CAPTURE_STEP_BITS | steps) % 2**63
        if not self.is_done:
            self.ring[Word.CAPTURE] = self._capture_request

    def _fail(self, error: CorruptRing) -> None:
        """Gives up on a corrupt ring. The server then tells the program why."""
        log.error(
            "cut off %s (pid %d), whose shared memory is corrupt: %s",
            self.process.name,
            self.process.pid,
            error,
        )
        self.failure = f"your shared memory is corrupt: {error}"
        self._new_losses[Loss.corrupt_ring] = 1
        self._head = self._cursor.position
        self.end()
        self.is_done = True

    def _decode(self, copied: Copied, still_open: bool = False, with_stacks: bool = True) -> Batch:
        declarations = self._declarations if with_stacks else None
        batch = records.decode(copied, self.process, self._labels, declarations, still_open)
        if not len(batch):
            return batch
        tids = batch.rows["tid"]
        has_one_thread = (tids == tids[:1]).all()  # the usual case, which needs no sort
        distinct = tids[:1] if has_one_thread else np.unique(tids)
        threads = {}
        for tid in distinct.tolist():
            # In a container the main thread has the container's number for the process.
            shown = self.process.pid if tid == self.own_pid else tid
            if shown != tid:
                tids[tids == tid] = shown
            if name := self._thread_name(tid):
                threads[shown] = name
        return replace(batch, threads=threads)

    def _thread_name(self, tid: int) -> str | None:
        name = self.ring.thread_name(tid) or self._thread_names.get(tid)
        if len(self._thread_names) >= _MAX_THREAD_NAMES:
            self._thread_names = {}
        if name:
            self._thread_names[tid] = name
        return name

    @property
    def _has_unread(self) -> bool:
        return self._cursor.position < self._head

    def _snapshot_head(self) -> None:
        if not self.failure:
            try:
                self._head = self.ring.head(self._cursor.position)
            except CorruptRing as error:
                self._fail(error)
            self._refresh_description()
            self._show_parent()

    def set_parent(self, pid: int) -> None:
        self.parent = pid  # only the recorder thread may replace `process`, at the next snapshot

    def _read(self, budget: int) -> Batch:
        start = self._cursor.position
        max_records = budget // LINE_BYTES + 1
        skip_holes = self._ended_before_snapshot is not None  # no one is left to fill them
        try:
            copied, position = self.ring.read(start, self._head, max_records, skip_holes)
            batch = self._decode(copied)
        except CorruptRing as error:
            self._fail(error)
            return batch_of(self.process, [])
        if position == start:
            self._head = start  # a writer is in the middle of this record: try again later
        if (count := self._consume_budget(batch, budget)) < len(batch):
            batch = batch[:count]
            position = int(copied.resume_at[count - 1])
        self._cursor.position = position
        if bad_times := int(np.count_nonzero(batch.rows["start"] == records.BAD_TIME)):
            self._new_losses[Loss.bad_time] = self._new_losses.get(Loss.bad_time, 0) + bad_times
        return batch[batch.ends() >= self._not_before] if self._not_before or bad_times else batch

    def open_ranges(self, with_stacks: bool = False) -> Batch:
        try:
            slots = self.ring.open_slots()
            return _with_good_times(self._decode(slots, still_open=True, with_stacks=with_stacks))
        except CorruptRing:
            return batch_of(self.process, [])  # the failure is reported when its records are read

    def _unread_spanning(self, at: int) -> Batch:
        found = [np.empty((0, layout.RECORD_WORDS), np.uint64)]
        details: list[bytes] = []
        try:
            position = self._cursor.position
            head = self.ring.head(position)
            while position < min(head, self._cursor.position + _MAX_PEEK_RECORDS):
                copied, position = self.ring.read(position, head, _PEEK_RECORDS, skip_holes=True)
                rows = copied.records.view(ROW)[:, 0]
                spans = (rows["kind"] == Kind.RANGE) & (rows["start"] <= at) & (rows["end"] > at)
                chosen = np.flatnonzero(spans)
                details += copied.details.of(chosen)
                found.append(copied.records[chosen])
            copied = Copied(np.concatenate(found), RawDetails.join(details), np.empty(0, np.int64))
            return _with_good_times(self._decode(copied))
        except CorruptRing:
            return batch_of(self.process, [])

    def new_losses(self) -> dict[Loss, int]:
        losses, self._new_losses = self._new_losses, {}
        counts = self.ring.losses(Word.LOST)
        if counts != self._cursor.lost and not self.failure:
            for cause, count, before in zip(layout.LOSSES, counts, self._cursor.lost, strict=True):
                if 0 < count - before < _MAX_NEW_LOSSES:
                    losses[cause] = count - before
            self._cursor.lost = counts
        if left_out := self._declarations.new_losses():
            losses[Loss.clipped] = losses.get(Loss.clipped, 0) + left_out
        return losses

    def discard(self) -> None:
        while self._has_unread:
            self._read(_DISCARD_BUDGET)
        self.new_losses()

    def cursors(self) -> dict[str, Cursor]:
        return {self.ring.key: Cursor(self._cursor.position, self._cursor.lost, self.is_done)}

    def commit(self) -> None:
        self._cursor.ended = self.is_done
        self.ring[Word.ROTATION_BOUNDARY] = self.rotation_boundary
        self.ring.free(self._cursor)

    def set_recording(self, recording: bool) -> None:
        if not self.is_done:
            self.ring[Word.FLAGS] = layout.RECORDING if recording else 0
