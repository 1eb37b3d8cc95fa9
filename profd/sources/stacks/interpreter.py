"""Where a CPython keeps things, as profd/client/interpreter.py found, and what they mean."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import Annotated

import msgspec

from profd.stacks import Frame

Address = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Offset = Annotated[int, msgspec.Meta(ge=0, lt=1024)]

LONGEST_NAME, LONGEST_FILE, LONGEST_LINES = 512, 1024, 240 << 10  # in bytes
_ENCODINGS = {2: "utf-16-le", 4: "utf-32-le"}
_PLUMBING = {("<interpreter trampoline>", "<shim>"), ("__init__", "__init__")}  # 3.12; 3.13 on


class Interpreter(msgspec.Struct, frozen=True):
    """In the order of sampler.bpf.c. An offset is within the thing that its name begins with."""

    version: Address = 0
    first_thread: Address = 0  # of the pointer to the list of thread states; 0 if not found
    thread_next: Offset = 0
    thread_pthread: Offset = 0
    pthread_tid: Offset = 0
    thread_link: Offset = 0  # if not 0, thread_frame is within what this points to
    thread_frame: Offset = 0
    frame_previous: Offset = 0
    frame_code: Offset = 0
    frame_instruction: Offset = 0
    code_type: Address = 0
    code_bytecode: Offset = 0  # 0 before 3.11, where an instruction is an index, not a pointer
    code_name: Offset = 0
    code_file: Offset = 0
    code_lines: Offset = 0
    code_first_line: Offset = 0
    ascii_data: Offset = 0
    text_data: Offset = 0
    context: Offset = 0  # within a thread state
    task_hints: Address = 0  # see profd/client/native/lanes.c
    hint_tables: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1

    @property
    def name(self) -> str:
        return f"Python {self.version >> 24}.{self.version >> 16 & 0xFF}"


def decode_str(data: bytes, width: int) -> str:
    return data.decode(_ENCODINGS.get(width, "latin-1"), "replace") or "?"


class Code:
    """What a code object says of its instructions."""

    def __init__(
        self, python: Interpreter, function: str, file: str, first_line: int, line_table: bytes
    ) -> None:
        self.is_plumbing = (function, file) in _PLUMBING
        self._function, self._file = function, file
        self._starts, self._lines = array("i", [-1]), array("i", [first_line & 0xFFFFFF])
        self._frames: dict[int, Frame] = {}
        steps = _location_steps if python.code_bytecode else _line_steps
        start = 0
        for start, step in steps(line_table):
            if step:
                self._starts.append(start)
                self._lines.append(self._lines[-1] + step & 0xFFFFFF)
        if len(line_table) >= LONGEST_LINES:  # the rest is unknown
            self._starts.append(start)
            self._lines.append(0)
        self.size = 200 + len(function) + len(file) + 8 * len(self._lines)

    def frame(self, instruction: int) -> Frame:
        """`instruction` is 32 bits, and -1 in a frame that has yet to begin."""
        index = bisect_right(self._starts, instruction) - 1 if instruction < 2**31 else 0
        if (line := self._lines[index]) not in self._frames:
            self._frames[line] = Frame(self._function, self._file, line)
        return self._frames[line]


def _line_steps(table: bytes) -> Iterator[tuple[int, int]]:
    """3.10's table: pairs of a length in bytes and a change of line, which is -128 for none."""
    start = 0
    for length, step in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
        yield start // 2, 0 if step == -128 else step
        start += length


def _location_steps(table: bytes) -> Iterator[tuple[int, int]]:
    """From 3.11 on. Only an entry's first byte has its top bit set, before a form and a length."""
    start = 0
    for index, byte in enumerate(table):
        if byte & 0x80:
            form = byte >> 3 & 0xF
            if form in (11, 12):
                yield start, form - 10
            elif form in (13, 14):
                yield start, _signed_varint(table[index + 1 : index + 5])
            start += (byte & 7) + 1


def _signed_varint(data: bytes) -> int:
    value = 0
    for place, byte in enumerate(data):
        value |= (byte & 0x3F) << 6 * place
        if not byte & 0x40:
            break
    return -(value >> 1) if value & 1 else value >> 1
