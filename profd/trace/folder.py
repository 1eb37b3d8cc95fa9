"""The layout of output_dir: the names of folders and files, their locks, and retention.

output_dir/HOST-DAEMON/OWNER/FILE_NAME-HOST-START-END-ID.json.gz                a trace
                                                       ID.summary.parquet        its summary
                                                       ID.compacted.summary.parquet   that of many
"""

import bisect
import contextlib
import fcntl
import itertools
import os
import re
import stat
import struct
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from profd.trace.format import read_header
from profd.trace.writer import TraceWriter

PARTIAL = ".partial"  # the suffix of a file that is being written
SUMMARY = ".summary.parquet"  # the suffix of every summary
COMPACTED = f".compacted{SUMMARY}"  # and of one that covers several traces
LOCK = "lock"  # the file in a daemon's folder that it keeps locked
OWNED = "[!.]*/*"  # matches owners' files, and skips scratch folders, which vanish at any time
MAX_FILES = 100_000  # traces that retention keeps, however small they are
KEPT_SHARE = 0.25  # of max_total_size, for the traces around findings
HOUR_LENGTH = len("20260301T14")  # of the part of a time in a name that gives its hour
_TIME = r"\d{8}T\d{6}\.\d{3}Z"
_STEM = rf"(.+)-{_TIME}-{_TIME}-[0-9a-f]{{4}}"
_FINISHED = re.compile(rf"{_STEM}\.json(\.gz)?")
_STORED_SUMMARY = re.compile(rf"{_STEM}(\.compacted)?{re.escape(SUMMARY)}")


def host_name() -> str:
    """This host's name, made safe for use in a file's name."""
    return re.sub(r"[^\w.-]", "_", os.uname().nodename, flags=re.ASCII) or "host"


def private_stem() -> str:
    """How the folders of this host's private daemons, which `profctl run` starts, are named."""
    return f"{host_name()}-run"


def private_folders(output_dir: Path) -> list[Path]:
    pattern = re.compile(re.escape(private_stem()) + r"(-\d+)?")
    return [path for path in output_dir.glob("*") if pattern.fullmatch(path.name)]


def claim(output_dir: Path, stem: str) -> tuple[Path, int]:
    """Locks the first folder with this stem that no other daemon has locked.

    Returns the folder, and a descriptor that holds the lock for as long as it is open.
    """
    for number in itertools.count():
        folder = output_dir / (f"{stem}-{number}" if number else stem)
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(lock)
            continue
        except OSError:
            pass  # some network file systems have no locks
        break
    return folder, lock


def is_claimed(folder: Path) -> bool:
    """Tests the lock without taking it, which could turn a starting daemon away."""
    try:
        with (folder / LOCK).open("rb") as lock:
            holder = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack("h30x", fcntl.F_WRLCK))
    except OSError:
        return True
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


def abandoned_folders(own: Path) -> list[Path]:
    """The folders of this user's stopped daemons on this host, as after a change of socket."""
    pattern = re.compile(re.escape(host_name()) + r"-[0-9a-f]{8}(-\d+)?")
    others = (path for path in own.parent.glob("*") if path != own and pattern.fullmatch(path.name))
    return [path for path in others if path.stat().st_uid == os.geteuid() and not is_claimed(path)]


def format_time(wall_ns: int) -> str:
    seconds, milliseconds = divmod(wall_ns // 10**6, 1000)
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds)) + f".{milliseconds:03d}Z"


def _parse_time(stamp: str) -> float:
    return datetime.strptime(stamp, "%Y%m%dT%H%M%S.%f%z").timestamp()


def partial_name(file_name: str, header_id: str) -> str:
    return f"{file_name}-{host_name()}-{header_id}{PARTIAL}"


def final_path(writer: TraceWriter) -> Path:
    """The name for a finished file, which has the span of its events."""
    stem = writer.path.name.removesuffix(PARTIAL).rpartition("-")[0]
    first, last = (writer.header.base + at for at in writer.manifest.span())
    suffix = ".json.gz" if writer.compress else ".json"
    span = f"{format_time(first)}-{format_time(last + 999_999)}"  # the end is rounded up
    return writer.path.with_name(f"{stem}-{span}-{writer.header.profd.id[:4]}{suffix}")


def open_trace(path: Path) -> BinaryIO:
    """Opens a trace, even a partial one that has been finished and renamed since it was listed."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        if path.suffix == PARTIAL:
            for final in path.parent.glob(f"*Z-{path.stem.rpartition('-')[2][:4]}.json*"):
                with final.open("rb") as file:
                    if path.stem.endswith(read_header(file, final).profd.id):
                        return final.open("rb")
        raise


def is_summary(name: str) -> bool:
    return name.endswith(SUMMARY)


def summary_name(trace: str) -> str:
    """The name or path of a trace's own summary."""
    return trace.removesuffix(".gz").removesuffix(".json") + SUMMARY


def compacted_name(summaries: list[str]) -> str:
    """The name for the summary that is made of these, which are in order."""
    stem, *_, id = summaries[0].removesuffix(SUMMARY).rsplit("-", 3)
    span = f"{min(map(start_of, summaries))}-{max(map(end_of, summaries))}"
    return f"{stem}-{span}-{id}{COMPACTED}"


class StoredFile(NamedTuple):
    """A finished trace or a summary on disk. These sort by age."""

    modified: float  # for a summary, when its last trace was
    size: int
    path: Path
    owner: str  # the name of its folder: uid-N, or uid-N-in-CONTAINER
    is_kept: bool = False  # it is a trace around a finding

    @classmethod
    def at(cls, path: Path) -> "StoredFile":
        status = path.lstat()
        is_kept = bool(status.st_mode & stat.S_ISVTX)
        return cls(status.st_mtime, status.st_size, path, path.parent.name, is_kept)


def keep(trace: Path) -> StoredFile:
    """Flags a trace with the sticky bit, which outlasts the daemon and means nothing to Linux."""
    trace.chmod(trace.stat().st_mode | stat.S_ISVTX)
    return StoredFile.at(trace)


def span_of(path: str | Path) -> tuple[float, float]:
    """The span of a finished trace or a summary, from its name, in seconds of wall time."""
    first, last = re.findall(_TIME, str(path))[-2:]
    return _parse_time(first), _parse_time(last)


def start_of(name: str) -> str:
    """The same span's start, as text that sorts by time. This is far quicker."""
    return name.rsplit("-", 3)[1]


def end_of(name: str) -> str:
    return name.rsplit("-", 3)[2]


def stored_files(daemon_folders: Iterable[Path]) -> list[StoredFile]:
    """The finished traces, and the summaries."""
    files = []
    for path in itertools.chain.from_iterable(each.glob(OWNED) for each in daemon_folders):
        if is_finished_trace(path.name) or is_stored_summary(path.name):
            with contextlib.suppress(OSError):
                files.append(StoredFile.at(path))
    return files


def is_finished_trace(name: str) -> bool:
    return _FINISHED.fullmatch(name) is not None


def is_stored_summary(name: str) -> bool:
    """Whether it is named as a daemon names them."""
    return _STORED_SUMMARY.fullmatch(name) is not None


def _owners_by_usage(amounts: Counter[str]) -> list[str]:
    """The owners of the user who uses the most, largest first.

    Users are compared, not owners, so that starting containers gets no one a larger share.
    """
    by_user: Counter[str] = Counter()
    for owner, amount in amounts.items():
        by_user[owner.partition("-in-")[0]] += amount
    ((user, _),) = by_user.most_common(1)
    return [owner for owner, _ in amounts.most_common() if owner.partition("-in-")[0] == user]


def _is_compacted(summary: StoredFile) -> bool:
    return summary.path.name.endswith(COMPACTED)


def _kept_within(traces: list[StoredFile], room: float) -> set[StoredFile]:
    """Of the traces around findings, each owner's newest that fit in an equal part of `room`."""
    flagged = sorted((each for each in traces if each.is_kept), reverse=True)
    owners = len({each.owner for each in flagged})
    sizes: Counter[str] = Counter()
    kept = set()
    for trace in flagged:
        sizes[trace.owner] += trace.size
        if sizes[trace.owner] <= room / owners:
            kept.add(trace)
    return kept


def _detail_first(
    traces: list[StoredFile], summaries: list[StoredFile], kept: set[StoredFile]
) -> tuple[list[StoredFile], list[StoredFile]]:
    """Returns the detail, and the other summaries with the `kept` traces, in the order they go.

    A summary that has been compacted is detail too. It goes after the last trace of that hour.
    """
    compacted: defaultdict[Path, list[tuple[str, str, float]]] = defaultdict(list)
    for each in sorted(filter(_is_compacted, summaries), key=lambda each: end_of(each.path.name)):
        compacted[each.path.parent].append(
            (end_of(each.path.name), start_of(each.path.name), each.modified)
        )
    detail, others = [(trace.modified, 0, trace) for trace in traces if trace not in kept], [*kept]
    for each in summaries:
        spans, name = compacted[each.path.parent], each.path.name
        at = bisect.bisect_left(spans, (end_of(name),))
        if not _is_compacted(each) and at < len(spans) and spans[at][1] <= start_of(name):
            detail.append((spans[at][2], 1, each))
        else:
            others.append(each)
    return [file for *_, file in sorted(detail)], sorted(others)


def expired(
    traces: list[StoredFile],
    summaries: list[StoredFile],
    max_total_size: int,
    max_age: float,
    keep: Collection[Path],
) -> list[StoredFile]:
    """Chooses the files to delete.

    First come those past `max_age`. Then, until the rest fit, whichever owner has the most gives up
    their oldest detail, or with none left, their oldest summary or trace around a finding. The
    paths in `keep` are deleted only for their age.
    """
    oldest_kept = time.time() - max_age
    to_delete = [file for file in (*traces, *summaries) if file.modified < oldest_kept]
    traces, summaries = (
        [f for f in files if f.modified >= oldest_kept] for files in (traces, summaries)
    )
    sizes: Counter[str] = Counter()
    for file in (*traces, *summaries):
        sizes[file.owner] += file.size
    counts = Counter(trace.owner for trace in traces)
    if sizes.total() <= max_total_size and counts.total() <= MAX_FILES:
        return to_delete

    kept_size = sum(file.size for file in (*traces, *summaries) if file.path in keep)
    # If nothing would make those fit, they are no reason to delete a summary.
    summaries_limit = max_total_size + (kept_size if kept_size > max_total_size else 0)
    remaining: defaultdict[str, deque[tuple[StoredFile, int]]] = defaultdict(deque)
    in_order = _detail_first(traces, summaries, _kept_within(traces, KEPT_SHARE * max_total_size))
    for files, limit in zip(in_order, (0, summaries_limit), strict=True):
        for file in files:
            if file.path not in keep:
                remaining[file.owner].append((file, limit))  # it goes only above that total size

    while (is_too_big := sizes.total() > max_total_size) or counts.total() > MAX_FILES:
        owners = _owners_by_usage(sizes if is_too_big else counts)
        owner = next(
            (o for o in owners if remaining[o] and sizes.total() > remaining[o][0][1]), None
        )
        if owner is None:
            break  # only protected files are left, and other users must not pay for them
        file, _ = remaining[owner].popleft()
        to_delete.append(file)
        sizes[owner] -= file.size
        counts[owner] -= not is_summary(file.path.name)
    return to_delete
