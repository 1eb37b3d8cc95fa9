"""The daemon's child process that writes summaries, so that DuckDB never runs in the daemon.

    python -m profd.summaries.writer DAEMON_FOLDER

It reads pickled jobs from stdin, answers each on stdout, and ends when stdin closes. Each summary
gets its name only when it is whole and on the disk, so the process can be killed at any moment.
"""

import contextlib
import errno
import logging
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb

from profd.errors import Error
from profd.summaries.building.options import Options
from profd.summaries.compaction import compact
from profd.summaries.file import NewerFormatError, StoredSummary
from profd.summaries.jobs import Compact, Job, Reply, Store, Summarize
from profd.summaries.of_trace import summarize_trace
from profd.summaries.parquet import to_parquet
from profd.trace import database, folder
from profd.trace.catalog import Input, inspect
from profd.trace.writer import sync_path

_NICENESS = 10  # at 19 it would get too little time to keep up, beside jobs that use every core
_SCRATCH_PREFIX = ".scratch-"  # in the daemon's folder, since the service cannot write to /tmp
_MAX_COMPRESSION = 20  # about the most by which gzip shrinks a trace
_MAX_CLOCK_DRIFT = 10**8  # ns


def _publish(data: bytes, path: Path, modified: float, scratch: Path) -> Reply:
    """Puts a summary in place atomically, readable by whoever may read the owner's folder."""
    draft = scratch / "summary"
    draft.write_bytes(data)
    status = path.parent.stat()
    with contextlib.suppress(OSError):  # the group can still read it through the socket
        os.chown(draft, -1, status.st_gid)
    draft.chmod(status.st_mode & (0o640 if draft.stat().st_gid == status.st_gid else 0o600))
    os.utime(draft, (modified, modified))  # retention goes by this
    sync_path(draft)
    draft.rename(path)
    sync_path(path.parent)
    return Reply(written=path)


def _summarize(job: Summarize, scratch: Path) -> Reply:
    status = job.trace.stat()
    unpacked_size = status.st_size * (_MAX_COMPRESSION if job.trace.suffix == ".gz" else 1)
    if shutil.disk_usage(scratch).free < unpacked_size:  # filling the disk would lose new events
        return Reply(problem=os.strerror(errno.ENOSPC))
    try:
        file = inspect(Input.of_path(job.trace))
        assert file
        data = summarize_trace(file, Options(), scratch)
    except database.NoRoomError as error:
        return Reply(problem=error.reason)
    except Error as error:
        return Reply(problem=str(error), unusable=job.trace)
    return _publish(data, Path(folder.summary_name(str(job.trace))), status.st_mtime, scratch)


def _share_a_clock(*summaries: StoredSummary) -> bool:
    """Whether two summaries are from one boot of one host.

    Where the boot is not known, a reboot shows as another offset from the wall clock.
    """
    one, other = (each.index.traces[0].as_file(each.source, False) for each in summaries)
    is_one_boot = bool(one.header.profd.boot) or abs(one.shift - other.shift) < _MAX_CLOCK_DRIFT
    return one.clock == other.clock and is_one_boot


def _compact(job: Compact, scratch: Path) -> Reply:
    summaries: list[tuple[StoredSummary, bytes]] = []
    paths = []
    for path in job.summaries:
        try:
            summary = StoredSummary.of(Input.of_path(path))
            data = summary.read()
        except NewerFormatError as error:
            return Reply(problem=str(error), unusable=path)
        except Error as error:
            path.unlink()  # it is made anew, if its trace is still there
            return Reply(problem=f"{error}, and was deleted", deleted=path)
        if not summaries or _share_a_clock(summary, summaries[0][0]):
            summaries.append((summary, data))
            paths.append(path)
    name = folder.compacted_name([path.name for path in paths])
    modified = max(path.stat().st_mtime for path in paths)
    return _publish(compact(summaries, scratch), paths[0].with_name(name), modified, scratch)


def do(job: Job, connection: duckdb.DuckDBPyConnection, daemon_folder: Path) -> Reply:
    """Does one job. `connection` is reused, since opening one costs as much as a small job."""
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=daemon_folder) as name:
            scratch = Path(name)
            if isinstance(job, Store):
                data = to_parquet(connection, scratch, job.summary)
                return _publish(data, job.path, job.modified, scratch)
            return (
                _summarize(job, scratch) if isinstance(job, Summarize) else _compact(job, scratch)
            )
    except OSError as error:
        return Reply(problem=error.strerror, is_missing=error.errno == errno.ENOENT)
    except duckdb.IOException as error:
        reasons = (each for each in map(os.strerror, errno.errorcode) if each in str(error))
        return Reply(problem=max(reasons, key=len, default=str(error)))


def main() -> None:
    os.nice(_NICENESS)
    logging.disable()  # a trace's warnings are kept in its summary, for whoever reads that
    daemon_folder = Path(sys.argv[1])
    for left_over in daemon_folder.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(left_over, ignore_errors=True)
    connection = database.connect(None, max_threads=1)
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):  # no more daemon
        while True:
            reply = do(pickle.load(sys.stdin.buffer), connection, daemon_folder)
            os.write(sys.stdout.fileno(), pickle.dumps(reply))


if __name__ == "__main__":
    main()
