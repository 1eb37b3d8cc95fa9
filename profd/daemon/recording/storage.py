"""The daemon's folder of traces and summaries.

It creates and finishes files, repairs those that a killed daemon left, and deletes old ones.
profd/trace/folder.py defines the folder's layout and the retention rules.
"""

import contextlib
import errno
import hashlib
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from profd import wall_clock
from profd.config import Config
from profd.daemon.ingest.shared_memory.known_rings import RINGS_FILE
from profd.daemon.peers import Owner
from profd.daemon.processes import boot_id
from profd.daemon.recording.disk_sync import DiskSync
from profd.daemon.recording.interruption import note_interruption
from profd.daemon.recording.summarizer import Summarizer
from profd.errors import Error
from profd.trace import folder
from profd.trace.folder import StoredFile
from profd.trace.format import Header, read_end
from profd.trace.writer import TraceWriter, copy_from

log = logging.getLogger(__name__)

SYNC_PERIOD = 5.0  # seconds; about the most that a power cut loses
# A file's times count from this long before it was opened. Perfetto drops events from before that
# base, and loses precision for those 100 days after it.
_MAX_EVENT_AGE_NS = 7 * 86400 * 10**9
_MAX_KEPT_SPANS = 64  # of the spans given to `keep_traces`; each new trace is checked against them


class FileAccess(Protocol):
    """Who may read the traces. The server's Access decides this."""

    system: bool
    admin_gid: int | None


class Storage:
    """Owned by the recorder thread. The event loop may read its attributes and list its traces."""

    def __init__(self, config: Config, access: FileAccess, private: bool, must_work: bool) -> None:
        """If the folder cannot be written, raises Error if `must_work`, or else only logs it."""
        # Oldest first. These three are replaced, never changed.
        self.traces: list[StoredFile] = []
        self.summaries: list[StoredFile] = []
        self.by_path: dict[str, StoredFile] = {}
        self.free_bytes: int | None = None
        self.is_private = private
        self._access = access
        socket_hash = hashlib.sha256(os.fsencode(config.socket)).hexdigest()[:8]
        stem = folder.private_stem() if private else f"{folder.host_name()}-{socket_hash}"
        self.path = config.output_dir / stem
        self.disk_sync = DiskSync()
        self._next_sync = 0.0
        # Each is an owner's folder, a start and an end, with the times as file names have them.
        self._kept_spans: deque[tuple[str, str, str]] = deque(maxlen=_MAX_KEPT_SPANS)
        self._lock: int | None = None
        try:
            self._claim(stem)
        except OSError as error:
            problem = (
                f"cannot write traces to {config.output_dir}: {error.strerror}. "
                "Set output_dir to a folder that the daemon's user can write"
            )
            if must_work and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise Error(problem) from None
            log.error("%s", problem)
        self.summarizer = Summarizer(self.path, config.max_total_size)

    @property
    def total_size(self) -> int:
        return sum(file.size for file in self.by_path.values())

    def traces_of(self, owner: Owner | None) -> list[StoredFile]:
        """Returns the finished traces of one owner, or of all."""
        return [trace for trace in self.traces if not owner or trace.owner == owner.folder]

    def summaries_of(self, owner: Owner | None) -> list[StoredFile]:
        return [each for each in self.summaries if not owner or each.owner == owner.folder]

    def _set_files(self, by_path: dict[str, StoredFile]) -> None:
        files = sorted(by_path.values())
        self.traces = [file for file in files if not folder.is_summary(file.path.name)]
        self.summaries = [file for file in files if folder.is_summary(file.path.name)]
        self.by_path = by_path

    def _claim(self, stem: str) -> None:
        self.path, lock = folder.claim(self.path.parent, stem)
        if self._lock is not None:
            os.close(self._lock)  # of the folder that was deleted
        self._lock = lock
        self.path.chmod(0o755 if self._access.system else 0o700)

    def is_unreachable(self) -> bool:
        """Whether the folder was deleted, and systemd's sandbox forbids creating it again."""
        if self._lock is not None and not os.access(self.path, os.F_OK):
            try:
                self._claim(self.path.name)
            except OSError as error:
                return error.errno == errno.EROFS
        return False

    def restore(self, name: str, descriptor: int) -> None:
        """Copies back a partial file that was deleted while open. Closes the descriptor."""
        try:
            path = self.path / name
            self._make_folder(path.parent)
            copy_from(descriptor, path)
        except OSError as error:
            log.error("cannot restore %s: %s", name, error.strerror)
        finally:
            os.close(descriptor)

    def unfinished(self) -> list[TraceWriter]:
        """Reopens the files that a killed daemon was writing, each up to its last commit."""
        writers = []
        for path in sorted(self.path.glob(folder.OWNED + folder.PARTIAL)):
            try:
                if writer := TraceWriter.resume(path):
                    writers.append(writer)
                else:
                    path.unlink()
            except OSError as error:
                log.warning("cannot repair %s: %s", path, error.strerror)
        return writers

    def repair(self, writers: list[TraceWriter]) -> None:
        for writer in writers:
            try:
                with writer.path.open("rb") as file:
                    manifest = read_end(file)
                if not (manifest and manifest.presence):  # else it lacks only its final name
                    with contextlib.suppress(OSError):  # a full disk must not keep it partial
                        note_interruption(writer)
                log.info("repaired %s", self.finish(writer))
            except OSError as error:
                log.warning("cannot repair %s: %s", writer.path, error.strerror)
                writer.close()
        self.disk_sync.when_done().result()

    def begin(self, owner: Owner, config: Config) -> TraceWriter:
        """Opens a new partial file for an owner. Raises OSError."""
        now = time.monotonic_ns()
        base = max(0, now - _MAX_EVENT_AGE_NS) // 10**9 * 10**9
        header = Header.new(
            base + wall_clock.offset_ns(),
            folder.host_name(),
            boot_id(),
            monotonic_ns=base,
            opened_ns=now - base,
            has_exits=True,
        )
        owner_folder = self._make_folder(self.path / owner.folder)
        path = owner_folder / folder.partial_name(config.file_name, header.profd.id)
        writer = TraceWriter(path, header, config.compress)
        self._share_with_admins(path, 0o640)
        return writer

    def finish(self, writer: TraceWriter) -> Path:
        """Ends a partial file, and returns the path that it will soon have. Raises OSError."""
        self._make_folder(writer.path.parent)
        path = folder.final_path(writer)
        writer.write_manifest()
        self.disk_sync.publish(writer, path)
        return path

    def list_published(self) -> bool:
        """Notes the files that other threads have named or deleted. Returns whether any were."""
        paths = self.disk_sync.take_published() + self.summarizer.take_changed_files()
        if paths:
            by_path = self.by_path.copy()
            for path in paths:
                by_path.pop(str(path), None)
                with contextlib.suppress(OSError):
                    by_path[str(path)] = self._flagged(StoredFile.at(path))
            self._set_files(by_path)
        return bool(paths)

    @property
    def seconds_until_sync(self) -> float:
        return self._next_sync - time.monotonic()

    def sync_open_files(self, writers: list[TraceWriter]) -> None:
        """Every few seconds, has what was written so far saved from a power cut. Never waits."""
        if writers and self.seconds_until_sync <= 0 and self.disk_sync.is_idle:
            self._next_sync = time.monotonic() + SYNC_PERIOD
            files = [writer.path for writer in writers]
            folders = {file.parent for file in files}
            self.disk_sync.sync([*files, *folders, self.path / RINGS_FILE, self.path])

    def _make_folder(self, path: Path) -> Path:
        if not path.is_dir():
            if not self.path.is_dir():
                self._claim(self.path.name)
            path.mkdir(0o700, exist_ok=True)
            self._share_with_admins(path, 0o750)
        return path

    def _share_with_admins(self, path: Path, mode: int) -> None:
        if self._access.admin_gid is not None:
            with contextlib.suppress(OSError):  # they can still read it through the socket
                os.chown(path, -1, self._access.admin_gid)
                path.chmod(mode)

    def rescan(self) -> None:
        """Lists the files that retention covers.

        Private daemons are short-lived, so each one looks after the folders of all of them.
        """
        with contextlib.suppress(OSError):
            if self.is_private:
                folders = folder.private_folders(self.path.parent)
            else:
                folders = [self.path, *folder.abandoned_folders(self.path)]
            self._set_files({str(file.path): file for file in folder.stored_files(folders)})

    def keep_traces(self, owner: Owner, spans: list[tuple[float, float]]) -> None:
        """Has retention spare the owner's traces of these Unix times, even those yet to come."""
        for since, until in spans:
            stamps = folder.format_time(int(since * 1e9)), folder.format_time(int(until * 1e9))
            self._kept_spans.append((owner.folder, *stamps))
        self._set_files(
            self.by_path | {str(f.path): self._flagged(f) for f in self.traces_of(owner)}
        )

    def _flagged(self, file: StoredFile) -> StoredFile:
        """Flags a trace as kept if it overlaps one of the spans given to `keep_traces`."""
        name = file.path.name
        if not file.is_kept and not folder.is_summary(name):
            first, last = folder.start_of(name), folder.end_of(name)
            if any(o == file.owner and first <= b and last >= a for o, a, b in self._kept_spans):
                with contextlib.suppress(OSError):
                    return folder.keep(file.path)
        return file

    def delete_expired(self, config: Config, keep: Collection[Path]) -> None:
        keep = {*keep, *(Path(folder.summary_name(str(trace))) for trace in keep)}
        self.summarizer.max_total_size = config.max_total_size
        limits = config.max_total_size, config.max_age
        if expired := {
            each.path for each in folder.expired(self.traces, self.summaries, *limits, keep)
        }:
            self.summarizer.note_expired(expired)
            for path in expired:
                with contextlib.suppress(OSError):
                    path.unlink()
                    if not self.summarizer.pending(path.parent.name):
                        path.parent.rmdir()  # if it was that owner's last
            self._set_files(
                {path: file for path, file in self.by_path.items() if file.path not in expired}
            )
        try:
            self.free_bytes = shutil.disk_usage(self.path).free
        except OSError:
            self.free_bytes = None
