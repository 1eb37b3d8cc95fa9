"""Walks Python's stacks from outside the process, for polling. sampler.bpf.c has the same walk.

The program is not paused, so a stack may change while it is read. A first walk finds the pages
that the stack is on. One system call then copies those pages several times within microseconds,
and only the frames on which all the copies agree are kept. The rest of the stack is "torn".
"""

import contextlib
import struct
import sys
import time
from typing import NamedTuple

from profd.sources.stacks.bpf_layout import MAX_FILE, MAX_LINE_TABLE, MAX_NAME, MAX_THREADS
from profd.sources.stacks.interpreter import Code, Interpreter, decode_str
from profd.sources.stacks.memory import BadAddress, Chains, Memory, Region, pack
from profd.stacks import MAX_FRAMES, TOO_DEEP, TORN, Frame

_COPIES = 3  # of a running thread's pages, which must agree
_ATTEMPTS = 3  # at one walk; meeting a new function takes one of them
_MAX_READ_NS = 10**6  # a slower read was interrupted, which leaves the sample's time in doubt
_CODE_CACHE_BYTES = 4 << 20  # for one program; past this, all its cached functions are discarded
_CODE_OVERHEAD_BYTES = 500  # an estimate of what a cached function costs beyond its data
_MAX_NAMED_BYTES = 2 << 20  # of the chains whose names are cached, for one program
_COMPARED_TABLE_BYTES = 1024  # of a line table; enough to tell two code objects apart

# What is the same in every supported CPython. The rest is in Interpreter.
_OBJECT_TYPE_OFFSET = 8
_BYTES_SIZE_OFFSET = 16
_BYTES_DATA_OFFSET = 32
_STR_HEAD = struct.Struct("16xQ8xI")  # a str's length and state

# A slot in a table of task hints: a task, and bits 22 to 53 of the address of its context. Bits 6
# to 21 pick the slot. The client writes them in profd/client/native/tracks.c.
_HINT = struct.Struct("II")
_HINT_TABLE_BYTES = _HINT.size << 16

_WORD = struct.Struct("Q")
_RAW_FRAME = struct.Struct("QQQ")
_RawFrame = tuple[int, int, int]  # the frame's address, its code's address, and its instruction


class StackSnapshot(NamedTuple):
    """A thread's stack at one moment."""

    frames: list[Frame]  # outermost first
    task: int  # the asyncio task that was running; 0 if none is known
    at: int  # ns


class _CachedCode(NamedTuple):
    """A code object. Its address is still its own for as long as `regions` contain `data`."""

    code: Code | None  # None for the object that stands in a frame where C has called Python
    regions: bytes  # packed
    data: bytes


class _NamedChain(NamedTuple):
    """A whole stack that has been seen before. Its names hold while its functions are unchanged."""

    frames: list[Frame]
    codes: list[_CachedCode]


def _common_frames(packed: list[bytes]) -> tuple[list[_RawFrame], bool]:
    """Returns the outer frames that all the chains share, and whether those are the whole stack."""
    chains = [list(_RAW_FRAME.iter_unpack(each))[::-1] for each in dict.fromkeys(packed)]
    first = chains[0]
    if len(chains) == 1:
        return first, True
    depth = 0
    for frames in zip(*chains, strict=False):
        if len(set(frames)) > 1:
            # A frame that has only moved to another instruction is kept. What it called is not.
            if len({frame[:2] for frame in frames}) == 1:
                depth += 1
            break
        depth += 1
    return first[:depth], all(len(chain) == depth for chain in chains)


class Walker:
    """Walks the stacks of one interpreter. Its methods raise OSError as Memory.read() does."""

    def __init__(self, memory: Memory, python: Interpreter) -> None:
        self.python = python
        self._memory = memory
        self._codes: dict[int, _CachedCode] = {}  # by address
        self._code_bytes = 0
        self._named: dict[bytes, _NamedChain] = {}
        self._named_bytes = 0
        # The threads that were last found, and the regions and the data that gave them.
        self._threads: tuple[dict[int, int], bytes, bytes] | None = None

    def threads(self) -> dict[int, int]:
        """Returns the address of each thread's state, by its tid in the program's PID namespace."""
        if self._threads and self._still_holds(*self._threads[1:]):
            return self._threads[0]
        python = self.python
        states: dict[int, int] = {}
        regions: list[Region] = []
        values = []

        def read(address: int, size: int = 8) -> int:
            regions.append((address, size))
            values.append(self._memory.read([regions[-1]]))
            return int.from_bytes(values[-1], sys.byteorder)

        self._threads = None
        with contextlib.suppress(BadAddress):  # a thread has just ended
            state = read(python.first_thread)
            for _ in range(MAX_THREADS):
                if not state:
                    break
                pthread = read(state + python.thread_pthread)
                with contextlib.suppress(BadAddress):
                    # A thread that is about to start has its parent's id. The list runs from the
                    # newest to the oldest, so the parent's entry replaces it.
                    states[read(pthread + python.pthread_tid, 4)] = state
                state = read(state + python.thread_next)
            self._threads = states, pack(regions), b"".join(values)
        return states

    def walk(self, state: int, is_running: bool) -> StackSnapshot:
        """Reads a thread's stack. TORN stands in for the frames that changed during the read."""
        if self._code_bytes > _CODE_CACHE_BYTES or self._named_bytes > _MAX_NAMED_BYTES:
            self._codes, self._named = {}, {}
            self._code_bytes = self._named_bytes = 0
        for _ in range(_ATTEMPTS):
            read, task = self._read_chains(state, is_running)
            at, is_quick = (read.began + read.ended) // 2, read.ended - read.began < _MAX_READ_NS
            agreed = read.chains[0] if len(set(read.chains)) == 1 else b""
            if (named := self._named.get(agreed)) and is_quick and self._are_unchanged(named.codes):
                return StackSnapshot(named.frames, task, at)
            chain, is_whole = _common_frames(read.chains) if read.chains else ([], False)
            # A function's name is trusted only if it was the same before the copies as after them.
            addresses = {code for _, code, _ in chain}
            codes = self._unchanged_codes(addresses)
            are_all_named = len(codes) == len(addresses)
            if (chain or is_whole) and are_all_named and is_quick:
                break
            self._cache_codes(addresses - codes.keys())
        else:  # no attempt was clean, so the stack ends before its first unnamed frame
            if not are_all_named:
                first_unnamed = [code in codes for _, code, _ in chain].index(False)
                chain, is_whole = chain[:first_unnamed], False
        frames = self._name_frames(chain, codes)
        if agreed and is_whole:
            self._named[agreed] = _NamedChain(frames, [self._codes[each] for each in addresses])
            self._named_bytes += 2 * len(agreed) + _CODE_OVERHEAD_BYTES
        return StackSnapshot(frames if is_whole else [*frames, TORN], task, at)

    def _read_chains(self, state: int, is_running: bool) -> tuple[Chains, int]:
        """Returns the chains that must agree, or none if it met a bad address; and the task."""
        try:
            read = self._memory.read_chains(self.python, state, _COPIES if is_running else 1)
            if is_running:
                del read.chains[0]  # which was read page by page, while the thread ran on
            return read, self._running_task(read.context)
        except BadAddress:
            return Chains([], 0, now := time.monotonic_ns(), now), 0

    def _name_frames(self, chain: list[_RawFrame], codes: dict[int, Code | None]) -> list[Frame]:
        frames = [TOO_DEEP] if len(chain) > MAX_FRAMES else []
        for _, address, instruction in chain[-MAX_FRAMES:]:
            if (code := codes[address]) and not code.is_shim:
                if self.python.code_bytecode:  # from a pointer to the index of a 2-byte code unit
                    instruction = (instruction - address - self.python.code_bytecode) // 2
                frames.append(code.frame(instruction & 0xFFFFFFFF))
        return frames

    def _running_task(self, context: int) -> int:
        """Looks a thread's current context up in the client's task hints."""
        python = self.python
        if not context:
            return 0
        slot = python.task_hints + _HINT.size * (context >> 6 & 0xFFFF)
        regions = [
            (slot + table * _HINT_TABLE_BYTES, _HINT.size) for table in range(python.hint_tables)
        ]
        for task, context_bits in _HINT.iter_unpack(self._memory.read(regions)):
            if context_bits == context >> 22 & 0xFFFFFFFF:
                return int(task)
        return 0

    def _unchanged_codes(self, addresses: set[int]) -> dict[int, Code | None]:
        """Returns the cached code objects that are still at these addresses.

        They must be checked, because code that is compiled and freed in a loop reuses addresses.
        """
        cached = {address: self._codes[address] for address in addresses & self._codes.keys()}
        if not self._are_unchanged(list(cached.values())):
            cached = {at: each for at, each in cached.items() if self._are_unchanged([each])}
        return {address: each.code for address, each in cached.items()}

    def _are_unchanged(self, codes: list[_CachedCode]) -> bool:
        regions = b"".join([each.regions for each in codes])
        return self._still_holds(regions, b"".join([each.data for each in codes]))

    def _still_holds(self, regions: bytes, data: bytes) -> bool:
        try:
            return self._memory.read_packed(regions) == data
        except BadAddress:
            return False

    def _cache_codes(self, addresses: set[int]) -> None:
        for address in addresses:
            with contextlib.suppress(BadAddress):
                cached = self._codes[address] = self._read_code(address)
                self._code_bytes += _CODE_OVERHEAD_BYTES + len(cached.data)
                if cached.code:
                    self._code_bytes += cached.code.size

    def _read_code(self, address: int) -> _CachedCode:
        python, memory = self.python, self._memory
        object_type = memory.read_int(address + _OBJECT_TYPE_OFFSET)
        if object_type != python.code_type:
            regions = pack([(address + _OBJECT_TYPE_OFFSET, 8)])
            return _CachedCode(None, regions, _WORD.pack(object_type))
        field_regions = [
            (address + python.code_name, 8),
            (address + python.code_file, 8),
            (address + python.code_lines, 8),
            (address + python.code_first_line, 4),
        ]
        fields = memory.read(field_regions)
        name_object, file_object, table_object, first_line = struct.unpack("QQQI", fields)
        name_region, name_width = self._locate_str(name_object, MAX_NAME)
        file_region, file_width = self._locate_str(file_object, MAX_FILE)
        table_address = table_object + _BYTES_DATA_OFFSET
        table_size = min(memory.read_int(table_object + _BYTES_SIZE_OFFSET), MAX_LINE_TABLE)
        name = memory.read([name_region])
        file = memory.read([file_region])
        table = memory.read([(table_address, table_size)])
        function, path = decode_str(name, name_width), decode_str(file, file_width)
        table_start = table[:_COMPARED_TABLE_BYTES]
        return _CachedCode(
            Code(python, function, path, first_line, table),
            pack([*field_regions, name_region, file_region, (table_address, len(table_start))]),
            fields + name + file + table_start,
        )

    def _locate_str(self, address: int, max_bytes: int) -> tuple[Region, int]:
        """Returns where a str's characters are, and the bytes that each takes.

        A str that is not compact keeps them elsewhere, and is taken for empty.
        """
        length, state = _STR_HEAD.unpack(self._memory.read([(address, _STR_HEAD.size)]))
        width = state >> 2 & 7
        is_compact = state >> 5 & 1
        is_ascii = state >> 6 & 1
        start = address + (self.python.ascii_data if is_ascii else self.python.text_data)
        size = min(length * width, max_bytes) if is_compact else 0
        return (start, size), width
