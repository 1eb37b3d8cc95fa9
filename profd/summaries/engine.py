"""The query engine: answers from the summaries, and goes back to the traces only where it must."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from profd.events import Batch
from profd.summaries.building.options import ALL_TIME, Options
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.coverage import Coverage, Needs, on_clock_of
from profd.summaries.merge import Merge, Part, Windows
from profd.summaries.names import Name
from profd.summaries.of_trace import summary_of
from profd.summaries.parquet import to_parquet
from profd.summaries.parts import OnProgress, PartStore
from profd.summaries.reading.query import Group, Query
from profd.summaries.reading.scopes import read_each_step
from profd.summaries.reading.summary import Summary, read, register_groups
from profd.summaries.tables import Window
from profd.summaries.timing import Timing
from profd.trace.batches import read_batches
from profd.trace.catalog import TraceFile
from profd.trace.database import open_database
from profd.trace.loader import open_loader

log = logging.getLogger(__name__)

_MAX_KEPT_WINDOWS = 2  # whose events stay in memory: a finding compares two, several times
_OF_A_FEW_PROCESSES = Query(code=True, by_thread=True)

Events = list[tuple[TraceFile, list[Batch]]]  # add a file's `shift` to the times in its batches


class QueryEngine:
    """Get one from `open_engine`."""

    def __init__(self, catalog: SummaryCatalog, store: PartStore, with_source: bool) -> None:
        self._coverage = Coverage(catalog, store)
        self.catalog = self._coverage.catalog
        self.windows = self._coverage.windows
        self.notes: list[str] = []  # the warnings so far about the limits of its answers
        self._store = store
        self._with_source = with_source
        self._events: dict[tuple[frozenset[int], Window], Events] = {}

    def summarize(self, query: Query) -> Summary:
        """Answers a query about the whole selection."""
        self._warn_once(self._coverage.describe_widening())
        return self._read(self.catalog, query, self.windows)

    def each_step(self, query: Query) -> Iterator[tuple[Group, Name, Timing]]:
        """Yields each numbered step of each of the query's groups."""
        self._warn_once(self._coverage.describe_widening())
        with self.merged(query) as merge:
            if merge:
                yield from read_each_step(merge, register_groups(merge, self.catalog, query))

    def merged(self, query: Query) -> AbstractContextManager[Merge | None]:
        """Gives the tables that `summarize` reads, or None if no file could be read."""
        return self._merged(self.catalog, query, self.windows)

    def _warn_once(self, warning: str | None) -> None:
        if warning and warning not in self.notes:
            self.notes.append(warning)
            log.warning("%s", warning)

    def _read(self, catalog: SummaryCatalog, query: Query, windows: Windows) -> Summary:
        with self._merged(catalog, query, windows) as merge:
            return read(merge, catalog, query, self._with_source) if merge else Summary()

    @contextmanager
    def _merged(
        self, catalog: SummaryCatalog, query: Query, windows: Windows
    ) -> Iterator[Merge | None]:
        needs = Needs(self._coverage, query)
        parts, unfit = self._store.get(catalog, needs.fits, needs.options_for)
        for choice in unfit:
            for shortcoming in needs.shortcomings(choice):
                self._warn_once(shortcoming)
        if not parts:
            yield None
            return
        with open_database() as (database, _):
            yield Merge(database, parts, windows, query.wanted)

    def _files_of(self, pids: Collection[int], window: Window) -> list[TraceFile]:
        found = []
        for file in self.catalog.files:
            chosen = {own: pid for own, pid in file.pids.items() if pid in pids}
            if (
                any(file.presence(own).first <= window[1] for own in chosen)
                and file.span()[1] >= window[0]
            ):
                found.append(replace(file, pids=chosen))
        return found

    def has_detail(self, pids: Collection[int], window: Window) -> bool:
        """Whether the processes' traces of that time are all still there, as `focus` needs."""
        return all(file.has_detail for file in self._files_of(pids, window))

    def of_processes(self, pids: Collection[int], window: Window | None = None) -> Summary:
        """The ranges and samples of a few processes, from the summaries alone.

        With a `window` it has only samples, whose share in it is estimated.
        """
        catalog = self.catalog.with_files(self._files_of(pids, window or ALL_TIME))
        if not window:
            return self._read(catalog, _OF_A_FEW_PROCESSES, self.windows)
        windows = dict.fromkeys(pids, window)
        query = replace(_OF_A_FEW_PROCESSES, scopes=False)
        return self._read(catalog, query, Windows(windows, windows))

    def events_of(self, pids: Collection[int], window: Window) -> Events:
        """Reads a few processes' events from the traces. Some may lie outside the window."""
        key = frozenset(pids), window
        if key not in self._events:
            if len(self._events) >= _MAX_KEPT_WINDOWS:
                del self._events[next(iter(self._events))]
            with open_loader() as loader:
                self._events[key] = [
                    (file, list(read_batches(loader, file, on_clock_of(file, window))))
                    for file in self._files_of(pids, window)
                    if file.has_detail
                ]
        return self._events[key]

    def focus(self, pids: Collection[int], options: Options) -> Summary:
        """Summarizes a few processes in the options' window, from the traces that overlap it."""
        window = options.window
        events = self.events_of(pids, window)
        with open_loader() as loader:
            parts = []
            for file, batches in events:
                own = replace(options, window=(window[0] - file.shift, window[1] - file.shift))
                data = to_parquet(loader.database, loader.scratch, summary_of(file, batches, own))
                parts.append(Part(*self._store.write(data), [file]))
            if not parts:
                return Summary()
            windows = dict.fromkeys(pids, window)
            merge = Merge(loader.database, parts, Windows(windows, windows))
            return read(merge, self.catalog, _OF_A_FEW_PROCESSES, self._with_source)


@contextmanager
def open_engine(
    catalog: SummaryCatalog,
    executor: Executor | None = None,
    on_progress: OnProgress = lambda done, total: None,
    with_source: bool = True,
) -> Iterator[QueryEngine]:
    """The executor summarizes the traces that need it. With none, threads of this process do."""
    with tempfile.TemporaryDirectory(prefix="profd-") as scratch:
        yield QueryEngine(catalog, PartStore(Path(scratch), executor, on_progress), with_source)
