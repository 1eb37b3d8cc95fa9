"""Finds where this interpreter keeps its threads, frames and code, so that a sampler can walk them.

It looks for values that it knows in its own memory, so it needs no table for each version, and
an offset that it reports has been seen to work. profd/sources/stacks/interpreter.py names them.
"""

import _thread
import os
import sys

from . import _hooks

TYPE_CHECKING = False  # spares every traced program the import of typing
if TYPE_CHECKING:
    from types import FrameType

_WORD = 8
_TAG_BITS = 3  # from 3.14 on, a frame's reference to its code may be tagged
_FRAME_DATA = 3 * _WORD  # in a frame object, from 3.11 on
_STR_STATE, _STR_FORM = 4 * _WORD, 0x7C


def describe(more: dict[str, int]) -> bytes:
    """As JSON. It has only the version if the interpreter is not as expected."""
    found = {"version": sys.hexversion}
    try:
        with open("/proc/self/mem", "rb", buffering=0) as file:  # a bad address cannot crash this
            memory = file.fileno()
            found |= _threads(memory) | _frames(memory) | _code(memory) | _text(memory) | more
    except (OSError, ValueError, OverflowError):
        pass
    return repr(found).replace("'", '"').encode()


def _numbers(block: bytes, size: int = _WORD) -> list[int]:
    return memoryview(block).cast("Q" if size == _WORD else "I").tolist()


def _offset(block: bytes, value: int, size: int = _WORD) -> int:
    """Raises ValueError."""
    return _numbers(block, size).index(value) * size


def _threads(memory: int) -> dict[str, int]:
    interpreter, first, own = _hooks.addresses()
    state, pthread = os.pread(memory, 256, own), _thread.get_ident()
    return {
        "first_thread": interpreter + _offset(os.pread(memory, 16384, interpreter), first),
        "thread_next": _offset(state, interpreter) - _WORD,
        "thread_pthread": _offset(state, pthread),
        "pthread_tid": _offset(os.pread(memory, 1024, pthread), _thread.get_native_id(), 4),
    }


def _frame_address(memory: int, frame: object) -> int:
    if sys.version_info < (3, 11):
        return id(frame)
    return _numbers(os.pread(memory, _WORD, id(frame) + _FRAME_DATA))[0]


def _frames(memory: int) -> dict[str, int]:
    """Whatever looks for the current frame must do so in this one, with no helper."""
    caller = sys._getframe(1)
    own, outer = _frame_address(memory, sys._getframe()), _frame_address(memory, caller)
    state = os.pread(memory, 256, _hooks.addresses()[2])
    found = {"frame_previous": _offset(os.pread(memory, 128, own), outer)}

    for index, word in enumerate(_numbers(state)):
        if word == own:
            return found | _frame_fields(memory, outer, caller) | {"thread_frame": index * _WORD}
    for index, word in enumerate(_numbers(state)):  # 3.11 and 3.12 keep it on the C stack
        try:
            link = {"thread_link": index * _WORD}
            link["thread_frame"] = _offset(os.pread(memory, 2 * _WORD, word), own)
        except (OSError, ValueError, OverflowError):
            continue
        return found | _frame_fields(memory, outer, caller) | link
    raise ValueError("no current frame")


def _frame_fields(memory: int, address: int, frame: "FrameType") -> dict[str, int]:
    block, code = os.pread(memory, 128, address), frame.f_code
    at = [word & ~_TAG_BITS for word in _numbers(block)].index(id(code)) * _WORD
    if sys.version_info < (3, 11):
        instruction = at + _offset(block[at:], frame.f_lasti // 2, 4)
        return {"frame_code": at, "frame_instruction": instruction}
    bytecode = type(code).__basicsize__
    instruction = _offset(block, id(code) + bytecode + frame.f_lasti)
    return {"frame_code": at, "frame_instruction": instruction, "code_bytecode": bytecode}


def _code(memory: int) -> dict[str, int]:
    code = (lambda: None).__code__.replace(co_firstlineno=0x12345)
    block = os.pread(memory, 192, id(code))
    return {
        "code_type": id(type(code)),
        "code_name": _offset(block, id(getattr(code, "co_qualname", code.co_name))),
        "code_file": _offset(block, id(code.co_filename)),
        "code_lines": _offset(block, id(code.co_linetable)),
        "code_first_line": _offset(block, code.co_firstlineno, 4),
    }


def _text(memory: int) -> dict[str, int]:
    found = {}
    for name, text, data, form in (
        ("ascii_data", "a probe", b"a probe", 0x64),
        ("text_data", "wideő", b"w\0i\0d\0e\0", 0x28),
    ):
        block = os.pread(memory, 96, id(text))
        if block[_STR_STATE] & _STR_FORM != form:
            raise ValueError("strings have another form")
        found[name] = block.index(data)
    return found
