"""What a sampler needs to know of a client."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from profd.sources.stacks.interpreter import Interpreter
from profd.stacks import Frame

Sources = Callable[[Frame], Frame]  # adds its source, if there is one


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

    def sources(self, at: int) -> Sources:
        """As they were then. The same object for as long as its answers stay the same."""

    def thread_name(self, tid: int) -> str | None: ...
