"""Reading a client's memory, which neither pauses nor signals it."""

import ctypes
import errno
import os
import sys
from array import array
from collections.abc import Sequence

from profd.sources.stacks.program import Proof

Piece = tuple[int, int]  # an address and a size

_MOST_PIECES = 1023  # Linux's limit, less the proof
_process_vm_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_process_vm_readv.argtypes = [ctypes.c_int, *[ctypes.c_size_t] * 5]
_process_vm_readv.restype = ctypes.c_ssize_t


class BadAddress(Exception):
    """The program has moved on, or what it said of itself is wrong."""


class Memory:
    def __init__(self, pid: int, proof: Proof) -> None:
        self._pid, self._proof_piece = pid, (proof.address, 8)
        self._nonce = proof.nonce.to_bytes(8, sys.byteorder)

    def read(self, pieces: Sequence[Piece]) -> bytes:
        """The pieces, joined. Raises OSError if the process is closed to us, or not the client."""
        if len(pieces) > _MOST_PIECES:
            return self.read(pieces[:_MOST_PIECES]) + self.read(pieces[_MOST_PIECES:])
        try:
            remote = array("Q", self._proof_piece)
            for piece in pieces:
                remote.extend(piece)
        except OverflowError:
            raise BadAddress from None
        size = sum(remote[1::2])
        buffer = array("B", bytes(size))
        local = array("Q", (buffer.buffer_info()[0], size))
        count = _process_vm_readv(
            self._pid, local.buffer_info()[0], 1, remote.buffer_info()[0], len(pieces) + 1, 0
        )
        if count < 0 and (number := ctypes.get_errno()) != errno.EFAULT:
            raise OSError(number, os.strerror(number))
        data = buffer.tobytes()
        if not data.startswith(self._nonce):  # one call reads one address space
            raise ProcessLookupError(errno.ESRCH, "it has called exec, or ended")
        if count < size:
            raise BadAddress
        return data[8:]

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read([(address, size)]), sys.byteorder)
