"""Maps a program's shared memory, and copies data out of it for records.py to decode.

The program may change the memory at any moment, so data is copied first and checked afterwards.
"""

import fcntl
import mmap
import os
import threading
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd import memfd
from profd.daemon.ingest.shared_memory import layout
from profd.daemon.ingest.shared_memory.layout import Word
from profd.trace.format import Cursor

Records = NDArray[np.uint64]  # of shape (count, RECORD_WORDS)

# Not every build of Python names these in fcntl.
_GET_SEALS = 1034
_SEAL_SHRINK = 0x2

_THREADS_PER_PAGE = 4096 // layout.THREAD.itemsize
_MAX_POSITION = 2**62  # keeps arithmetic on positions within 64 signed bits


class CorruptRing(Exception):
    """The memory holds something that a working client would not have written."""


class RawDetails(NamedTuple):
    """The details of some events as the program wrote them: a stretch of `text` for each row."""

    text: bytes
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @classmethod
    def join(cls, texts: list[bytes]) -> "RawDetails":
        edges = np.cumsum([0, *map(len, texts)])
        return cls(b"".join(texts), edges[:-1], edges[1:])

    def of(self, rows: NDArray[np.int64]) -> list[bytes]:
        if not self.text:
            return [b""] * len(rows)
        spans = zip(self.starts[rows].tolist(), self.stops[rows].tolist(), strict=True)
        return [self.text[start:stop] for start, stop in spans]


_NO_DETAILS = RawDetails.join([])  # with no text, it serves for any number of rows


class Copied(NamedTuple):
    """Whole events, each with the details that came with it."""

    records: Records
    details: RawDetails
    resume_at: NDArray[np.int64]  # the position after each row


@cache
def memfd_device() -> int:
    """Returns the st_dev that every ordinary memfd has."""
    descriptor = memfd.create(b"probe")
    try:
        return os.fstat(descriptor).st_dev
    finally:
        os.close(descriptor)


def _order_memory_accesses() -> None:
    """Python has no fence, but releasing a lock and taking it again is one, on ARM too."""
    lock = threading.Lock()
    with lock:
        pass
    with lock:
        pass


def _check_version(version: int) -> None:
    if version != layout.VERSION:
        outdated = "the daemon" if version > layout.VERSION else "the program's profd"
        raise CorruptRing(
            f"the program's profd uses shared memory version {version}, and this daemon reads "
            f"version {layout.VERSION}: upgrade {outdated}"
        )


class Ring:
    """One program's shared memory. Indexing it reads or writes a word of the header.

    Any thread may read it. Once it has a client, only the recorder thread frees records.
    """

    def __init__(self, descriptor: int) -> None:
        """Maps the memory. The caller still owns the descriptor. Raises CorruptRing."""
        status = os.fstat(descriptor)
        # Touching memory that was cut short, or a huge page that is not there, would kill us.
        if (
            status.st_dev != memfd_device()
            or not fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK
        ):
            raise CorruptRing("the descriptor is not a memfd that is sealed against shrinking")
        if not layout.HEADER_SIZE <= status.st_size <= layout.RING_AT + layout.MAX_RING_BYTES:
            raise CorruptRing(f"shared memory of {status.st_size} bytes cannot be profd's")
        self._memory = memory = mmap.mmap(descriptor, status.st_size)
        self._header = header = memoryview(memory)[: layout.HEADER_SIZE].cast("Q")
        if header[Word.MAGIC] == layout.MAGIC:
            _check_version(header[Word.VERSION])
        self.capacity = (status.st_size - layout.RING_AT) // layout.RECORD_SIZE  # in records
        if header[Word.MAGIC] != layout.MAGIC or not 0 < header[Word.CAPACITY] == self.capacity:
            raise CorruptRing("the shared memory's header is not profd's")

        self.inode = status.st_ino
        self.key = f"{status.st_ino:x}-{header[Word.CREATED]:x}"  # the same for every daemon
        self._threads = np.frombuffer(memory, layout.THREAD, layout.THREAD_COUNT, layout.THREADS_AT)
        self._slots = np.frombuffer(memory, layout.SLOT, layout.SLOT_COUNT, layout.SLOTS_AT)
        word_count = self.capacity * layout.RECORD_WORDS
        words = np.frombuffer(memory, np.uint64, word_count, layout.RING_AT)
        self._records = words.reshape(self.capacity, layout.RECORD_WORDS)

    def __getitem__(self, word: int) -> int:
        return self._header[word]

    def __setitem__(self, word: int, value: int) -> None:
        self._header[word] = value

    def losses(self, first: Word) -> list[int]:
        """Returns the counts from Word.LOST or Word.LOST_REPORTED on, as in layout.LOSSES."""
        return self._header[first : first + len(layout.LOSSES)].tolist()

    def cursor(self) -> Cursor:
        """Returns what was last given to `free`, by this daemon or an earlier one."""
        retired = bool(self[Word.FLAGS] & layout.RETIRED)
        return Cursor(self[Word.TAIL], self.losses(Word.LOST_REPORTED), retired)

    def free(self, cursor: Cursor) -> None:
        """Frees the records before the cursor for reuse. An ended cursor retires the ring."""
        for index, count in enumerate(cursor.lost):
            self[Word.LOST_REPORTED + index] = count
        if cursor.ended:
            self[Word.FLAGS] = layout.RETIRED
        self[Word.TAIL] = cursor.position

    def head(self, tail: int) -> int:
        """Returns the position after the last reserved record. Raises CorruptRing."""
        head = self[Word.HEAD]
        if not tail <= head <= min(tail + self.capacity, _MAX_POSITION):
            raise CorruptRing(f"its head, {head}, is not within a lap of its tail, {tail}")
        return head

    def description(self) -> tuple[bytes, bytes] | None:
        """Returns the command and the environment, unless they are being rewritten."""
        version = self[Word.DESCRIPTION_VERSION]
        texts = self._memory[layout.COMMAND], self._memory[layout.ENVIRONMENT]
        _order_memory_accesses()
        return texts if version % 2 == 0 and version == self[Word.DESCRIPTION_VERSION] else None

    def thread_name(self, tid: int) -> str | None:
        # Entries are used in order, and reading a page that is not in use would allocate it.
        is_first_page_full = self._threads["tid"][_THREADS_PER_PAGE - 1]
        threads = self._threads if is_first_page_full else self._threads[:_THREADS_PER_PAGE]
        names = threads["name"][threads["tid"] == tid]
        return names[-1].decode(errors="replace") if len(names) else None

    def label(self, offset: int) -> bytes:
        """Returns a label from the table, still packed. Raises CorruptRing."""
        used = min(self[Word.LABELS_USED], layout.LABELS_SIZE)
        if offset % 8 or offset + layout.LABEL.size > used:
            raise CorruptRing("an event names a label that was never published")
        start = layout.LABELS_AT + offset
        size = layout.LABEL.size + sum(layout.LABEL.unpack_from(self._memory, start)[1:])
        return self._memory[start : start + min(size, layout.MAX_LABEL_BYTES)]

    def call_site(self, label: int) -> int:
        """Returns the offset of the frame in which a published label was first used, or 0."""
        at = layout.LABELS_AT + label
        return int.from_bytes(self._memory[at - 8 : at - 4], "little")

    def frame(self, offset: int) -> tuple[bytes, bytes, int, int]:
        """Returns a frame's function, file, line and caller's offset. Raises CorruptRing."""
        used = min(self[Word.FRAMES_USED], layout.FRAMES_SIZE)
        if offset % 8 or offset + layout.FRAME.size > used:
            raise CorruptRing("an event names a stack that was never published")
        start = layout.FRAMES_AT + offset
        entry = self._memory[start : start + layout.MAX_FRAME_BYTES]
        function_size, file_size, line, caller = layout.FRAME.unpack_from(entry)
        texts = entry[layout.FRAME.size :]
        return texts[:function_size], texts[function_size:][:file_size], line, caller

    def address(self) -> int:
        """Returns the address at which the program says that it has mapped this memory."""
        return self[Word.ADDRESS] % 2**62

    def declarations_size(self) -> int:
        return min(self[Word.DECLARATIONS_USED], layout.DECLARATIONS_SIZE)

    def declared(self, offset: int, size: int) -> bytes:
        """Returns bytes from the region of declarations."""
        start = layout.DECLARATIONS_AT + offset
        return self._memory[start : start + size]

    def _copy(self, start: int, stop: int, words: int | slice) -> NDArray[np.uint64]:
        """Copies some words of each record between two positions, which may wrap around."""
        first = start % self.capacity
        before_wrap = self._records[first : first + stop - start, words]
        if len(before_wrap) == stop - start:
            return before_wrap.copy()
        return np.concatenate(
            [before_wrap, self._records[: stop - start - len(before_wrap), words]]
        )

    def read(self, start: int, head: int, limit: int, skip_holes: bool) -> tuple[Copied, int]:
        """Copies about `limit` records' worth of events, and returns the position after them.

        A hole is a record that is reserved but not committed. Its writer may yet fill it, so the
        copy stops there unless `skip_holes` is set. Raises CorruptRing.
        """
        stop = min(head, start + limit + layout.MAX_RECORDS_PER_EVENT)
        # A committed record's first word, its commit word, is its position plus one. So a state is
        # 0 for an event, CONTINUATION for more of its details, and anything else for a hole.
        states = self._copy(start, stop, 0) ^ np.arange(start + 1, stop + 1, dtype=np.uint64)
        _order_memory_accesses()
        if not states.any():  # the fast path: no details and no holes
            if stop < head:
                stop -= 1  # the last event may have details beyond `stop`
            resume_at = np.arange(start + 1, stop + 1)
            return Copied(self._copy(start, stop, slice(None)), _NO_DETAILS, resume_at), stop

        # Each boundary begins an event or a hole; continuations lie between them.
        boundaries = np.flatnonzero(states != layout.CONTINUATION)
        count = len(states)
        if stop < head:
            count = int(boundaries[-1]) if len(boundaries) else 0  # the last may be cut short
            if not count:
                raise CorruptRing("an event's details never end")
        is_event = states.take(boundaries) == 0
        if not skip_holes and not is_event.all():
            count = min(count, int(boundaries[is_event.argmin()]))
        is_event &= boundaries < count
        events = boundaries[is_event]
        ends = np.append(boundaries[1:], len(states))[: len(is_event)][is_event]  # of their details
        records = self._copy(start, start + count, slice(None))
        # What follows each commit word is viewed as one item, which NumPy copies quickest.
        size = layout.RECORD_SIZE - layout.WORD_SIZE
        text = records[:, 1:].view(f"V{size}").tobytes()
        details = RawDetails(text, (events + 1) * size, ends * size)
        return Copied(records.take(events, 0), details, ends + start), start + count

    def open_slots(self) -> Copied:
        """Copies the ranges that have begun, and have no committed record."""
        slots = self._slots[: self[Word.SLOTS_USED]]
        all_ids = slots["id"].copy()
        used = all_ids.nonzero()[0]
        if not len(used):
            return Copied(np.empty((0, layout.RECORD_WORDS), np.uint64), _NO_DETAILS, used)
        ids = all_ids[used]
        _order_memory_accesses()
        copies = slots[used]
        # A range that is ending has in its slot the commit word of the record reserved for it.
        reserved = copies["record"][:, 0]
        at = ((reserved - np.uint64(1)) % np.uint64(self.capacity)).astype(np.int64)
        committed = np.zeros(len(copies), bool)
        ending = reserved != 0
        committed[ending] = self._records[at[ending], 0] & ~layout.CONTINUATION >= reserved[ending]
        _order_memory_accesses()
        # A copy is whole only if the slot had the same id before and after it.
        whole = (ids != 0) & (ids == slots["id"][used])
        copies = copies[whole & ~committed & (copies["hidden"] == 0)]
        sizes = copies["details_size"].tolist()
        texts = zip(copies["details"], sizes, strict=True)
        details = RawDetails.join([text[:size].tobytes() for text, size in texts])
        return Copied(copies["record"].copy(), details, np.zeros(len(copies), np.int64))
