"""A trace file that grows by whole chunks, and the repair of one whose writer was killed."""

import contextlib
import os
import shutil
from pathlib import Path

from profd.errors import Error
from profd.trace import format
from profd.trace.format import Header, Summary


class TraceWriter:
    """After each append the file is a complete trace: the next one overwrites its last lines."""

    def __init__(self, path: Path, header: Header, compress: bool, mode: int = 0o600) -> None:
        self.path, self.header, self.compress = path, header, compress
        self.summary = Summary()
        self.text_size = 0
        self._committed = 0
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, mode)

    @classmethod
    def resume(cls, path: Path) -> "TraceWriter | None":
        """Carry on after the last whole chunk. None if there is not one."""
        with path.open("rb") as file:
            try:
                header = format.read_header(file, path)
            except Error:
                return None
            summary, committed = Summary(), 0
            compressed = format.is_compressed(file)
            for end, text, chunk in format.chunks(file):
                if not compressed and not format.is_json(text, has_header=not committed):
                    break  # only gzip has a checksum
                committed = end
                summary.add(chunk)
            if not committed:
                return None
            writer = cls(path, header, compressed)
        writer.summary, writer._committed = summary, committed
        return writer

    @property
    def is_empty(self) -> bool:
        return not self._committed

    def append(self, parts: list[bytes], summary: Summary) -> None:
        """The commit point. On OSError the file is as it was."""
        header = b"" if self._committed else self.header.line()
        text = b"".join([header, *parts, summary.commit_line()])
        chunk = format.pack(text, self.compress)
        ending = format.pack(Summary().end_lines(), self.compress)
        try:
            self._write_end(chunk + ending)
        except OSError:
            with contextlib.suppress(OSError):
                self._write_end(ending if self._committed else b"")
            raise
        self._committed += len(chunk)
        self.text_size += len(text)
        self.summary.add(summary)

    def finish(self, final: Path) -> None:
        try:
            self._write_end(format.pack(self.summary.end_lines(), self.compress))
        except OSError:  # the disk is full, but the short ending had room before
            self._write_end(format.pack(Summary().end_lines(), self.compress))
        try:
            self.path.rename(final)
        except FileNotFoundError:
            copy_from(self.descriptor, self.path)
            self.path.rename(final)
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        self.close()

    def _write_end(self, data: bytes) -> None:
        offset, rest = self._committed, memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]
        os.ftruncate(self.descriptor, offset)


def copy_from(descriptor: int, path: Path) -> None:
    """Someone deleted the file, but its descriptor still reads it."""
    mode = os.fstat(descriptor).st_mode & 0o777
    os.lseek(descriptor, 0, os.SEEK_SET)
    with (
        open(descriptor, "rb", closefd=False) as deleted,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as copy,
    ):
        shutil.copyfileobj(deleted, copy)
