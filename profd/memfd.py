"""Files in memory. Some builds of Python lack os.memfd_create, so this calls libc."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create(name: bytes) -> int:
    """Returns the descriptor of a new memfd."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
