"""Gives each trace its summary, and keeps the summaries compacted, without delaying the recorder.

The recorder thread only collects a trace's batches. One thread here then builds the summary, and
another hands it to the writer process. Whatever goes wrong, the summary is just dropped: the
schedule later finds its trace without one, and the writer makes it from the file.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from profd.daemon.recording.summary_writer import SummaryWriter
from profd.events import Batch
from profd.summaries.building.builder import BuiltSummary, SummaryBuilder
from profd.summaries.file import Covered
from profd.summaries.jobs import Compact, Job, Reply, Store, Summarize
from profd.summaries.schedule import Schedule
from profd.summaries.tables import Tables
from profd.trace import folder
from profd.trace.writer import TraceWriter

log = logging.getLogger(__name__)

MAX_COLLECTED_BYTES = 100 * 10**6  # in all the builders; a full trace of 128 MB takes 38 MB
_MAX_BUILT_BYTES = 50 * 10**6  # of the summaries that wait for the writer
_MAX_PENDING = 256  # summaries that wait to be built or written
_START_DELAY = 2.0  # seconds before the writer is started, so that a brief `profctl run` has none
_QUICK_TO_READ = 2 * 10**6  # bytes of trace that take less time to read than the writer to start
_MAX_WAIT = 5.0  # seconds, for a request or the daemon's exit
_SCHEDULE_PERIOD = 1.0  # seconds between scans of the folder, at least
_IDLE_PERIOD = 60.0  # seconds between scans of the folder, at most
_MAX_RETRY_DELAY = 60.0  # seconds to pause after repeated failures
_MAX_CRASHES = 3  # of the writer on one file, after which that is left until the daemon restarts
_LOG_PERIOD = 60.0  # seconds between errors in the log


class Draft:
    """The summary of a trace that is being written. Its builder is None if that was given up."""

    def __init__(self) -> None:
        self.builder: SummaryBuilder | None = SummaryBuilder()
        self.size = 0


@dataclass(eq=False)
class _Pending:
    """A finished trace whose summary is being built, or is waiting for the writer."""

    trace: Path
    text_size: int
    finished_at: float  # in Unix seconds
    summary: BuiltSummary | None = None  # None until it is built
    size: int = 0
    has_expired: bool = False  # retention has deleted the trace
    was_awaited: bool = False

    @property
    def is_wanted(self) -> bool:
        """False if the trace never got its final name, or if a user has deleted it."""
        return self.trace.exists() or self.has_expired


class Summarizer:
    """The recorder thread calls its methods. Any thread may use `problem`, `pending` and `wait`."""

    def __init__(self, daemon_folder: Path, max_total_size: int) -> None:
        self.max_total_size = max_total_size
        # The building thread calls this with each trace, once it has its name, and its summary.
        self.on_built: Callable[[Path, Tables], None] = lambda trace, tables: None
        self._folder = daemon_folder
        self._writer = SummaryWriter(daemon_folder)
        self._build_thread = ThreadPoolExecutor(1, "summary builder")
        self._changed = threading.Condition()  # guards the next four
        self._collected_bytes = 0
        self._pending: list[_Pending] = []  # replaced, never changed
        self._has_waiter = False
        self._needs_schedule = True
        self._changed_files: deque[Path] = deque()
        # The rest is the writing thread's.
        self._schedule = Schedule(self._is_skipped)
        self._jobs: deque[Job] = deque()  # compactions, and summaries to make from files
        self._scheduled_at = 0.0
        self._unusable: set[Path] = set()
        self._crashes: Counter[Path] = Counter()
        self._failure: str | None = None
        self._retry_delay = 0.0
        self._next_log_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="summary writer", daemon=True).start()

    @property
    def problem(self) -> str | None:
        reason = self._writer.problem or self._failure
        return (
            reason and f"cannot write summaries: {reason}. They will be made later, from the traces"
        )

    def pending(self, owner_folder: str | None) -> int:
        """How many traces still lack their summary: one owner's, or everyone's."""
        traces = [each.trace for each in self._pending]
        traces += [job.trace for job in self._jobs.copy() if isinstance(job, Summarize)]
        return sum(owner_folder in (None, trace.parent.name) for trace in traces)

    def add(self, draft: Draft, batches: list[Batch]) -> None:
        """Takes the batches that have just been written to the draft's trace."""
        if not draft.builder:
            return
        try:
            for batch in batches:
                draft.builder.add(batch)
        except Exception:
            log.exception("cannot build a summary")
            self._discard(draft)
            return
        size = draft.builder.size
        with self._changed:
            self._collected_bytes += size - draft.size
        draft.size = size
        if self._collected_bytes > MAX_COLLECTED_BYTES and size > MAX_COLLECTED_BYTES // 100:
            self._discard(draft)

    def _discard(self, draft: Draft) -> None:
        """Frees what a draft has collected."""
        with self._changed:
            self._collected_bytes -= draft.size
        draft.builder, draft.size = None, 0

    def finish(
        self, draft: Draft, writer: TraceWriter, trace: Path, published: Future[None]
    ) -> None:
        """Queues the building of a finished trace's summary.

        `published` is done once the writer's file has been named `trace`, or that has failed.
        """
        if not draft.builder or len(self._pending) >= _MAX_PENDING:
            self._discard(draft)
            published.add_done_callback(lambda _: self._drop(None))
            return
        pending = _Pending(trace, writer.text_size, time.time())
        with self._changed:
            self._pending = [*self._pending, pending]
        covered = Covered(trace.name, writer.header, writer.manifest.without_cursors())
        self._build_thread.submit(self._build, draft, covered, pending, published)

    def note_expired(self, paths: Collection[Path]) -> None:
        """Call this before retention deletes these files."""
        for pending in self._pending:
            pending.has_expired |= pending.trace in paths

    def take_changed_files(self) -> list[Path]:
        """Returns the summaries that have been written or deleted. Also checks on the writer."""
        self._writer.check()
        return [self._changed_files.popleft() for _ in range(len(self._changed_files))]

    def wait(self, even_for_small_traces: bool = False) -> None:
        """Waits a little for the summaries of the traces that are finished, if that is worth it."""
        with self._changed:
            awaited = {each for each in self._pending if not each.was_awaited}
            is_large = sum(each.text_size for each in awaited) > _QUICK_TO_READ
            if awaited and (even_for_small_traces or is_large or self._writer.is_running):
                self._has_waiter = True
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self.problem or awaited.isdisjoint(self._pending), _MAX_WAIT
                )
                for each in awaited:  # if the writer is that slow, no one else waits for these
                    each.was_awaited = True

    def close(self) -> None:
        """Kills the writer process. The next daemon makes the summaries that are missing."""
        self._writer.kill()

    # The building thread

    def _build(
        self, draft: Draft, covered: Covered, pending: _Pending, published: Future[None]
    ) -> None:
        assert draft.builder
        try:
            summary = draft.builder.finish(covered)
        except Exception:
            log.exception("cannot build the summary of %s", pending.trace)
            summary = None
        self._discard(draft)
        published.result()
        if summary:
            pending.size = sum(
                c.nbytes for table in summary.tables.values() for c in table.values()
            )
        if not summary or sum(each.size for each in self._pending) > _MAX_BUILT_BYTES:
            self._drop(pending)
            return
        with self._changed:
            pending.summary = summary
            self._changed.notify_all()
        try:
            self.on_built(pending.trace, summary.tables)
        except Exception:
            log.exception("cannot judge the summary of %s", pending.trace)

    def _drop(self, pending: _Pending | None) -> None:
        with self._changed:
            self._pending = [each for each in self._pending if each is not pending]
            self._needs_schedule = True
            self._changed.notify_all()

    # The writing thread

    def _run(self) -> None:
        while True:
            try:
                self._work()
            except Exception as error:  # as from a network disk; the thread must go on
                self._fail(f"{type(error).__name__}: {error}")

    def _work(self) -> None:
        built = self._wait_for_work()
        if not self._writer.is_running:
            with self._changed:
                self._changed.wait_for(lambda: self._has_waiter, _START_DELAY)
        for pending in built:
            try:
                self._store(pending)
            finally:
                self._drop(pending)
        if self._jobs:
            try:
                self._do(self._jobs[0])
            finally:
                self._jobs.popleft()
            if not self._jobs:
                self._writer.close()  # it holds a lot of memory after such jobs
        self._has_waiter = self._has_waiter and bool(self._pending)

    def _wait_for_work(self) -> list[_Pending]:
        """Returns the summaries that are built. If there are none, `_jobs` has a job."""
        while True:
            if not self._jobs and self._seconds_until_schedule() <= 0:
                self._find_jobs()
            with self._changed:
                if (built := [each for each in self._pending if each.summary]) or self._jobs:
                    return built
                self._changed.wait(self._seconds_until_schedule())

    def _seconds_until_schedule(self) -> float:
        period = _SCHEDULE_PERIOD if self._needs_schedule else _IDLE_PERIOD
        return self._scheduled_at + period - time.monotonic()

    def _find_jobs(self) -> None:
        self._needs_schedule, self._scheduled_at = False, time.monotonic()
        owner_folders = []
        with contextlib.suppress(OSError):
            owner_folders = [path for path in self._folder.glob("uid-*") if path.is_dir()]
        backlog = self._schedule.backlog(owner_folders, self.max_total_size)
        self._jobs += map(Compact, backlog.to_compact)
        self._jobs += map(Summarize, backlog.to_summarize)

    def _is_skipped(self, path: Path) -> bool:
        return path in self._unusable or any(each.trace == path for each in self._pending)

    def _store(self, pending: _Pending) -> None:
        assert pending.summary
        if pending.is_wanted:
            path = Path(folder.summary_name(str(pending.trace)))
            self._do(Store(pending.summary, path, pending.finished_at))
            if not pending.is_wanted:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _do(self, job: Job) -> None:
        try:
            reply = self._writer.do(job) or self._count_crash(job)
        except OSError as error:
            reply = Reply(problem=f"their writer did not start: {error.strerror}")
        self._needs_schedule = True
        self._changed_files += filter(None, (reply.written, reply.deleted))
        if reply.written:
            self._failure, self._retry_delay = None, 0
        elif reply.unusable or reply.deleted:
            log.warning("%s", reply.problem)
            self._unusable.update(filter(None, [reply.unusable]))
        elif not reply.is_missing:
            self._fail(reply.problem)

    def _fail(self, reason: str | None) -> None:
        """Reports a failure, and then sleeps, with exponential backoff."""
        with self._changed:
            self._failure = reason
            self._changed.notify_all()
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + _LOG_PERIOD
            log.error("%s", self.problem)
        self._retry_delay = min(max(2 * self._retry_delay, 1), _MAX_RETRY_DELAY)
        time.sleep(self._retry_delay)

    def _count_crash(self, job: Job) -> Reply:
        if not isinstance(job, Store):
            paths = [job.trace] if isinstance(job, Summarize) else job.summaries
            self._crashes[paths[0]] += 1
            if self._crashes[paths[0]] >= _MAX_CRASHES:
                self._unusable.update(paths)
        return Reply(problem="their writer died, or hung and was killed")
