"""Python's stacks, read from outside while they may be changing. sampler.bpf.c is its twin."""

import contextlib
import struct
import time
from typing import NamedTuple

from profd.sources.stacks import interpreter
from profd.sources.stacks.interpreter import Code, Interpreter, decode_str
from profd.sources.stacks.memory import BadAddress, Memory, Piece
from profd.stacks import MOST_FRAMES, TOO_DEEP, TORN, Frame

_PAGE = 4096
_COPIES, _ATTEMPTS = 3, 3
_LONGEST_READ = 10**6  # ns; if the daemon is interrupted, the time of a read is in doubt
_MOST_THREADS = 2048
_CODE_BYTES = 4 << 20
_TELLING_BYTES = 1024  # of a line table
_WORD = struct.Struct("Q")
_HINT, _HINT_TABLE_BYTES = struct.Struct("II"), 8 << 16
_STR_HEAD = struct.Struct("16xQ8xI")

_RawFrame = tuple[int, int, int]  # its address, its code's, and its instruction


class _Pages(dict[int, memoryview]):
    """The pages that a walk has touched, as words, by their number."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __missing__(self, number: int) -> memoryview:
        page = self[number] = memoryview(self._memory.read([(number * _PAGE, _PAGE)])).cast("Q")
        return page

    def word(self, address: int) -> int:
        return self[address >> 12][address >> 3 & 511]

    def copies(self, count: int) -> list["_Pages"]:
        """The same pages again and again, read by one call within microseconds."""
        data = self._memory.read([(number * _PAGE, _PAGE) for number in self] * count)
        words, size = memoryview(data).cast("Q"), _PAGE // 8
        pages = (words[at : at + size] for at in range(0, len(words), size))
        copies = [_Pages(self._memory) for _ in range(count)]
        for copy in copies:
            copy.update(zip(self, pages, strict=False))
        return copies


class Sighting(NamedTuple):
    frames: list[Frame]  # outermost first
    task: int
    at: int


class _KnownCode(NamedTuple):
    code: Code | None  # None for what stands in a frame where C has called Python
    pieces: list[Piece]
    data: bytes  # while the pieces still hold this, the address is still that code's


def _agreed(chains: list[list[_RawFrame]]) -> tuple[list[_RawFrame], bool]:
    """The outer frames that stood still from the first copy to the last, and whether all did."""
    first, depth = chains[0], 0
    if chains.count(first) == len(chains):
        return first, True
    for frames in zip(*chains, strict=False):
        if len(set(frames)) > 1:  # if it has only gone on, what it called before is no more
            depth += len({frame[:2] for frame in frames}) == 1
            break
        depth += 1
    return first[:depth], all(len(chain) == depth for chain in chains)


class Walker:
    """Its methods raise OSError as Memory does."""

    def __init__(self, memory: Memory, python: Interpreter) -> None:
        self.python, self._memory = python, memory
        self._codes: dict[int, _KnownCode] = {}
        self._code_bytes = 0

    def threads(self) -> dict[int, int]:
        """The address of each thread's state, by its id in the program's own PID namespace."""
        python, found = self.python, {}
        with contextlib.suppress(BadAddress):  # a thread has just ended
            state = self._memory.number(python.first_thread)
            for _ in range(_MOST_THREADS):
                if not state:
                    break
                pieces = [(state + python.thread_next, 8), (state + python.thread_pthread, 8)]
                following, pthread = struct.unpack("QQ", self._memory.read(pieces))
                with contextlib.suppress(BadAddress):
                    # The oldest wins: a thread about to start borrows its parent's id.
                    found[self._memory.number(pthread + python.pthread_tid, 4)] = state
                state = following
        return found

    def walk(self, state: int, is_running: bool) -> Sighting:
        """Torn frames are left out."""
        if self._code_bytes > _CODE_BYTES:
            self._codes, self._code_bytes = {}, 0
        scout, first = _Pages(self._memory), []
        with contextlib.suppress(BadAddress):
            first = self._chain(scout, state)
        for _ in range(_ATTEMPTS):
            began = at = time.monotonic_ns()
            try:
                copies = scout.copies(_COPIES if is_running else 1)
                at = time.monotonic_ns()
                chains = [self._chain(copy, state) for copy in copies]
                chain, is_whole = _agreed(chains if is_running else [first, *chains])
                task = self._task(copies[0], state)
            except BadAddress:
                chain, is_whole, task = [], False, 0
            # A name counts only if it was the same before the copies as after them.
            addresses = {code for _, code, _ in chain}
            codes = self._unchanged_codes(addresses)
            if (chain or is_whole) and len(codes) == len(addresses) and at - began < _LONGEST_READ:
                break
            self._learn_codes(addresses - codes.keys())
        else:
            known = [code in codes for _, code, _ in chain]
            chain, is_whole = chain[: [*known, False].index(False)], is_whole and all(known)
        frames = [TOO_DEEP] if len(chain) > MOST_FRAMES else []
        for _, address, instruction in chain[-MOST_FRAMES:]:
            if (code := codes[address]) and not code.is_plumbing:
                if self.python.code_bytecode:
                    instruction = (instruction - address - self.python.code_bytecode) // 2
                frames.append(code.frame(instruction & 0xFFFFFFFF))
        return Sighting(frames if is_whole else [*frames, TORN], task, (began + at) // 2)

    def _chain(self, pages: _Pages, state: int) -> list[_RawFrame]:
        python, word = self.python, pages.word
        holder = word(state + python.thread_link) if python.thread_link else state
        frame = word(holder + python.thread_frame)
        chain: list[_RawFrame] = []
        while frame and len(chain) <= MOST_FRAMES:
            code = word(frame + python.frame_code) & ~3
            chain.append((frame, code, word(frame + python.frame_instruction)))
            frame = word(frame + python.frame_previous)
        return chain[::-1]

    def _task(self, pages: _Pages, state: int) -> int:
        context = pages.word(state + self.python.context) if self.python.task_hints else 0
        if not context:
            return 0
        slot = self.python.task_hints + 8 * (context >> 6 & 0xFFFF)
        pieces = [(slot + table * _HINT_TABLE_BYTES, 8) for table in range(self.python.hint_tables)]
        for task, owner in _HINT.iter_unpack(self._memory.read(pieces)):
            if owner == context >> 22 & 0xFFFFFFFF:
                return int(task)
        return 0

    def _unchanged_codes(self, addresses: set[int]) -> dict[int, Code | None]:
        """Code that is compiled and freed in a loop comes back at the very same addresses."""
        known = {address: self._codes[address] for address in addresses & self._codes.keys()}
        if not self._still_hold(list(known.values())):
            known = {address: each for address, each in known.items() if self._still_hold([each])}
        return {address: each.code for address, each in known.items()}

    def _learn_codes(self, addresses: set[int]) -> None:
        for address in addresses:
            with contextlib.suppress(BadAddress):
                each = self._codes[address] = self._read_code(address)
                self._code_bytes += 500 + len(each.data) + (each.code.size if each.code else 0)

    def _still_hold(self, codes: list[_KnownCode]) -> bool:
        with contextlib.suppress(BadAddress):
            data = self._memory.read([piece for each in codes for piece in each.pieces])
            return data == b"".join(each.data for each in codes)
        return False

    def _read_code(self, address: int) -> _KnownCode:
        python, memory = self.python, self._memory
        if (kind := memory.number(address + 8)) != python.code_type:
            return _KnownCode(None, [(address + 8, 8)], _WORD.pack(kind))
        fields = python.code_name, python.code_file, python.code_lines
        pieces = [(address + at, 8) for at in fields] + [(address + python.code_first_line, 4)]
        head = memory.read(pieces)
        name, file, lines, first_line = struct.unpack("QQQI", head)
        name_at, name_width = self._str(name, interpreter.LONGEST_NAME)
        file_at, file_width = self._str(file, interpreter.LONGEST_FILE)
        lines_at = lines + 32, min(memory.number(lines + 16), interpreter.LONGEST_LINES)
        name, file, table = (memory.read([piece]) for piece in (name_at, file_at, lines_at))
        names = decode_str(name, name_width), decode_str(file, file_width)
        code = Code(python, *names, first_line, table)
        start = table[:_TELLING_BYTES]
        pieces += name_at, file_at, (lines + 32, len(start))
        return _KnownCode(code, pieces, head + name + file + start)

    def _str(self, address: int, longest: int) -> tuple[Piece, int]:
        """Where its characters are, and their width."""
        length, state = _STR_HEAD.unpack(self._memory.read([(address, _STR_HEAD.size)]))
        width, is_compact, is_ascii = state >> 2 & 7, state >> 5 & 1, state >> 6 & 1
        start = address + (self.python.ascii_data if is_ascii else self.python.text_data)
        return (start, min(length * width * is_compact, longest)), width
