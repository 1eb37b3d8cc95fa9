"""Finds the files and processes that a selection covers, from each file's first and last lines.

Every command that reads traces starts with a catalog. It puts all files on one *joined timeline*,
in wall time, where each process has a pid that no other has.
"""

import contextlib
import copy
import io
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from profd.errors import Error
from profd.events import Batch, Exit, Process, Vanished
from profd.text import local_time
from profd.trace import foreign, format
from profd.trace.folder import PARTIAL, open_trace
from profd.trace.format import Header, Manifest, Presence, TimedExit

log = logging.getLogger(__name__)

EARLIEST = -(2**63) + 1  # ns: the start of a window that has no --since
LATEST = 2**63 - 1  # ns: the end of a window that has no --until
_MAX_AFTER_EXIT = 2 * 10**9  # ns; a process with later events than this went on, as after an exec
_FIRST_SPARE_PID = 6_000_000  # for a process whose pid another has; above those of hosts and GPUs
_EXIT_MARK = re.compile(
    rb'^\{"ph":"i","name":"(?:exited","cat":"process|uncaught exception","cat":"exception)".*\}',
    re.MULTILINE,
)
_C = TypeVar("_C", bound="Catalog")


@dataclass(frozen=True)
class Input:
    """A file that may be a trace, and the way to open it: directly, or through the daemon."""

    name: str
    open: Callable[[], BinaryIO]
    required: bool = True  # False if a search found it, so it may be no trace, or gone by now

    @classmethod
    def of_path(cls, path: Path, required: bool = True) -> "Input":
        return cls(str(path), partial(open_trace, path.absolute()), required)

    def fail(self, error: OSError | Error) -> None:
        """Raises Error if the user named this file, and otherwise only warns."""
        reason = f"{self.name}: {error.strerror}" if isinstance(error, OSError) else str(error)
        if self.required:
            raise Error(reason) from None
        log.warning("skipped a file: %s", reason)


@dataclass(frozen=True)
class Selection:
    """What the user's filters ask for. An empty set admits all. Times are ns of wall time."""

    since: int = EARLIEST
    until: int = LATEST
    pids: frozenset[int] = frozenset()
    ranks: frozenset[int] = frozenset()
    jobs: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()
    programs: bool = True  # False leaves only the counters of hosts and GPUs

    @property
    def names_programs(self) -> bool:
        """Whether it picks particular programs."""
        return bool(self.pids or self.ranks or self.jobs)

    def admits(self, process: Process) -> bool:
        if process.is_program and not self.programs:
            return False
        filters: list[tuple[frozenset[object], object]] = [(self.hosts, process.host)]
        if process.is_program:
            filters += (
                (self.pids, process.pid),
                (self.ranks, process.rank),
                (self.jobs, process.job),
            )
        return all(not wanted or value in wanted for wanted, value in filters)


@dataclass
class TraceFile:
    """A trace file, and its place on the joined timeline."""

    source: Input
    header: Header
    manifest: Manifest
    base: int  # the wall time of its ts 0 on the joined timeline, in ns
    pids: dict[int, int]  # each selected process's pid in the file -> its pid on the timeline
    has_detail: bool = True  # False if the trace is gone; `source` is then its summary
    exits_in_marks: dict[int, Exit] | None = None  # None until they have been read
    warnings: list[str] = field(default_factory=list)  # about what could not be read of it

    @property
    def id(self) -> str:
        return self.header.profd.id

    @property
    def shift(self) -> int:
        """What to add to its monotonic times, for the joined timeline."""
        return self.base - self.header.profd.monotonic_ns

    def warn(self, message: str) -> None:
        log.warning("%s", message)
        self.warnings.append(message)

    @property
    def is_partial(self) -> bool:
        return self.source.name.endswith(PARTIAL)

    @property
    def opened(self) -> int:
        """When the file was begun, in wall time."""
        return self.base + self.header.profd.opened_ns

    @property
    def clock(self) -> tuple[str, str]:
        """Files with the same value share a monotonic clock."""
        return self.header.profd.host, self.header.profd.boot

    def presence(self, pid: int) -> Presence:
        """A process's part in this file, in wall time. `pid` is the one in the file."""
        part = self.manifest.presence[pid]
        return msgspec.structs.replace(
            part, first=self.base + part.first, last=self.base + part.last
        )

    def span(self) -> tuple[int, int]:
        """The wall times of its first and last events."""
        first, last = self.manifest.span()
        return self.base + first, self.base + last

    def read_exits_in_marks(self) -> dict[int, Exit]:
        """The exits in a file that has none in its manifest, as the first release wrote them."""
        if self.exits_in_marks is None:
            self.exits_in_marks = {}
            with contextlib.suppress(OSError, Error, ValueError), self.source.open() as trace:
                for _, text, _ in format.chunks(trace):
                    for mark in map(msgspec.json.decode, _EXIT_MARK.findall(text)):
                        args = mark["args"]
                        code = args.get("code", 1 if "error" in args else None)
                        exit = Exit(code, args.get("signal"), args.get("error"))
                        self.exits_in_marks[mark["pid"]] = exit
        return self.exits_in_marks


@lru_cache(maxsize=2)  # enough for `diff`; a whole folder's traces would not fit in memory
def _converted(source: Input) -> foreign.Converted:
    with source.open() as file:
        return foreign.convert(file, source.name)


@dataclass(frozen=True)
class _OpenInFormat1:
    """Opens another tool's trace as if profd had written it."""

    source: Input

    def __call__(self) -> BinaryIO:
        return io.BytesIO(_converted(self.source).in_format_1())


def in_format_1(source: Input) -> Input:
    """Wraps another tool's trace, so that opening it gives profd's format."""
    return replace(source, open=_OpenInFormat1(source))


def foreign_batches(source: Input) -> list[Batch] | None:
    """Returns a converted trace's batches, or None for profd's. Raises Error or OSError."""
    opener = source.open
    return _converted(opener.source).batches if isinstance(opener, _OpenInFormat1) else None


def _read_ends(file: BinaryIO, name: str) -> tuple[Header, Manifest, list[str]]:
    """Returns a header, a manifest and warnings. A file with no end line is read whole."""
    header, manifest = format.read_header(file, name), format.read_end(file)
    if manifest and manifest.presence:
        return header, manifest, []
    is_cut = not manifest and not name.endswith(PARTIAL)
    manifest = Manifest()
    for _, _, chunk in format.chunks(file):
        manifest.add(chunk)
    return header, manifest, [f"{name} is cut short; reading what is whole"] * is_cut


def inspect(source: Input) -> TraceFile | None:
    """Reads a trace's header and manifest. If that fails, it does what `source.fail` does."""
    try:
        with source.open() as file:
            own = _read_ends(file, source.name) if format.has_header(file) else None
        if own:
            header, manifest, warnings = own
            found = TraceFile(source, header, manifest, header.base, {})
        else:
            header, manifest, _, warnings = _converted(source)
            found = TraceFile(in_format_1(source), header, manifest, header.base, {}, True, {})
    except (OSError, Error) as error:
        source.fail(error)
        return None
    for message in warnings:
        found.warn(message)
    return found


def _align_clocks(files: list[TraceFile]) -> None:
    """Places all files of one boot by the newest one's wall clock, in case the clock was set."""
    offsets = {}
    for file in sorted(files, key=lambda f: f.header.profd.monotonic_ns + f.header.profd.opened_ns):
        offsets[file.clock] = file.header.base - file.header.profd.monotonic_ns
    for file in files:
        if file.header.profd.boot:
            file.base = file.header.profd.monotonic_ns + offsets[file.clock]


class Catalog:
    """The selected files, in the order in which they were begun, and the selected processes."""

    def __init__(
        self,
        files: Iterable[TraceFile],
        selection: Selection,
        where: str = "",
        names: Sequence[str] = (),
    ) -> None:
        self.names = names  # the TRACEs that were given, for a command that reads them again
        self._all_files, self._where, self.selection = list(files), where, selection
        self._whole: frozenset[str] = frozenset()  # the ids of files that the window does not cut
        _align_clocks(self._all_files)
        self._choose()

    def reselect(self, selection: Selection, offsets: dict[str, int]) -> None:
        """Selects anew, after adding `offsets`, in ns, to the times of the hosts that it names."""
        self.selection = selection
        for file in self._all_files:
            file.base += offsets.get(file.header.profd.host, 0)
            file.pids = {}
        self._choose()

    def with_whole(self: _C, ids: frozenset[str]) -> _C:
        """Returns a catalog that also has these files, as if they were within the window."""
        return self._copy(self._all_files, ids)

    def with_only(self: _C, test: Callable[[TraceFile], bool]) -> _C:
        return self._copy(filter(test, self._all_files), self._whole)

    def with_files(self: _C, files: list[TraceFile]) -> _C:
        """Returns a catalog of some of these files, in which each process keeps its pid."""
        other = copy.copy(self)
        other.files = files
        return other

    def _copy(self: _C, files: Iterable[TraceFile], whole: frozenset[str]) -> _C:
        other = copy.copy(self)
        other._all_files, other._whole = [replace(file, pids={}) for file in files], whole
        other._choose()
        return other

    def _choose(self) -> None:
        selection = self.selection
        for cached in "has_many_hosts", "commands":
            self.__dict__.pop(cached, None)
        files = sorted(self._all_files, key=lambda file: file.opened)
        self.processes: dict[int, Process] = {}  # by their pid on the joined timeline
        self.presence: dict[int, Presence] = {}
        self.last_files: dict[int, TraceFile] = {}
        self.exits: dict[int, Exit] = {}  # of those that ended within the window
        self._exit_times: dict[int, int] = {}
        self.own_pids: dict[int, int] = {}  # the pid on the timeline -> the pid on its host
        self._pids: dict[tuple[object, ...], int] = {}

        # Programs come first, because they set the span in which the host's counters matter.
        for file in files:
            is_whole = file.id in self._whole
            window = (EARLIEST, LATEST) if is_whole else (selection.since, selection.until)
            self._select(file, *window, programs=True)
        self._join_parents()
        self.counters_from, self.counters_to = selection.since, selection.until
        if selection.names_programs:
            files = [file for file in files if file.pids]
            if files:
                parts = self.presence.values()
                self.counters_from = max(selection.since, min(part.first for part in parts))
                self.counters_to = min(selection.until, max(part.last for part in parts))
        for file in files:
            self._select(file, self.counters_from, self.counters_to, programs=False)
        self.files = [file for file in files if file.pids]
        # Ranges that began long before are clipped: viewers lose precision on a longer timeline.
        self.since = max(selection.since, min((file.base for file in self.files), default=0))

    def describe_deleted(self) -> str | None:
        """Says of which part of the selection only summaries are left, if of any."""
        spans = [file.span() for file in self.files if not file.has_detail]
        if not spans:
            return None
        first = max(min(span[0] for span in spans), self.selection.since)
        last = min(max(span[1] for span in spans), self.selection.until)
        span = f"from {local_time(first / 1e9)} to {local_time(last / 1e9)}"
        return f"the traces {span} have been deleted"

    @cached_property
    def has_many_hosts(self) -> bool:
        return len({process.host for process in self.processes.values()} - {""}) > 1

    @cached_property
    def commands(self) -> dict[str, list[TimedExit]]:
        """By job, how the commands of `profctl run` ended within the window, in wall time."""
        found: dict[str, list[TimedExit]] = {}
        for file in self._all_files:
            for job, exit in file.manifest.commands:
                if self.selection.since <= (at := file.base + exit.at) <= self.selection.until:
                    found.setdefault(job, []).append(TimedExit(at, exit.how))
        return found

    def explain_emptiness(self) -> str:
        """The message for a catalog that has no files."""
        if not self._all_files:
            return f"no traces in {self._where}; record some with `profctl run -- CMD`"
        return f"nothing in {self._where} matches; `profctl list` shows the jobs and their times"

    def _select(self, file: TraceFile, since: int, until: int, programs: bool) -> None:
        """Adds the file's programs, or else its host and GPUs, that are in the window."""
        for pid, process in file.manifest.processes.items():
            if process.is_program != programs or not self.selection.admits(process):
                continue
            if pid not in file.manifest.presence:  # named in an export that was cut short
                continue
            part = file.presence(pid)
            # A counter holds its value to the end of its file.
            if part.first > until or (part.last if programs else file.span()[1]) < since:
                continue
            joined = file.pids[pid] = self._joined_pid(process)
            is_new = joined not in self.processes
            self.processes[joined] = msgspec.structs.replace(process, pid=joined)
            self.own_pids[joined], self.last_files[joined] = pid, file
            exit = file.manifest.exits.get(pid)
            if (
                exit
                and exit.how.vanished
                and not is_new
                and part.last - part.first < _MAX_AFTER_EXIT
            ):
                # This only says that it has gone, and may have been written long afterwards.
                part.first = part.last = self.presence[joined].last
            self.presence.setdefault(joined, Presence(part.first, part.last)).add(part)
            if exit and file.base + exit.at <= until:
                self._note_exit(joined, exit.how, file.base + exit.at)
            if self.presence[joined].last > self._exit_times.get(joined, LATEST) + _MAX_AFTER_EXIT:
                self.exits.pop(joined, None)

    def _join_parents(self) -> None:
        """Makes each `parent` a pid on the joined timeline, or None if that one is not selected."""
        holders: dict[tuple[str, int], list[Process]] = {}  # of each host's pids, the newest first
        for process in sorted(self.processes.values(), key=lambda each: -(each.started or 0)):
            holders.setdefault((process.host, self.own_pids[process.pid]), []).append(process)
        for pid, child in self.processes.items():
            if child.parent is not None:
                candidates = holders.get((child.host, child.parent), [])
                born = child.started or LATEST
                parent = next(
                    (each.pid for each in candidates if (each.started or 0) <= born), None
                )
                self.processes[pid] = msgspec.structs.replace(child, parent=parent)

    def _note_exit(self, pid: int, exit: Exit, at: int) -> None:
        earlier = self.exits.get(pid)
        if not (exit.vanished is Vanished.DAEMON_AWAY and earlier and earlier.vanished):
            self.exits[pid] = exit
        self._exit_times[pid] = at

    def _joined_pid(self, process: Process) -> int:
        """The process's own pid, unless one on another host or at another time has it."""
        born = process.started or (process.command, process.rank)  # other tools give no start time
        key = (process.uuid,) if process.uuid else (process.host, process.pid, born)
        if key not in self._pids:
            pid = process.pid
            while pid in self.processes:
                pid = max(pid + 1, _FIRST_SPARE_PID + len(self._pids))
            self._pids[key] = pid
        return self._pids[key]
