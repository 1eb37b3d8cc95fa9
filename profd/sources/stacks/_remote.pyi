"""The reads in remote.c. A process is its pid, the address of its nonce, and the nonce.

Both return None if an address is not mapped. They raise OSError if the process may not be read, or
is no longer the client.
"""

def read_memory(process: tuple[int, int, int], regions: bytes, /) -> bytes | None:
    """Returns the regions' contents, joined. Each is given as a 64-bit address and size."""

def read_chains(
    process: tuple[int, int, int], offsets: tuple[int, ...], state: int, copies: int, /
) -> tuple[list[bytes], int, int, int] | None:
    """Follows the frames of the thread whose state is at that address, `copies` + 1 times.

    The first time finds the pages that the stack is on, and one system call then copies those for
    the others. Returns each time's frames, the address of the thread's context, and when that call
    began and ended. A frame is three words: its address, its code's address and its instruction.
    The innermost comes first.
    """
