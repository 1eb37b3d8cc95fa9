"""The structure of a trace file, around its events. docs/traces.md describes it for users.

    header line
    events, one a line   } a chunk, of which there are many. Each is written at once,
    commit line          } as one gzip member
    end line, "]}"

A chunk counts only if its commit line is whole, so a file that was cut off can be read up to there.
The times in a manifest are ns from the file's base.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any, BinaryIO, Generic, TypeVar, cast

import msgspec
from isal import isal_zlib

from profd.client import _layout
from profd.errors import Error
from profd.events import Exit, Process

FORMAT = 1  # the version that is written, and the latest that can be read
GZIP_MAGIC = b"\x1f\x8b\x08"
GZIP_WBITS = 31  # tells zlib to use gzip's header and checksum
VERSION = _layout.PROFD_VERSION  # importlib.metadata would be slow to load
_EVENTS_OPEN = b',"traceEvents":[\n'
_COMMIT = b'{"ph":"M","name":"profd_commit","pid":0,"args":'
_END = b'{"ph":"M","name":"profd_end","pid":0,"args":'
_CLOSE = b"}\n]}\n"
_BLOCK = 1 << 20  # bytes read at a time
_MAX_CHUNK = 1 << 28  # bytes of text; far more than is ever written, so a longer one is damage
_MAX_HEADER = 4096  # bytes
# Any JSON escape. The group matches an escaped backslash at the end of a string.
_ESCAPE = re.compile(rb'(\\\\(?="))|\\.')
GzipError = cast(type[Exception], isal_zlib.error)
_T = TypeVar("_T")


class Origin(msgspec.Struct, kw_only=True):
    """What wrote a file, and on which clock."""

    format: int
    host: str = ""
    version: str = ""
    id: str = ""  # copies of a file share it
    boot: str = ""  # files of one boot share a monotonic clock
    monotonic_ns: int = 0  # that clock's reading at the base
    opened_ns: int = 0  # when the file was begun. This orders files, as late events could not
    has_exits: bool = False  # whether its manifests have the exit of each process that ends in it

    @property
    def is_converted(self) -> bool:
        """Whether it stands for another tool's trace, and so was never stored."""
        return not self.version


class Header(msgspec.Struct, rename={"base": "baseTimeNanoseconds"}):
    """A file's first line."""

    base: int  # the wall time of ts 0, in ns
    profd: Origin

    @classmethod
    def new(cls, base: int, host: str, boot: str = "", **more: Any) -> "Header":
        origin = Origin(
            format=FORMAT, host=host, version=VERSION, id=secrets.token_hex(8), boot=boot
        )
        return cls(base, msgspec.structs.replace(origin, **more))

    def line(self) -> bytes:
        return msgspec.json.encode(self)[:-1] + _EVENTS_OPEN


class Presence(msgspec.Struct, omit_defaults=True):
    """The span of one process's events in a file or chunk, and how many there are."""

    first: int
    last: int
    ranges: int = 0
    lost: dict[str, int] = {}
    kernels: int = 0  # of those ranges, a GPU's kernels, copies and sets

    def add(self, other: "Presence") -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.ranges += other.ranges
        self.kernels += other.kernels
        for cause, count in other.lost.items():
            self.lost[cause] = self.lost.get(cause, 0) + count


class TimedExit(msgspec.Struct):
    at: int
    how: Exit


class Cursor(msgspec.Struct, omit_defaults=True):
    """How far a ring has been written to the traces. A restarted daemon resumes from there."""

    position: int
    lost: list[int] = []  # the ring's counts of losses that have been recorded
    ended: bool = False  # its program has ended, and all of the ring has been read


class Manifest(msgspec.Struct, omit_defaults=True):
    """What a chunk holds, in its commit line, or what a whole file holds, in its end line."""

    processes: dict[int, Process] = {}
    presence: dict[int, Presence] = {}
    cursors: dict[str, Cursor] = {}  # by the ring's key
    exits: dict[int, TimedExit] = {}
    commands: list[tuple[str, TimedExit]] = []  # the exits of `profctl run`'s commands, by job

    def note(self, pid: int, presence: Presence) -> None:
        self.presence.setdefault(pid, Presence(presence.first, presence.last)).add(presence)

    def add(self, other: "Manifest") -> None:
        self.processes |= other.processes
        self.cursors |= other.cursors
        self.exits |= other.exits
        self.commands += other.commands
        for pid, presence in other.presence.items():
            self.note(pid, presence)

    def span(self) -> tuple[int, int]:
        parts = self.presence.values()
        return min((p.first for p in parts), default=0), max((p.last for p in parts), default=0)

    def commit_line(self) -> bytes:
        return _COMMIT + msgspec.json.encode(self) + b"},\n"

    def without_cursors(self) -> "Manifest":
        """Returns the manifest as a finished file has it. Only a repair needs the cursors."""
        return msgspec.structs.replace(self, cursors={})

    def end_lines(self) -> bytes:
        return _END + msgspec.json.encode(self.without_cursors()) + _CLOSE


class _Metadata(msgspec.Struct, Generic[_T]):
    args: _T


def pack(text: bytes, compress: bool) -> bytes:
    """Makes text ready to append: safe for Perfetto, and compressed as one gzip member if asked."""
    # Perfetto loses its place in a string that ends in \\. The long escape means the same.
    if b"\\" in text and b'\\\\"' in text:
        text = _ESCAPE.sub(lambda escape: rb"\u005c" if escape[1] else escape[0], text)
    return isal_zlib.compress(text, level=1, wbits=GZIP_WBITS) if compress else text


def is_compressed(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(len(GZIP_MAGIC)) == GZIP_MAGIC


def _members(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields the end offset and text of each gzip member, up to the first that is damaged."""
    member = isal_zlib.decompressobj(GZIP_WBITS)
    parts: list[bytes] = []
    data = b""
    while data := data or file.read(_BLOCK):
        room = _MAX_CHUNK - sum(map(len, parts))
        try:
            parts.append(member.decompress(data, room))
        except GzipError:
            return
        if len(parts[-1]) == room:
            return
        data = member.unused_data
        if member.eof:
            yield file.tell() - len(data), b"".join(parts)
            member, parts = isal_zlib.decompressobj(GZIP_WBITS), []


def _next_commit(text: bytes, start: int) -> int:
    """The offset of the next commit line, or -1. `start` must be the start of a line."""
    if text.startswith(_COMMIT, start):
        return start
    found = text.find(b"\n" + _COMMIT, start)
    return found + (found >= 0)


def _plain_chunks(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """As `_members`, for a file that is not compressed."""
    offset, data = 0, b""
    while len(data) < _MAX_CHUNK and (block := file.read(max(_BLOCK, len(data)))):
        data += block
        start = 0
        while (commit := _next_commit(data, start)) >= 0:
            end = data.find(b"\n", commit + 1) + 1
            if not end:
                break
            yield offset + end, data[start:end]
            start = end
        offset, data = offset + start, data[start:]


def chunks(file: BinaryIO) -> Iterator[tuple[int, bytes, Manifest]]:
    """Yields each whole chunk's end offset, text and manifest, and ignores what follows."""
    split = _members if is_compressed(file) else _plain_chunks
    file.seek(0)
    for offset, text in split(file):
        manifest, end = Manifest(), 0
        while (start := _next_commit(text, end)) >= 0:
            end = text.find(b"\n", start) + 1
            try:
                manifest.add(
                    msgspec.json.decode(text[start : end - 2], type=_Metadata[Manifest]).args
                )
            except ValueError:
                return
        if not end:
            return
        yield offset, text[:end], manifest


def is_json(chunk: bytes, has_header: bool) -> bool:
    """Whether a chunk is valid JSON, once it is completed to a document."""
    try:
        chunk.decode()
        msgspec.json.decode((b"" if has_header else b'{"":[') + chunk + b"0]}", type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def has_header(file: BinaryIO) -> bool:
    """Whether profd wrote this file."""
    return b',"profd":{' in _first_line(file)


def _first_line(file: BinaryIO) -> bytes:
    compressed = is_compressed(file)
    file.seek(0)
    text = file.read(_MAX_HEADER)
    try:
        text = (
            isal_zlib.decompressobj(GZIP_WBITS).decompress(text, _MAX_HEADER)
            if compressed
            else text
        )
    except GzipError:
        return b""
    return text.partition(b"\n")[0] + b"\n"


def read_header(file: BinaryIO, name: object) -> Header:
    """Raises Error if there is none, or if the format is newer than this profd."""
    try:
        header = msgspec.json.decode(
            _first_line(file).partition(_EVENTS_OPEN)[0] + b"}", type=Header
        )
    except ValueError:
        raise Error(
            f"{name} is not a trace as profd writes them: it lacks the header line"
        ) from None
    if header.profd.format > FORMAT:
        raise Error(
            f"{name} has format {header.profd.format}, from profd {header.profd.version}; "
            f"this is profd {VERSION}, which reads up to format {FORMAT}: upgrade it"
        )
    return header


def read_end(file: BinaryIO) -> Manifest | None:
    """Reads a finished file's manifest from its last bytes. Returns None if it has no end line."""
    compressed = is_compressed(file)
    size = file.seek(0, 2)
    for window in (1 << 14, 1 << 24):
        file.seek(max(0, size - window))
        tail = file.read()
        for text in _last_members(tail) if compressed else [tail]:
            start = text.rfind(_END)
            if start >= 0 and text.endswith(_CLOSE):
                try:
                    return msgspec.json.decode(text[start:-4], type=_Metadata[Manifest]).args
                except ValueError:
                    return None
    return None


def _last_members(tail: bytes) -> Iterator[bytes]:
    """Yields the text of what may be the last gzip member."""
    start = len(tail)
    for _ in range(3):  # compressed data can look like a member's start
        if (start := tail.rfind(GZIP_MAGIC, 0, start)) < 0:
            return
        try:
            yield isal_zlib.decompress(tail[start:], GZIP_WBITS)
        except GzipError:
            continue
