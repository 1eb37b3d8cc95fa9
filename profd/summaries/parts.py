"""Gets the summaries that a query needs: stored ones, cached ones, and new ones."""

import contextlib
import io
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from profd.errors import Error
from profd.summaries import plan
from profd.summaries.building.options import Options
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.file import Index, StoredSummary, read_index
from profd.summaries.merge import Part
from profd.summaries.of_trace import summarize_trace
from profd.text import printable
from profd.trace.catalog import TraceFile
from profd.trace.database import NoRoomError

OnProgress = Callable[[int, int], None]  # gets how many traces have been read, and how many will be
_THREADS = 2  # DuckDB uses every core, and a second trace keeps them busy while NumPy uses one
_MAX_IN_FLIGHT = 128  # traces

_Written = tuple[Path, Index]


class PartStore:
    """Copies each summary to a scratch folder, once.

    DuckDB needs a path, and the original may come through the daemon, or be deleted meanwhile.
    """

    def __init__(self, scratch: Path, executor: Executor | None, on_progress: OnProgress) -> None:
        self._scratch = scratch
        self._executor = executor
        self._on_progress = on_progress
        self._numbers = itertools.count()
        self._copies: dict[StoredSummary, _Written] = {}
        self._damaged: dict[StoredSummary, OSError | Error] = {}
        self._warned_of: set[StoredSummary] = set()
        self._built: dict[tuple[str, Options], _Written | None] = {}  # by the trace's id

    def choose(self, catalog: SummaryCatalog, fits: Callable[[plan.Choice], bool]) -> plan.Plan:
        """Makes a plan whose summaries are all whole, and copies them."""
        while True:
            chosen = plan.choose(catalog, fits, self._damaged)
            copied = [self._copy(each.summary) for each in chosen.summaries]
            if all(copied):
                return chosen

    def get(
        self,
        catalog: SummaryCatalog,
        fits: Callable[[plan.Choice], bool],
        options_for: Callable[[TraceFile, list[Index]], Options],
    ) -> tuple[list[Part], list[plan.Choice]]:
        """Returns parts that cover the catalog's files, and the choices among them that do not fit.

        `options_for` gets a trace that is to be read, and the indexes of its summaries so far.
        """
        chosen = self.choose(catalog, fits)
        parts = [Part(*self._copies[each.summary], each.files) for each in chosen.summaries]

        known = {
            file.id: [s.index for s in catalog.summaries.get(file.id, ())] for file in chosen.traces
        }
        built: dict[str, Part] = {}
        for _ in range(2):  # a trace's first summary may show that it needs other options
            wanted = [(file, options_for(file, known[file.id])) for file in chosen.traces]
            self._build(
                catalog, [each for each in wanted if (each[0].id, each[1]) not in self._built]
            )
            for file, options in wanted:
                if written := self._built[file.id, options]:
                    built[file.id] = Part(*written, [file])
                    known[file.id].append(built[file.id].index)
        parts += built.values()

        covered = {file.id for part in parts for file in part.files}
        for file in catalog.files:
            if file.id not in covered and not file.has_detail:
                self._warn_of_loss(catalog.summaries[file.id][0])
        _repeat_warnings(parts)
        return parts, [each for each in chosen.summaries if not each.fits]

    def _warn_of_loss(self, summary: StoredSummary) -> None:
        """Reports, once, that the only summary of a deleted trace could not be used."""
        if summary not in self._warned_of:
            self._warned_of.add(summary)
            overlap = Error(f"{summary.source.name}: another summary has some of the same traces")
            summary.source.fail(self._damaged.get(summary, overlap))

    def write(self, data: bytes) -> _Written:
        path = self._scratch / f"{next(self._numbers)}.parquet"
        try:
            path.write_bytes(data)
            os.utime(path, (1, 1))  # DuckDB does not cache the footer of a file that is new
        except OSError as error:
            raise NoRoomError(error.strerror) from None
        return path, read_index(io.BytesIO(data), path)

    def _copy(self, summary: StoredSummary) -> bool:
        """Returns False if it is damaged or has gone."""
        if summary not in self._copies:
            try:
                data = summary.read()
            except (OSError, Error) as error:
                self._damaged[summary] = error
                return False
            self._copies[summary] = self.write(data)
        return True

    def _build(self, catalog: SummaryCatalog, wanted: list[tuple[TraceFile, Options]]) -> None:
        cache, paths, missing = catalog.cache, {}, []
        for file, options in wanted:
            if cache and options == Options() and (path := catalog.cache_path_of(file)):
                paths[file.id] = path
                if (cached := cache.find(path)) and self._copy(cached):
                    self._built[file.id, options] = self._copies[cached]
                    continue
            missing.append((file, options))
        try:
            for done, (file, options, future) in enumerate(self._start(missing), 1):
                try:
                    data = future.result()
                except NoRoomError:
                    raise
                except Error as error:
                    file.source.fail(error)
                    self._built[file.id, options] = None
                else:
                    self._built[file.id, options] = self.write(data)
                    if cache and file.id in paths:
                        cache.add(paths[file.id], data)
                self._on_progress(done, len(missing))
        finally:
            if cache:
                cache.trim()

    def _start(
        self, wanted: list[tuple[TraceFile, Options]]
    ) -> Iterator[tuple[TraceFile, Options, Future[bytes]]]:
        """Summarizes traces concurrently, and yields them in order."""
        running: deque[tuple[TraceFile, Options, Future[bytes]]] = deque()
        with contextlib.ExitStack() as stack:
            pool = self._executor or stack.enter_context(ThreadPoolExecutor(_THREADS))
            try:
                for file, options in wanted:
                    running.append((file, options, pool.submit(summarize_trace, file, options)))
                    if len(running) >= _MAX_IN_FLIGHT:
                        yield running.popleft()
                while running:
                    yield running.popleft()
            finally:
                for *_, future in running:
                    future.cancel()


def _repeat_warnings(parts: list[Part]) -> None:
    """Says again what was wrong with the traces when they were summarized."""
    for part in parts:
        warnings = {each.header.profd.id: each.warnings for each in part.index.traces}
        for file in part.files:
            for message in warnings[file.id]:
                if message not in map(printable, file.warnings):
                    file.warn(message)
