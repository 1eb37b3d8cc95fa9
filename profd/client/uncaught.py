"""Records the exception that ends a program, as a mark with its traceback."""

import sys

from . import _hooks, values

_MAX_FRAMES = 256  # the innermost are kept
_MAX_CAUSES = 4  # chained exceptions; the limit also ends a cycle
_MAX_MESSAGE_CHARS = 1000  # so that the message and its causes fit in one event
_MAX_ERROR_ARGS = 8  # of an exception's `args`, when its message is made from them
# What JSON requires. This avoids importing json.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), ord('"'), ord("\\"))}


def record(hook: object, kind: type, error: BaseException, traceback: object) -> None:
    """Handles the audit event `sys.excepthook`, whose arguments these are."""
    if sys.flags.inspect or hasattr(sys, "ps1"):  # an interactive session goes on
        return
    stack = 0
    for function, file, line in frames_of(error)[-_MAX_FRAMES:]:
        if not (stack := _hooks.frame(stack, _utf8(function), _utf8(file), line)):
            break
    args = {"error": kind.__name__, "message": message_of(error), "caused_by": _causes(error)}
    _hooks.mark_exception(stack, b"".join(_encode_arg(*pair) for pair in args.items() if pair[1]))


def frames_of(error: BaseException) -> list[tuple[str, str, int]]:
    frames, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        function = getattr(code, "co_qualname", code.co_name)
        frames.append((function, code.co_filename, max(entry.tb_lineno or 0, 0)))
        entry = entry.tb_next
    return frames


def _clipped(text: str) -> str:
    """Keeps both ends. A DataLoader's message ends with its worker's innermost line and error."""
    if len(text) <= _MAX_MESSAGE_CHARS:
        return text
    head = _MAX_MESSAGE_CHARS // 4
    return f"{text[:head]}…{text[head + 1 - _MAX_MESSAGE_CHARS :]}"


def message_of(error: BaseException) -> str:
    """Returns the exception's message, without running any __str__ that the program defines."""
    is_built_in = type(type(error).__str__) is type(BaseException.__str__)
    if is_built_in and all(type(arg) in (str, int) for arg in error.args):
        return _clipped(str(error))
    texts = (
        arg if type(arg) is str else str(values.describe(arg))
        for arg in error.args[:_MAX_ERROR_ARGS]
    )
    return _clipped(", ".join(texts))


def _causes(error: BaseException) -> str:
    causes: list[str] = []
    while len(causes) < _MAX_CAUSES:
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None:
            break
        where = "".join(f" ({file}:{line})" for _, file, line in frames_of(cause)[-1:])
        causes.append(f"{type(cause).__name__}: {message_of(cause)}{where}")
        error = cause
    return "; ".join(causes)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _encode_arg(name: str, value: str) -> bytes:
    """Returns one item of details, in the format of clients/c/core.h."""
    text = _utf8(f'"{name}"\0"{value.translate(_ESCAPES)}"')
    header = _hooks.DETAIL_ARG << _hooks.ITEM_TAG_SHIFT | len(text)
    return header.to_bytes(4, sys.byteorder) + text
