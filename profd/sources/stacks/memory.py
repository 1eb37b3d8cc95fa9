"""Reads a client's memory for walker.py, without pausing or signalling it."""

import sys
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from profd.sources.stacks import _remote
from profd.sources.stacks.interpreter import Interpreter
from profd.sources.stacks.program import Nonce

Region = tuple[int, int]  # an address and a size, as in struct iovec


class BadAddress(Exception):
    """An address is not mapped: the program has freed it, or has declared a wrong offset."""


class Chains(NamedTuple):
    """Several readings of one thread's frames. _remote.pyi explains the fields."""

    chains: list[bytes]
    context: int
    began: int
    ended: int


def pack(regions: Iterable[Region]) -> bytes:
    """Returns the regions in the form that `read_packed` takes. Raises BadAddress."""
    try:
        return array("Q", chain.from_iterable(regions)).tobytes()
    except OverflowError:
        raise BadAddress from None


class Memory:
    """A client's memory.

    Every read also fetches the client's nonce. One system call reads from one address space, so a
    right nonce shows that the rest is the client's too. Each method raises BadAddress, or OSError
    if the process may not be read or is no longer the client.
    """

    def __init__(self, pid: int, nonce: Nonce) -> None:
        self._process = pid, nonce.address, nonce.value

    def read(self, regions: Iterable[Region]) -> bytes:
        """Returns the contents of the regions, joined."""
        return self.read_packed(pack(regions))

    def read_packed(self, regions: bytes) -> bytes:
        if (data := _remote.read_memory(self._process, regions)) is None:
            raise BadAddress
        return data

    def read_int(self, address: int, size: int = 8) -> int:
        """Reads an unsigned integer of `size` bytes."""
        return int.from_bytes(self.read([(address, size)]), sys.byteorder)

    def read_chains(self, python: Interpreter, state: int, copies: int) -> Chains:
        of_thread = python.thread_link, python.thread_frame
        of_frame = python.frame_previous, python.frame_code, python.frame_instruction
        offsets = *of_thread, *of_frame, python.context if python.task_hints else 0
        if not (found := _remote.read_chains(self._process, offsets, state, copies)):
            raise BadAddress
        return Chains(*found)
