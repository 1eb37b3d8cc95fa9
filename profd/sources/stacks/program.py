"""What a sampler needs to know of a client."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from profd.sources.stacks.interpreter import Interpreter
from profd.stacks import Frame, Source, Stack

Sources = Callable[[str], Source | None]


class Proof(NamedTuple):
    """A word that only the client's own memory holds. The next word is set while it is paused."""

    address: int
    nonce: int


class Program(Protocol):
    pid: int
    namespace: int  # the inode of its PID namespace
    proof: Proof | None

    @property
    def is_paused(self) -> bool: ...

    def is_as_it_connected(self) -> bool:
        """The same process, of the same user, and one that lets that user read it."""

    def interpreter(self) -> Interpreter | None: ...

    def sources(self) -> Sources:
        """The same object for as long as its answers stay the same."""

    def thread_name(self, tid: int) -> str | None: ...


def with_sources(frames: Iterable[Frame], sources: Sources) -> Stack:
    return Stack(
        frame._replace(source=source) if (source := sources(frame.file)) else frame
        for frame in frames
    )
