"""Parses the interpreter offsets, source files, facts and tracebacks that a client publishes.

They are in the declarations and frames regions of its shared memory, which only ever grow.
"""

import contextlib
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, NamedTuple
from weakref import WeakValueDictionary

import msgspec

from profd.daemon.ingest.program import no_source_code
from profd.daemon.ingest.shared_memory import layout
from profd.daemon.ingest.shared_memory.layout import Declaration
from profd.daemon.ingest.shared_memory.ring import Ring
from profd.sources.stacks.interpreter import Interpreter
from profd.sources.stacks.program import SourceResolver
from profd.stacks import MAX_FRAMES, Frame, Source, Stack

# These limits bound the daemon's memory and time, whatever a program declares.
_MAX_DECLARATIONS = 8192  # of one program; later ones are ignored
_MAX_FACTS = 128  # of one program
_MAX_VERSIONS = 8  # of one source file, which the program may reload
_MAX_HEAD_BYTES = 4096  # of a declaration that are parsed: its JSON, or a source file's path
_MAX_PATH_END = 1024  # the offset in a declaration by which a source file's path must end
_MAX_FILE_BYTES = 3 << 20  # of one source file
_MAX_SOURCE_BYTES_PER_USER = 32 << 20
_MAX_CACHED_FRAMES = 50_000  # in one program's cache of stacks
_MAX_FRAMES_WITH_SOURCE = 5_000  # in the cache of each _SourceCode
_STACK_OVERHEAD = 4  # the memory of a cached stack itself, counted in frames
_MAX_FRAMES_PER_SECOND = 200_000  # read for uncached stacks; more would starve other clients

# Source files, by user and by the hash of their text, so that the ranks of a job share one copy.
# A file is freed when no stack refers to it.
_loaded: defaultdict[int, WeakValueDictionary[bytes, Source]] = defaultdict(WeakValueDictionary)
_loaded_lock = threading.Lock()

_ShortText = Annotated[str, msgspec.Meta(max_length=64)]


class Fact(msgspec.Struct):
    """Something that a program reports about itself, such as a GPU, its rank or a warning."""

    # A forked child inherits its parent's facts, but only those with pid 0 hold for it. Daemons
    # that know nothing of versions ignore those.
    pid: int
    title: Annotated[str, msgspec.Meta(max_length=256)] = ""
    gpu: _ShortText = ""
    rank: Annotated[int, msgspec.Meta(ge=0, lt=10**9)] | None = None
    warning: Annotated[str, msgspec.Meta(max_length=1024)] = ""
    versions: Annotated[dict[_ShortText, _ShortText], msgspec.Meta(max_length=4)] = {}
    captures_kernels: bool = False


class _FileVersion(NamedTuple):
    """Where the text of one version of a source file is, among the declarations."""

    since: int  # the time from which the program ran this version
    offset: int
    size: int


class _SourceCode:
    """Adds source code to frames, as it was at one time. This is the sampler's `SourceResolver`.

    A file is copied from the shared memory only once a stack names it.
    """

    def __init__(self, ring: Ring, uid: int, files: dict[str, list[_FileVersion]], at: int) -> None:
        self._ring = ring
        self._uid = uid
        self._files = files
        self._at = at
        self._found: dict[str, Source | None] = {}
        self._frames: dict[Frame, Frame] = {}
        self.refused = 0  # files that were past the user's limit

    def __call__(self, frame: Frame) -> Frame:
        function, file, line, _ = frame
        if file not in self._files:
            return frame
        if file not in self._found:
            first, *later = self._files[file]
            version = max([first, *(each for each in later if each.since <= self._at)])
            self._found[file] = self._load(self._ring.declared(version.offset, version.size))
        if not (found := self._frames.get(frame)):
            if len(self._frames) > _MAX_FRAMES_WITH_SOURCE:
                self._frames = {}
            found = self._frames[frame] = Frame(function, file, line, self._found[file])
        return found

    def _load(self, data: bytes) -> Source | None:
        key = blake2b(data).digest()
        with _loaded_lock:
            known = _loaded[self._uid]
            if not (source := known.get(key)):
                if sum(len(each.text) for each in known.values()) > _MAX_SOURCE_BYTES_PER_USER:
                    self.refused += 1
                    return None
                text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
                source = known[key] = Source(text)
        return source


class Declarations:
    """One program's declarations. Only the recorder thread may call `stack` and `stacks`.

    The other methods are also safe on the event loop, the sampler thread and worker threads.
    """

    def __init__(self, ring: Ring, uid: int) -> None:
        self.sends_source = False
        self._ring = ring
        self._uid = uid
        self._lock = threading.Lock()  # held while new declarations are parsed
        self._read_to = 0
        self._count = 0
        self._dropped_stacks = 0
        self._interpreter: Interpreter | None = None
        self._facts: tuple[Fact, ...] = ()
        self._files: dict[str, list[_FileVersion]] = {}  # by path
        self._reloads = [0]  # the times from which some file has had a new text
        self._source_code: dict[int, _SourceCode] = {}  # by those times
        self._stacks: dict[tuple[int, SourceResolver], Stack] = {}
        self._cached_frames = 0
        self._credit = float(_MAX_FRAMES_PER_SECOND)  # a token bucket, in frames
        self._credited_at = time.monotonic()

    def interpreter(self) -> Interpreter | None:
        self._parse_new()
        return self._interpreter

    def facts(self) -> tuple[Fact, ...]:
        self._parse_new()
        return self._facts

    def source_code(self, at: int) -> SourceResolver:
        """Returns a function that gives a frame its source code, as that was at the time `at`."""
        self._parse_new()
        if not self.sends_source:
            return no_source_code
        known = self._source_code  # another thread may replace it meanwhile
        since = self._reloads[max(bisect_right(self._reloads, at) - 1, 0)]
        if since not in known:
            known[since] = _SourceCode(self._ring, self._uid, self._files, since)
        return known[since]

    def new_losses(self) -> int:
        """Returns how many stacks and source files were left out since the last call."""
        lost, self._dropped_stacks = self._dropped_stacks, 0
        for source_code in list(self._source_code.values()):
            lost += source_code.refused
            source_code.refused = 0
        return lost

    def stack(self, innermost: int, at: int) -> Stack | None:
        """Returns the stack whose innermost frame is at this offset. Raises CorruptRing.

        It returns None, and counts a loss, while the program makes new stacks too quickly.
        """
        add_source_code = self.source_code(at)
        key = innermost, add_source_code
        if self._cached_frames > _MAX_CACHED_FRAMES:
            self._stacks = {}
            self._cached_frames = 0
        if key not in self._stacks:
            now = time.monotonic()
            self._credit += (now - self._credited_at) * _MAX_FRAMES_PER_SECOND
            self._credit = min(self._credit, _MAX_FRAMES_PER_SECOND)
            self._credited_at = now
            if self._credit < 0:
                self._dropped_stacks += 1
                return None
            frames = self._frames(innermost)
            self._credit -= len(frames)
            self._cached_frames += len(frames) + _STACK_OVERHEAD
            self._stacks[key] = Stack(map(add_source_code, frames))
        return self._stacks[key]

    def stacks(self, innermost: dict[int, int], at: int) -> dict[int, Stack]:
        """Does `stack` for each value, but faster, since nearly all of them are cached."""
        source_code = self.source_code(at)
        known = self._stacks
        if self._cached_frames > _MAX_CACHED_FRAMES:
            known = {}
        return {
            key: stack
            for key, frame in innermost.items()
            if (stack := known.get((frame, source_code)) or self.stack(frame, at))
        }

    def _frames(self, offset: int) -> list[Frame]:
        frames: list[Frame] = []
        while offset and len(frames) < MAX_FRAMES:
            function, file, line, offset = self._ring.frame(offset)
            frames.append(Frame(_shared_text(function), _shared_text(file), line))
        return frames[::-1]

    def _parse_new(self) -> None:
        end = self._ring.declarations_size()
        if self._read_to >= end or self._count >= _MAX_DECLARATIONS:
            return
        with self._lock:
            while self._read_to < end and self._count < _MAX_DECLARATIONS:
                kind, size = layout.split_item(self._ring.declared(self._read_to, 4))
                self._parse(kind, self._read_to + 4, size)
                self._read_to += 4 + size
                self._count += 1
            # Both caches are out of date. Only the recorder thread may clear that of stacks, so it
            # is made to look full.
            self._source_code = {}
            self._cached_frames = _MAX_CACHED_FRAMES + 1

    def _parse(self, kind: int, start: int, size: int) -> None:
        head = self._ring.declared(start, min(size, _MAX_HEAD_BYTES))
        if kind == Declaration.INTERPRETER:
            with contextlib.suppress(ValueError, RecursionError):
                self._interpreter = msgspec.json.decode(head, type=Interpreter)
        elif kind == Declaration.FACT and len(self._facts) < _MAX_FACTS:
            with contextlib.suppress(ValueError, RecursionError):
                fact = msgspec.json.decode(head, type=Fact)
                if fact.pid in (0, self._ring[layout.Word.PID]):
                    self._facts += (fact,)
        elif kind == Declaration.SOURCE and 8 < (end := head.find(b"\0", 8)) <= _MAX_PATH_END:
            # It holds a 64-bit time, the path, a NUL and the text.
            since = int.from_bytes(head[:8], "little")
            path = head[8:end].decode(errors="replace")
            version = _FileVersion(since, start + end + 1, min(size - end - 1, _MAX_FILE_BYTES))
            if path in self._files:
                self._reloads = sorted([*self._reloads, since])[-_MAX_VERSIONS:]
            self._files[path] = [*self._files.get(path, ()), version][-_MAX_VERSIONS:]


@lru_cache(maxsize=4096)
def _shared_text(data: bytes) -> str:
    """Decodes a name. The cache lets frames share one string."""
    return data.decode(errors="replace")
