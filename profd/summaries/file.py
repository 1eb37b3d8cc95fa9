"""A summary as a file: its format version, its checksum, and the index of its traces.

These are in the Parquet footer's metadata, as one JSON object, which is read here without DuckDB.
"""

import base64
import struct
from dataclasses import dataclass, replace
from typing import BinaryIO

import msgspec
from isal import isal_zlib

from profd.errors import Error
from profd.events import Exit
from profd.trace.catalog import Input, TraceFile
from profd.trace.format import GZIP_WBITS, VERSION, GzipError, Header, Manifest

FORMAT = 2  # the version that is written, and the latest that can be read
METADATA_KEY = "profd"
_START = b'{"profd_summary":'
_CHECKSUM_KEY = b'"crc32":"'
_NO_CHECKSUM = b"00000000"  # stands in for the checksum while that is computed
_TAIL = struct.Struct("<I4s")  # of any Parquet file: the footer's length, and a signature
_MAX_FOOTER = 1 << 26  # bytes


class NewerFormatError(Error):
    """A later version of profd wrote the summary."""


class Covered(msgspec.Struct, omit_defaults=True):
    """All that is known of a trace without its events."""

    name: str  # of its file, without the folder
    header: Header
    manifest: Manifest
    numbers: dict[int, int] = {}  # by pid, the tables' `process` where that is not the pid
    exits_in_marks: dict[int, Exit] | None = None
    warnings: list[str] = []

    def as_file(self, source: Input, has_detail: bool) -> TraceFile:
        file = TraceFile(source, self.header, self.manifest, self.header.base, {}, has_detail)
        return replace(file, exits_in_marks=self.exits_in_marks)


class Index(msgspec.Struct, omit_defaults=True):
    traces: list[Covered]
    has_dropped_names: bool = False
    has_grouped_steps: bool = False
    format: int = FORMAT  # it is stored beside the index, and not in it


class _Version(msgspec.Struct):
    """The keys that every format has."""

    profd_summary: int
    version: str


class _Metadata(_Version):
    crc32: str
    index: str  # JSON, gzipped, in base64


def metadata_of(index: Index) -> str:
    """The footer's entry, which `add_checksum` completes."""
    packed = isal_zlib.compress(msgspec.json.encode(index), wbits=GZIP_WBITS)
    entry = _Metadata(FORMAT, VERSION, _NO_CHECKSUM.decode(), base64.b64encode(packed).decode())
    return msgspec.json.encode(entry).decode()


def _split_at_checksum(data: bytes) -> tuple[memoryview, bytes, memoryview]:
    """Raises ValueError if it has none."""
    start = data.index(_CHECKSUM_KEY, data.rindex(_START)) + len(_CHECKSUM_KEY)
    end = start + len(_NO_CHECKSUM)
    return memoryview(data)[:start], data[start:end], memoryview(data)[end:]


def _checksum(before: memoryview, after: memoryview) -> bytes:
    crc = isal_zlib.crc32(_NO_CHECKSUM, isal_zlib.crc32(before))
    return b"%08x" % isal_zlib.crc32(after, crc)


def add_checksum(data: bytes) -> bytes:
    """DuckDB writes no checksums, so without this a changed bit would be a wrong answer."""
    before, _, after = _split_at_checksum(data)
    return b"".join([before, _checksum(before, after), after])


def read_index(file: BinaryIO, name: object) -> Index:
    """Raises Error if the footer is damaged, or the format is newer than this profd."""
    try:
        file.seek(-_TAIL.size, 2)
        size, _ = _TAIL.unpack(file.read())
        file.seek(-_TAIL.size - min(size, _MAX_FOOTER), 2)
        footer = file.read()
        start = footer.rindex(_START)
        text = footer[start : footer.index(b"}", start) + 1]
        if (found := msgspec.json.decode(text, type=_Version)).profd_summary > FORMAT:
            raise NewerFormatError(
                f"{name} has summary format {found.profd_summary}, from profd {found.version}; "
                f"this is profd {VERSION}, which reads up to format {FORMAT}: upgrade it"
            )
        packed = base64.b64decode(msgspec.json.decode(text, type=_Metadata).index)
        index = msgspec.json.decode(isal_zlib.decompress(packed, GZIP_WBITS), type=Index)
        index.format = found.profd_summary
        return index
    except (OSError, ValueError, struct.error, GzipError):
        raise Error(f"{name} is damaged, or is not a summary") from None


@dataclass(eq=False)
class StoredSummary:
    source: Input
    index: Index

    @classmethod
    def of(cls, source: Input) -> "StoredSummary":
        """Raises Error or OSError."""
        with source.open() as file:
            return cls(source, read_index(file, source.name))

    def read(self) -> bytes:
        """Returns the whole file. Raises Error if it is damaged, or OSError."""
        with self.source.open() as file:
            data = file.read()
        try:
            before, checksum, after = _split_at_checksum(data)
        except ValueError:
            pass
        else:
            if checksum == _checksum(before, after):
                return data
        raise Error(f"{self.source.name} is damaged")
