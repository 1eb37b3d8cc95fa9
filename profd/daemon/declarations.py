"""What a program has said of its code: its interpreter, its source, and the stacks that it kept."""

import contextlib
import threading
import time
from collections import defaultdict
from functools import lru_cache
from hashlib import blake2b
from weakref import WeakValueDictionary

import msgspec

from profd.daemon import layout
from profd.daemon.layout import Declaration
from profd.daemon.ring import Ring
from profd.sources.stacks.interpreter import Interpreter
from profd.sources.stacks.program import Sources
from profd.stacks import MOST_FRAMES, Frame, Source, Stack

_MOST_DECLARATIONS = 8192
_LONGEST_PATH, _LARGEST_SOURCE = 4096, 3 << 20
_SOURCE_BYTES_PER_USER = 32 << 20
_MOST_REMEMBERED_FRAMES = 50_000
_FRAMES_A_SECOND = 200_000  # of stacks that are not remembered; past it they would starve others

# The ranks of a job share theirs, and each goes when no stack refers to it.
_loaded: defaultdict[int, WeakValueDictionary[bytes, Source]] = defaultdict(WeakValueDictionary)
_loading = threading.Lock()


def no_sources(frame: Frame) -> Frame:
    return frame


class _Sources:
    """A file is copied from the program only once a stack names it."""

    def __init__(self, ring: Ring, uid: int, places: dict[str, tuple[int, int]]) -> None:
        self._ring, self._uid, self._places = ring, uid, places
        self._found: dict[str, Source | None] = {}
        self._frames: dict[Frame, Frame] = {}
        self.refused = 0

    def __call__(self, frame: Frame) -> Frame:
        function, file, line, _ = frame
        if file not in self._places:
            return frame
        if file not in self._found:
            self._found[file] = self._load(self._ring.declared(*self._places[file]))
        if not (found := self._frames.get(frame)):
            if len(self._frames) > _MOST_REMEMBERED_FRAMES // 10:
                self._frames = {}
            found = self._frames[frame] = Frame(function, file, line, self._found[file])
        return found

    def _load(self, data: bytes) -> Source | None:
        key = blake2b(data).digest()
        with _loading:
            known = _loaded[self._uid]
            if not (source := known.get(key)):
                if sum(len(each.text) for each in known.values()) > _SOURCE_BYTES_PER_USER:
                    self.refused += 1
                    return None
                text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
                source = known[key] = Source(text)
        return source


class Declarations:
    """Safe on any thread, except for `stack`, which is the recorder's."""

    def __init__(self, ring: Ring, uid: int) -> None:
        self.sends_source = False
        self._ring, self._uid = ring, uid
        self._lock = threading.Lock()
        self._read_to = self._count = self._left_out = 0
        self._interpreter: Interpreter | None = None
        self._places: dict[str, tuple[int, int]] = {}
        self._sources = _Sources(ring, uid, {})
        self._stacks: dict[int, Stack | None] = {}
        self._stacks_sources: Sources = no_sources
        self._remembered_frames = 0
        self._credit, self._credited_at = float(_FRAMES_A_SECOND), time.monotonic()

    def interpreter(self) -> Interpreter | None:
        self._catch_up()
        return self._interpreter

    def sources(self) -> Sources:
        self._catch_up()
        return self._sources if self.sends_source else no_sources

    def new_losses(self) -> int:
        lost = self._left_out + self._sources.refused
        self._left_out = self._sources.refused = 0
        return lost

    def stack(self, innermost: int) -> Stack | None:
        """Raises CorruptRing."""
        sources = self.sources()
        if sources is not self._stacks_sources or self._remembered_frames > _MOST_REMEMBERED_FRAMES:
            self._stacks, self._stacks_sources, self._remembered_frames = {}, sources, 0
        if innermost not in self._stacks:
            now = time.monotonic()
            self._credit += (now - self._credited_at) * _FRAMES_A_SECOND
            self._credit, self._credited_at = min(self._credit, _FRAMES_A_SECOND), now
            if self._credit < 0:
                self._left_out += 1
                return None
            frames = self._frames(innermost)
            self._credit -= len(frames)
            self._remembered_frames += len(frames) + 4
            self._stacks[innermost] = Stack(map(sources, frames))
        return self._stacks[innermost]

    def _frames(self, offset: int) -> list[Frame]:
        frames: list[Frame] = []
        while offset and len(frames) < MOST_FRAMES:
            function, file, line, offset = self._ring.frame(offset)
            frames.append(Frame(_shared_text(function), _shared_text(file), line))
        return frames[::-1]

    def _catch_up(self) -> None:
        end = self._ring.declarations_size()
        if self._read_to >= end or self._count >= _MOST_DECLARATIONS:
            return
        with self._lock:
            while self._read_to < end and self._count < _MOST_DECLARATIONS:
                kind, size = layout.split_item(self._ring.declared(self._read_to, 4))
                self._take(kind, self._read_to + 4, size)
                self._read_to, self._count = self._read_to + 4 + size, self._count + 1
            self._sources = _Sources(self._ring, self._uid, self._places)

    def _take(self, kind: int, start: int, size: int) -> None:
        head = self._ring.declared(start, min(size, _LONGEST_PATH))
        if kind == Declaration.INTERPRETER:
            with contextlib.suppress(ValueError, RecursionError):
                self._interpreter = msgspec.json.decode(head, type=Interpreter)
        elif kind == Declaration.SOURCE and 0 < (length := head.find(b"\0")) <= 1024:
            text_size = min(size - length - 1, _LARGEST_SOURCE)
            self._places[head[:length].decode(errors="replace")] = start + length + 1, text_size


@lru_cache(maxsize=4096)
def _shared_text(data: bytes) -> str:
    return data.decode(errors="replace")
