"""Parses another tool's JSON, even if it is cut short, and keeps its times exact."""

import contextlib
import gzip
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO

import msgspec

from profd.trace import format
from profd.units import about_size

MAX_BYTES = 4 * 10**9  # of JSON, uncompressed; reading it takes about ten times that in memory
_MAX_PREAMBLE_BYTES = 16 * 10**6  # before the first event; real traces have a few kB
_SIGN_OF_EVENTS = re.compile(rb'"traceEvents"|"ph" ?:')
_MAX_SIGN_BYTES = 16
_BLOCK_BYTES = 1 << 20
_MAX_REPAIRS = 8  # closing braces to try, from the end, in a file that is cut short
# A string, or else in the group one of the words that Python writes and JSON does not allow.
_STRING_OR_NOT_FINITE = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|(NaN|-?Infinity)')

Key = int | float | str | None
Warn = Callable[[str], None]


class TooLargeError(Exception):
    pass


class Line(msgspec.Struct, gc=False):
    """One event of the file. Its times are µs, with more digits than a float could hold."""

    ph: str = ""
    name: str | None = None
    cat: str | None = None
    pid: Key = 0
    tid: Key = 0
    ts: int | Decimal | None = None
    dur: int | Decimal | None = None
    id: Key = None
    id2: dict[str, Key] | None = None
    bp: Any = None
    bind_id: Any = None
    flow_in: Any = False
    flow_out: Any = False
    args: msgspec.Raw = msgspec.Raw(b"{}")  # most are only copied, so they are not decoded here

    def decoded_args(self) -> dict[str, Any]:
        args = msgspec.json.decode(self.args)
        return args if isinstance(args, dict) else {} if args is None else {"value": args}


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Line]
    base_time_nanoseconds: int = 0
    distributed_info: dict[str, Any] = {}
    host_name: str = msgspec.field(name="host_name", default="")


def _blocks_of(file: BinaryIO) -> Iterator[bytes]:
    """Yields a file's text a little at a time, however well it is compressed."""
    is_compressed = format.is_compressed(file)
    file.seek(0)
    reader = gzip.GzipFile(fileobj=file) if is_compressed else file
    with contextlib.suppress(EOFError):  # its writer was killed, or is still writing
        yield from iter(partial(reader.read1, _BLOCK_BYTES), b"")  # type: ignore[union-attr]


def _check_before_reading(file: BinaryIO) -> None:
    """Raises ValueError for a file that is no trace or is too large, without holding its text."""
    size = 0
    has_events = False
    previous = b""
    for block in _blocks_of(file):
        size += len(block)
        has_events = has_events or bool(_SIGN_OF_EVENTS.search(previous + block))
        previous = block[-_MAX_SIGN_BYTES:]
        if not has_events and size > _MAX_PREAMBLE_BYTES:
            raise ValueError(f"it has no events in its first {about_size(_MAX_PREAMBLE_BYTES)}")
        if size > MAX_BYTES:
            raise TooLargeError


def _text_of(file: BinaryIO) -> bytes:
    _check_before_reading(file)
    return b"".join(_blocks_of(file)).decode("utf-8-sig", "replace").strip().encode()


def _repairs_of(text: bytes) -> Iterator[bytes]:
    """Yields the text, then ways to close it, in case its writer was killed or is still writing."""
    yield text
    end = len(text)
    for _ in range(_MAX_REPAIRS):
        if (end := text.rfind(b"}", 0, end)) > 0:
            yield text[: end + 1] + (b"]" if text.startswith(b"[") else b"]}")


def _decode(text: bytes) -> Document:
    shape: Any = Document | list[Line]
    found = msgspec.json.decode(text, type=shape, strict=False)
    return found if isinstance(found, Document) else Document(found)


def parse(file: BinaryIO, name: str, warn: Warn) -> Document:
    """Raises ValueError if the file is no trace, or TooLargeError."""
    if not (text := _text_of(file)):
        raise ValueError("it is empty")
    with contextlib.suppress(ValueError):
        return _decode(text)
    if b"NaN" in text or b"Infinity" in text:
        text = _STRING_OR_NOT_FINITE.sub(lambda m: b'"%b"' % m[1] if m[1] else m[0], text)
    failures = []
    for candidate in _repairs_of(text):
        try:
            document = _decode(candidate)
        except msgspec.ValidationError:
            raise
        except ValueError as error:
            failures.append(error)
        else:
            left_out = text[candidate.rfind(b"}", 0, candidate.rfind(b"]")) + 1 :]
            if failures and left_out.strip(b", \t\r\n]"):  # more than a missing bracket
                warn(f"{name} is cut short; reading what is whole")
            return document
    raise failures[0]
