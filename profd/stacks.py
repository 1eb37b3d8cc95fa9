"""Stacks and their frames, as samples, tracebacks and call sites all use them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.\dt]*/|^<(?!string>|stdin>)")

MAX_SAMPLE_NS = 11 * 10**9  # a sample stands for up to this long before it was taken


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=7).hexdigest()


@dataclass(frozen=True, eq=False)
class Source:
    """The text of a source file, as it was when it ran."""

    text: str

    @cached_property
    def id(self) -> str:
        return _digest(self.text)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        """The text of a line, counted from 1, or an empty string if there is none."""
        return self._lines[number - 1].strip() if 0 < number <= len(self._lines) else ""


class Frame(NamedTuple):
    function: str
    file: str = ""
    line: int | None = None  # None for a native function, whose file is its library
    source: Source | None = None

    @property
    def file_name(self) -> str:
        return self.file.rpartition("/")[2]

    @property
    def text(self) -> str:
        """Its line of source, or an empty string if that is not known."""
        return self.source.line(self.line) if self.source and self.line else ""

    @property
    def is_in_library(self) -> bool:
        """Whether it is in an installed package, or in Python itself."""
        return bool(_LIBRARY.search(self.file))

    @property
    def is_in_integration(self) -> bool:
        """Whether it is in one of profd's wrappers. Older traces have those in profd/torch."""
        return "/profd/integrations/" in self.file or "/profd/torch/" in self.file

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{self.function} ({place})" if place and self.function[:1] != "[" else self.function


TORN = Frame("(torn)")  # stands for frames that changed while they were being read
TOO_DEEP = Frame("(outer frames)")  # stands for the frames past the limit
NOT_SAMPLED = Frame("(not sampled)")  # the only frame of a thread's time that no sample saw
MAX_FRAMES = 256  # in one stack


class Stack:
    """Frames, outermost first. Its id is a hash of its content, so it is the same in every file."""

    __slots__ = ("frames", "id")

    def __init__(self, frames: Iterable[Frame], id: str = "") -> None:
        self.frames = tuple(frames)
        self.id = id or _digest(
            "\0".join(
                f"{function}\0{file}\0{line}\0{source and source.id}"
                for function, file, line, source in self.frames
            )
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stack) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def innermost_line(self) -> Frame | None:
        """The innermost Python frame, if there is one."""
        return next((frame for frame in reversed(self.frames) if frame.line is not None), None)


class ThreadState(IntEnum):
    """What a thread was doing. The three add up to its wall time."""

    WAITING = 0  # asleep, blocked, stopped, or waiting for the GIL
    RUNNING = 1
    RUNNABLE = 2  # ready, but without a core: others had them all, or its cgroup was throttled


class Sample(NamedTuple):
    """Where one thread was at one moment."""

    at: int  # when it was taken, in ns
    weight: int  # how many ns before `at` it stands for
    tid: int
    task: int  # the asyncio task that was running; 0 if none is known
    state: ThreadState
    stack: Stack
