"""Writes a trace file by whole chunks, and repairs one whose writer was killed."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from profd.errors import Error
from profd.trace import format
from profd.trace.format import Header, Manifest


class TraceWriter:
    """After each append the file is a complete trace. The next append overwrites its end lines."""

    def __init__(self, path: Path, header: Header, compress: bool, mode: int = 0o600) -> None:
        self.path, self.header, self.compress = path, header, compress
        self.manifest = Manifest()
        self.text_size = 0  # before compression
        self._committed = 0  # the offset at which the last whole chunk ends
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, mode)

    @classmethod
    def resume(cls, path: Path) -> "TraceWriter | None":
        """Reopens a file after its last whole chunk. Returns None if it has none."""
        with path.open("rb") as file:
            try:
                header = format.read_header(file, path)
            except Error:
                return None
            manifest, committed = Manifest(), 0
            compressed = format.is_compressed(file)
            for end, text, chunk in format.chunks(file):
                if not compressed and not format.is_json(text, has_header=not committed):
                    break  # without gzip's checksum, this is the only sign of damage
                committed = end
                manifest.add(chunk)
            if not committed:
                return None
            writer = cls(path, header, compressed)
        writer.manifest, writer._committed = manifest, committed
        return writer

    @property
    def is_empty(self) -> bool:
        return not self._committed

    def append(self, parts: list[bytes], manifest: Manifest) -> None:
        """Writes one chunk: the recorder's commit point. On OSError the file is unchanged."""
        header = b"" if self._committed else self.header.line()
        text = b"".join([header, *parts, manifest.commit_line()])
        chunk = format.pack(text, self.compress)
        ending = format.pack(Manifest().end_lines(), self.compress)
        try:
            self._write_end(chunk + ending)
        except OSError:
            with contextlib.suppress(OSError):
                self._write_end(ending if self._committed else b"")
            raise
        self._committed += len(chunk)
        self.text_size += len(text)
        self.manifest.add(manifest)

    def finish(self, final: Path) -> None:
        self.write_manifest()
        self.publish(final)

    def write_manifest(self) -> None:
        """Ends the file with the manifest of all its chunks. Nothing may be appended after it."""
        try:
            self._write_end(format.pack(self.manifest.end_lines(), self.compress))
        except OSError:  # the disk is full, but an empty manifest has fitted before
            self._write_end(format.pack(Manifest().end_lines(), self.compress))

    def publish(self, final: Path) -> None:
        """Waits until the file is on the disk, then renames it to `final`, and closes it.

        In the other order, a power cut could leave part of it under that name.
        """
        _fsync(self.descriptor)
        try:
            self.path.rename(final)
        except FileNotFoundError:
            copy_from(self.descriptor, self.path)
            sync_path(self.path)
            self.path.rename(final)
        with contextlib.suppress(OSError):  # we may be unable to read the folder
            sync_path(final.parent)
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        self.close()

    def _write_end(self, data: bytes) -> None:
        """Replaces all that follows the last whole chunk."""
        offset, rest = self._committed, memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]
        os.ftruncate(self.descriptor, offset)


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems do not support fsync.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def sync_path(path: Path) -> None:
    """Waits until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        _fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_from(descriptor: int, path: Path) -> None:
    """Restores a file that someone deleted, from a descriptor that is still open on it."""
    mode = os.fstat(descriptor).st_mode & 0o777
    os.lseek(descriptor, 0, os.SEEK_SET)
    with (
        open(descriptor, "rb", closefd=False) as deleted,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as copy,
    ):
        shutil.copyfileobj(deleted, copy)
