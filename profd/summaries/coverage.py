"""Decides what time an answer covers, and which summaries are good enough for a query."""

from dataclasses import dataclass

from profd.summaries import plan
from profd.summaries.building.options import ALL_TIME, Options
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.file import Index
from profd.summaries.merge import Windows
from profd.summaries.parts import PartStore
from profd.summaries.reading.query import Query
from profd.summaries.tables import Window
from profd.text import local_time
from profd.trace.catalog import TraceFile
from profd.units import about_duration

_COUNTERS_ARE_COARSE = (
    "the traces at the window's edge have been deleted, so the counters of hosts and GPUs are cut "
    "only to within about a minute"
)
_STEPS_ARE_MISSING = (
    "some steps are left out: they were too fast to keep one by one, and their traces have been "
    "deleted"
)
_NAMES_ARE_MISSING = (
    "some calls may be missing: there were too many names to keep, and their traces have been "
    "deleted"
)


def _clamped(since: int, until: int) -> Window:
    return max(since, ALL_TIME[0]), min(until, ALL_TIME[1])


def on_clock_of(file: TraceFile, window: Window) -> Window:
    """The window in the trace's own time, or ALL_TIME if it leaves nothing out."""
    is_whole = plan.is_within(file.span(), window)
    return ALL_TIME if is_whole else _clamped(window[0] - file.shift, window[1] - file.shift)


def _instead_of(actual: int, asked: int) -> str:
    distance = about_duration(abs(actual - asked) / 1e9)
    return f"{local_time(actual / 1e9)}, which is {distance} outside it"


class Coverage:
    """The selection's window, widened by each summary that it cuts and whose traces are gone."""

    def __init__(self, catalog: SummaryCatalog, store: PartStore) -> None:
        self.asked = _clamped(catalog.selection.since, catalog.selection.until)
        self._coarse: list[plan.Choice] = []
        if self.asked != ALL_TIME:
            chosen = store.choose(
                catalog, lambda each: plan.is_within(each.span(catalog), self.asked)
            )
            self._coarse = [each for each in chosen.summaries if not each.fits]
        self.whole = frozenset(id for each in self._coarse for id in each.ids)  # of uncut traces
        self.catalog = catalog.with_whole(self.whole) if self.whole else catalog
        self.of_hosts = _clamped(self.catalog.counters_from, self.catalog.counters_to)
        self.windows = self._find_windows()

    def _find_windows(self) -> Windows:
        catalog = self.catalog
        events = dict.fromkeys(catalog.processes, self.asked)
        for file in catalog.files:
            for own, pid in file.pids.items() if file.id in self.whole else ():
                if catalog.processes[pid].is_program:
                    part, (since, until) = file.presence(own), events[pid]
                    events[pid] = min(since, part.first), max(until, part.last)
        counters = dict.fromkeys(events, self.of_hosts)
        for pid, (since, until) in events.items():
            if catalog.processes[pid].is_program:
                counters[pid] = since, min(until, catalog.presence[pid].last)
        return Windows(events, counters)

    def describe_widening(self) -> str | None:
        spans = [span for each in self._coarse if (span := each.span(self.catalog))]
        since, until = self.asked
        edges = []
        if (first := min((span[0] for span in spans), default=since)) < since:
            edges.append(f"begins at {_instead_of(first, since)}")
        if (last := max((span[1] for span in spans), default=until)) > until:
            edges.append(f"ends at {_instead_of(last, until)}")
        if not edges:
            return None
        return (
            "the traces at the window's edge have been deleted, and their summary cannot be cut, "
            f"so this answer {', and '.join(edges)}"
        )


@dataclass(frozen=True)
class Needs:
    """What one query needs of its summaries."""

    coverage: Coverage
    query: Query

    def fits(self, choice: plan.Choice) -> bool:
        coverage = self.coverage
        is_uncut = choice.ids <= coverage.whole or plan.is_within(
            choice.span(coverage.catalog), coverage.asked
        )
        return is_uncut and not self.shortcomings(choice)

    def shortcomings(self, choice: plan.Choice) -> list[str]:
        """Returns the warnings to give if this summary is used although it lacks something."""
        catalog, index = self.coverage.catalog, choice.summary.index
        has_cut_counters = self.query.exact_counters and not plan.is_within(
            choice.span(catalog, programs=False), self.coverage.of_hosts
        )
        tests = (
            (has_cut_counters, _COUNTERS_ARE_COARSE),
            (self._lacks_steps(index), _STEPS_ARE_MISSING),
            (self._lacks_names(index), _NAMES_ARE_MISSING),
        )
        return [text for applies, text in tests if applies]

    def options_for(self, file: TraceFile, known: list[Index]) -> Options:
        """How to summarize a trace: by default if that will do, since the result can be cached."""
        coverage = self.coverage
        processes = file.manifest.processes
        programs = (file.presence(pid) for pid in file.pids if processes[pid].is_program)
        is_uncut = file.id in coverage.whole or all(
            plan.is_within((each.first, each.last), coverage.asked) for each in programs
        )
        return Options(
            ALL_TIME if is_uncut else on_clock_of(file, coverage.asked),
            on_clock_of(file, coverage.of_hosts) if self.query.exact_counters else ALL_TIME,
            self.query.wanted if any(map(self._lacks_names, known)) else None,
            any(map(self._lacks_steps, known)),
        )

    def _lacks_steps(self, index: Index) -> bool:
        return self.query.every_step and index.has_grouped_steps

    def _lacks_names(self, index: Index) -> bool:
        return bool(self.query.wanted) and index.has_dropped_names
