"""The answer to a query: what the merged summaries say, as objects of a bounded size."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from profd.evidence import KERNELS_CAPTURED, REQUEST
from profd.stacks import Frame, Stack, ThreadState
from profd.summaries.building.args import amount
from profd.summaries.merge import Merge
from profd.summaries.names import is_step_like
from profd.summaries.reading import counters
from profd.summaries.reading.arrivals import Lateness, read_lateness
from profd.summaries.reading.loops import read_loops
from profd.summaries.reading.processes import (
    LastSample,
    Mark,
    Processes,
    ProcessSummary,
    Stall,
    add_phases,
    add_spans,
    add_work,
)
from profd.summaries.reading.query import Group, Query
from profd.summaries.reading.sampled_layers import Sampling, estimate_layers
from profd.summaries.reading.scopes import Scopes, ScopeTree, read_scopes, regroup
from profd.summaries.reading.threads import register_leading_threads
from profd.trace.catalog import Catalog

MAX_STALLS = 100_000  # of event loops; the longest are read
_MAX_POINTS = 400  # in a counter's trend
_MIN_POINTS = 16
_MAX_TOTAL_POINTS = 40_000  # shared among the processes, to bound memory


class Sampled(NamedTuple):
    group: Group
    stack: Stack
    state: ThreadState
    is_leading: bool  # its thread leads the work of its job; see threads.py
    thread: tuple[int, int] | None  # the process and the tid, if the query was `by_thread`

    @property
    def is_idle(self) -> bool:
        """Whether it is a helper's wait, which costs the job nothing."""
        return self.state is ThreadState.WAITING and not self.is_leading


@dataclass
class Summary:
    """What the query did not ask for is empty."""

    scopes: dict[Group, Scopes] = field(default_factory=dict)
    sampling: dict[Group, Sampling] = field(default_factory=dict)  # of the layers in `scopes`
    levels: counters.Levels = field(default_factory=dict)
    samples: Counter[Sampled] = field(default_factory=Counter)
    last_seen: dict[Sampled, int] = field(default_factory=dict)  # if the query was `by_thread`
    call_sites: dict[str, Frame] = field(default_factory=dict)  # by a range's name
    processes: Processes = field(default_factory=lambda: defaultdict(ProcessSummary))
    lateness: dict[int, Lateness] = field(default_factory=dict)  # by process

    @property
    def all_scopes(self) -> Scopes:
        """Each scope's timings, over all jobs or ranks."""
        every = (item for scopes in self.scopes.values() for item in scopes.items())
        return regroup(every, lambda path: path)

    @property
    def all_sampling(self) -> Sampling:
        """How layers were sampled, over all jobs or ranks."""
        total = Sampling()
        for each in self.sampling.values():
            total.add(each)
        return total


def register_groups(merge: Merge, catalog: Catalog, query: Query) -> list[Group]:
    """Creates the table `groups`, whose column `in_group` is an index into the result."""
    groups: dict[Group, int] = {}
    rows = [
        (pid, groups.setdefault(query.group_of(process), len(groups)))
        for pid, process in catalog.processes.items()
    ]
    merge.register("groups", "process in_group", rows)
    return list(groups)


def read(merge: Merge, catalog: Catalog, query: Query, with_source: bool) -> Summary:
    summary, groups = Summary(), register_groups(merge, catalog, query)
    call_sites: dict[str, str] = {}
    if query.scopes:
        tree = ScopeTree(merge)
        call_sites = tree.call_sites
        sizes = Counter(map(query.group_of, catalog.processes.values()))
        for group, scopes in read_scopes(merge, tree, groups).items():
            summary.scopes[group], summary.sampling[group] = estimate_layers(scopes, sizes[group])
        if query.processes:
            add_spans(merge, tree, summary.processes)
    if query.counters:
        summary.levels = counters.read_levels(merge)
    if query.processes:
        _add_processes(summary, merge, catalog, query)
    if query.code:
        _add_code(summary, merge, catalog, query, groups, call_sites, with_source)
    return summary


def _add_processes(summary: Summary, merge: Merge, catalog: Catalog, query: Query) -> None:
    points = min(max(_MAX_TOTAL_POINTS // len(catalog.processes), _MIN_POINTS), _MAX_POINTS)
    lifetimes = {
        pid: (max(since, catalog.presence[pid].first), min(until, catalog.presence[pid].last))
        for pid, (since, until) in merge.windows.counters.items()
    }
    counters.add_trends(merge, summary.levels, lifetimes, points)
    deleted = (file for file in catalog.files if not file.has_detail)
    detail_from = {pid: file.span()[1] for file in deleted for pid in file.pids.values()}
    foreign = {pid for pid, process in catalog.processes.items() if process.is_foreign}
    for pid, key, loop in read_loops(merge, detail_from, foreign | _only_captured(catalog)):
        # Most of what a compiler or a browser repeats is no loop whose iterations should be alike.
        if pid not in foreign or is_step_like(loop.name) or REQUEST in loop.name.lower():
            summary.processes[pid].loops[key] = loop
    add_phases(merge, catalog, summary.processes)
    add_work(merge, catalog, summary.processes)

    # A job that is restarted numbers its collectives anew.
    earlier: Counter[tuple[Group, int]] = Counter()
    numbers: dict[tuple[Group, int], int] = {}
    attempts = {}
    for pid in sorted(catalog.processes, key=lambda pid: catalog.presence[pid].first):
        if summary.processes[pid].entered:
            process = catalog.processes[pid]
            job, rank = query.group_of(process), -pid if process.rank is None else process.rank
            attempt = summary.processes[pid].attempt = earlier[job, rank]
            earlier[job, rank] += 1
            attempts[pid] = numbers.setdefault((job, attempt), len(numbers))
    if attempts:
        summary.lateness = read_lateness(merge, attempts)


def _only_captured(catalog: Catalog) -> set[int]:
    """The processes of which the selection has nothing but captures of kernels."""
    parts = (
        (pid, file.manifest.presence[own])
        for file in catalog.files
        for own, pid in file.pids.items()
    )
    return catalog.processes.keys() - {pid for pid, part in parts if not part.kernels}


def _add_code(
    summary: Summary,
    merge: Merge,
    catalog: Catalog,
    query: Query,
    groups: list[Group],
    call_sites: dict[str, str],
    with_source: bool,
) -> None:
    """Adds all that refers to a stack, so that the stacks are read once."""
    samples = merge.samples()
    register_leading_threads(merge, catalog)
    weights = merge.rows(f"""
        SELECT stack, in_group,
            CASE WHEN is_running THEN {ThreadState.RUNNING:d}
                WHEN is_runnable THEN {ThreadState.RUNNABLE:d} ELSE {ThreadState.WAITING:d} END,
            leads IS NOT NULL, {"(process, tid)" if query.by_thread else "NULL"},
            sum(weight), max(stop)
        FROM ({samples}) JOIN groups USING (process) LEFT JOIN leading_threads USING (process, tid)
        GROUP BY ALL ORDER BY ALL""")
    last_samples, marks, stalls = [], [], []
    if query.processes:
        last_samples = merge.rows(
            f"SELECT stack, process, tid, start, is_running FROM ({merge.last_samples})"
        )
        marks = merge.rows(f"""
            SELECT stack, process, name, start, args, times FROM ({merge.marks})
            WHERE is_profds ORDER BY start, name""")
        stalls = merge.rows(f"""
            SELECT stack, other_stack, process, {", ".join(Stall._fields[3:])} FROM ({merge.stalls})
            QUALIFY row_number() OVER (ORDER BY stop - start DESC, start) <= {MAX_STALLS}
            ORDER BY start""")
    ids = {row[0] for rows in (weights, last_samples, marks) for row in rows}
    ids.update(id for row in stalls for id in row[:2])
    stacks = merge.stacks(ids.union(call_sites.values()), with_source)

    for id, group, state, is_leading, thread, weight, stop in weights:
        sampled = Sampled(groups[group], stacks[id], ThreadState(state), is_leading, thread)
        summary.samples[sampled] = weight
        if query.by_thread:
            summary.last_seen[sampled] = stop
    summary.call_sites = {name: stacks[id].frames[-1] for name, id in call_sites.items()}
    for id, pid, own_tid, at, is_running in last_samples:
        summary.processes[pid].last_samples[own_tid] = LastSample(at, is_running, stacks[id])
    for id, other_id, *fields in stalls:
        stall = Stall(stacks.get(id), stacks.get(other_id), *fields)
        summary.processes[stall.pid].stalls.append(stall)
    for id, pid, name, at, args, times in marks:
        known = summary.processes[pid].marks
        times += known[name].times if name in known else 0
        known[name] = Mark(at, msgspec.json.decode(args), stacks.get(id), times)
        if name == KERNELS_CAPTURED[0]:
            lasted = int(amount(known[name].args.get("lasted_ms")) * 1e6)
            summary.processes[pid].captures.append((at - lasted, at))
