"""One job as diagnosis sees it, and the findings that are made about it."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from profd.diagnosis.lines import Place, at_line, dominant_line, is_own
from profd.diagnosis.wording import SECOND, quoted
from profd.kernels.timeline import Timeline
from profd.stacks import Source, Stack
from profd.summaries.building.options import Options
from profd.summaries.engine import QueryEngine
from profd.summaries.names import Name
from profd.summaries.reading.loops import Loop
from profd.summaries.reading.processes import ProcessSummary
from profd.summaries.reading.query import Group, Query
from profd.summaries.reading.sampled_layers import Sampling
from profd.summaries.reading.scopes import Scopes, by_name
from profd.summaries.reading.summary import Sampled, Summary
from profd.summaries.tables import Window
from profd.summaries.timing import Timing
from profd.trace.catalog import Catalog

QUERY = Query(group_by="job", counters=True, code=True, processes=True)
MAX_DETAIL = 30 * SECOND  # the longest window of traces that is read to examine some steps
_MAX_NAMED_TRACES = 3  # in a command that a finding suggests


class Compared(NamedTuple):
    """One side of the comparison that gave a finding's cause."""

    label: str
    figures: dict[str, float]  # as in Period


@dataclass(frozen=True)
class Finding:
    check: str
    message: str
    where: str
    suggestion: str
    evidence: dict[str, Any]
    # These are for the report, and are no part of a row.
    group: Group = None
    pid: int = 0  # on the joined timeline
    compared: tuple[Compared, ...] = ()  # the bad steps, and then the good ones

    @property
    def cost(self) -> float:
        """In seconds; 0 if no time can be put on it."""
        return self.evidence.get("cost_s") or 0

    @property
    def checks(self) -> set[str]:
        """Its check, plus `slowdown` for a slowdown reported under the name of its cause."""
        return {self.check, "slowdown"} if "change_percent" in self.evidence else {self.check}

    def as_row(self) -> dict[str, Any]:
        keys = "check", "message", "where", "suggestion", "evidence"
        return {key: getattr(self, key) for key in keys}


def weights_of(summary: Summary, test: Callable[[Sampled], object]) -> Counter[Stack]:
    """Adds up the samples that pass `test`, by stack."""
    weights: Counter[Stack] = Counter()
    for sampled, weight in summary.samples.items():
        if test(sampled):
            weights[sampled.stack] += weight
    return weights


@dataclass
class Job:
    """A job, a process that has none, or all the hosts and GPUs. Pids are the joined timeline's."""

    engine: QueryEngine
    summary: Summary  # of all the jobs
    group: Group  # None for the hosts and GPUs
    pids: list[int]
    parents: dict[int, int]  # of all the jobs' processes
    timelines: list[Timeline] = field(default_factory=list)  # of each process's latest kernels
    _samples: dict[int, Summary] = field(default_factory=dict)

    @property
    def catalog(self) -> Catalog:
        return self.engine.catalog

    @property
    def scopes(self) -> Scopes:
        return self.summary.scopes.get(self.group, {})

    @property
    def sampling(self) -> Sampling:
        return self.summary.sampling.get(self.group, Sampling())

    @cached_property
    def names(self) -> dict[Name, Timing]:
        return by_name(self.scopes)

    @property
    def processes(self) -> Iterator[tuple[int, ProcessSummary]]:
        return ((pid, self.summary.processes[pid]) for pid in self.pids)

    @cached_property
    def loops(self) -> dict[int, Loop]:
        """Each process's main loop. If any process takes steps, only such processes count."""
        steps = {pid: loop for pid, process in self.processes if (loop := process.steps)}
        return steps or {pid: loop for pid, each in self.processes if (loop := each.main_loop)}

    @property
    def gpus(self) -> Iterator[tuple[int, ProcessSummary]]:
        """Yields the GPUs to check, if this entry stands for the hosts and GPUs.

        If the selection names programs, only the GPUs that those used are checked.
        """
        if self.group is not None:
            return
        used = {gpu for process in self.summary.processes.values() for gpu in process.gpus}
        is_any = not self.catalog.selection.names_programs
        for pid, process in self.processes:
            if self.catalog.processes[pid].uuid and (is_any or pid in used):
                yield pid, process

    @cached_property
    def has_torch(self) -> bool:
        """Whether the PyTorch integration recorded it. Older traces have no versions."""
        versions = (dict(self.catalog.processes[pid].versions) for pid in self.pids)
        categories = {name.category for name in self.names}
        return any("torch" in each for each in versions) or {"backward", "optimizer"} <= categories

    @property
    def is_foreign(self) -> bool:
        """Whether another tool recorded it, which it does for a few steps and with no samples."""
        return all(self.catalog.processes[pid].is_foreign for pid in self.pids)

    def lifetime(self, pid: int) -> Window:
        """Returns the part of a process's lifetime that the summary covers."""
        presence, (since, until) = self.catalog.presence[pid], self.engine.windows.events[pid]
        return max(presence.first, since), min(presence.last, until)

    @cached_property
    def window(self) -> Window:
        firsts, lasts = zip(*map(self.lifetime, self.pids), strict=True)
        return min(firsts), max(lasts)

    def ancestors(self, pid: int) -> list[int]:
        """Returns a process's ancestors, the nearest first."""
        found: list[int] = []
        while pid in self.parents and pid not in found[:-1]:  # a damaged trace may have a cycle
            found.append(pid := self.parents[pid])
        return found

    def descendants(self, pid: int) -> list[int]:
        return self._descendants.get(pid, [])

    @cached_property
    def _descendants(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for pid in self.parents:
            for ancestor in self.ancestors(pid):
                found.setdefault(ancestor, []).append(pid)
        return found

    def is_loader_worker(self, pid: int) -> bool:
        return self.catalog.processes[pid].name.startswith("DataLoader worker")

    def host_of(self, pid: int) -> int | None:
        """Returns the pid that stands for this process's host."""
        host = self.catalog.processes[pid].host
        stand_ins = (each for each in self.catalog.processes.values() if not each.is_program)
        return next((each.pid for each in stand_ins if each.host == host and not each.uuid), None)

    def ran_together(self, a: int, b: int) -> bool:
        """Whether two processes were in the same attempt of the job.

        Across hosts the clocks may differ, so the attempt's number decides for ranks.
        """
        catalog, processes = self.catalog, self.summary.processes
        one, other = catalog.presence[a], catalog.presence[b]
        overlap = min(one.last, other.last) - max(one.first, other.first)
        if not (processes[a].entered and processes[b].entered):
            return overlap > 0
        is_one_attempt = processes[a].attempt == processes[b].attempt
        if catalog.processes[a].host != catalog.processes[b].host:
            return is_one_attempt
        # A rank may still be exiting when the next attempt begins.
        shorter = min(one.last - one.first, other.last - other.first)
        return overlap > (0 if is_one_attempt else shorter / 2)

    def mean_of(self, pid: int | None, counter: str, window: Window) -> float | None:
        level = self.summary.levels.get((pid or 0, counter))
        mean = level.trend.mean_over(window) if level and level.trend else math.nan
        return None if math.isnan(mean) else mean

    def last_of(self, pid: int | None, counter: str) -> float | None:
        level = self.summary.levels.get((pid or 0, counter))
        return level.last if level else None

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The files that this job ran, by path. Another job may have run other versions of them."""
        stacks = [each.stack for each in self.summary.samples if each.group == self.group]
        for _, process in self.processes:
            stacks += (mark.stack for mark in process.marks.values() if mark.stack)
        frames = (frame for stack in stacks for frame in stack.frames)
        return {frame.file: frame.source for frame in frames if frame.source}

    def samples_of(self, pid: int) -> Summary:
        """All of one process's samples, by thread, from the summaries."""
        if pid not in self._samples:
            self._samples[pid] = self.engine.of_processes([pid], self.engine.windows.events[pid])
        return self._samples[pid]

    def summarize_window(self, pids: Collection[int], options: Options) -> Summary:
        """Summarizes some processes in a window. With their traces gone, it has only samples."""
        if self.engine.has_detail(pids, options.window):
            return self.engine.focus(pids, options)
        return self.engine.of_processes(pids, options.window)

    def place_within(self, pid: int, name: str, window: Window) -> Place | None:
        """The line that took most of the time in ranges of this name, near the window's end."""
        window = max(window[0], window[1] - MAX_DETAIL), window[1]
        if not self.engine.has_detail([pid], window):
            return None
        thread = pid, self.main_tid(pid)
        summary = self.engine.focus([pid], Options(window, tid=thread[1], within=name))
        found = dominant_line(weights_of(summary, lambda sampled: sampled.thread == thread))
        return found[0] if found else None

    def main_tid(self, pid: int) -> int:
        """The thread of its main loop, or else its first."""
        loop = self.summary.processes[pid].main_loop
        return loop.last.tid if loop else self.catalog.own_pids[pid]

    def site_of(self, name: str) -> str:
        """Where a range is opened, if that is in the user's code."""
        site = self.summary.call_sites.get(name)
        return at_line(site) if site and is_own(site) else f"the range {quoted(name)}"

    def who(self, pid: int) -> str:
        """Names a process for a message, with its host if there are several."""
        catalog = self.catalog
        process = catalog.processes[pid]
        facts = [f"pid {catalog.own_pids[pid]}"] * process.is_program
        facts += [f"on {process.host}"] * (catalog.has_many_hosts and bool(process.host))
        return f"{process.title} ({' '.join(facts)})" if facts else process.title

    def view_command(self, pid: int, since: int, until: int) -> str:
        names = self.catalog.names
        traces = names if len(names) <= _MAX_NAMED_TRACES else ["TRACE..."]
        window = f"--since {since / SECOND:.3f} --until {until / SECOND:.3f}"
        command = shlex.join(["profctl", "view", *traces])
        return f"{command} --pid {self.catalog.own_pids[pid]} {window}"

    def finding(
        self, check: str, pid: int, message: str, where: object, suggestion: str, /, **evidence: Any
    ) -> Finding:
        process = self.catalog.processes[pid]
        about: dict[str, Any] = {"job": process.job, "host": process.host, "rank": process.rank}
        about["pid"] = self.catalog.own_pids[pid] if process.is_program else None
        return Finding(check, message, str(where), suggestion, about | evidence, self.group, pid)


def jobs_in(engine: QueryEngine, summary: Summary) -> list[Job]:
    """Returns the jobs, the latest first, and then an entry for the hosts and GPUs.

    The summary must be the answer to QUERY, or a part of it.
    """
    groups: defaultdict[Group, list[int]] = defaultdict(list)
    for pid, process in engine.catalog.processes.items():
        groups[QUERY.group_of(process) if process.is_program else None].append(pid)
    processes = engine.catalog.processes
    parents = {pid: each.parent for pid, each in processes.items() if each.parent}
    jobs = [Job(engine, summary, group, pids, parents) for group, pids in groups.items()]
    return sorted(jobs, key=lambda job: (job.group is None, -job.window[1]))


def program_jobs(engine: QueryEngine, summary: Summary) -> list[Job]:
    """Like `jobs_in`, but leaves out the entry that stands for the hosts and GPUs."""
    return [job for job in jobs_in(engine, summary) if job.group is not None]
