"""Reads the time in each scope, and in each numbered step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from profd.summaries.merge import Merge, maxima, range_totals, sums
from profd.summaries.names import Name, Scope, step_number_in
from profd.summaries.reading.query import Group
from profd.summaries.tables import GPU_MAXIMA, GPU_SUMS, NO_SCOPE, UNKNOWN, StepKind
from profd.summaries.timing import GpuUse, Timing

K = TypeVar("K", bound=Hashable)
Scopes = dict[Scope, Timing]
_ROWS_AT_ONCE = 10_000


def regroup(scopes: Iterable[tuple[Scope, Timing]], key: Callable[[Scope], K]) -> dict[K, Timing]:
    groups: defaultdict[K, Timing] = defaultdict(Timing)
    for scope, timing in scopes:
        groups[key(scope)].add(timing)
    return dict(groups)


def by_name(scopes: Scopes) -> dict[Name, Timing]:
    """Adds up each name's timings, whatever ranges it ran within."""
    return regroup(scopes.items(), lambda path: path[-1]._replace(op=""))


def _gpu_use(columns: list[Any]) -> GpuUse:
    use = GpuUse(*columns)
    use.is_shared = bool(use.is_shared)
    return use


class ScopeTree:
    """The merged tables `names` and `scopes`."""

    def __init__(self, merge: Merge) -> None:
        self.parameters: dict[Name, int] = {}
        self.call_sites: dict[str, str] = {}  # a stack's id, by a range's name
        names = {}
        for id, *texts, parameters, call_site in merge.rows(f"{merge.names} ORDER BY name_id"):
            name = names[id] = Name(*texts)
            if parameters != UNKNOWN:
                self.parameters[name] = parameters
            if call_site:
                self.call_sites.setdefault(name.name, call_site)
        self._parents = {
            scope: (parent, names[id]) for scope, parent, id in merge.rows(merge.scopes)
        }
        self._scopes: dict[int, Scope] = {NO_SCOPE: ()}

    def __getitem__(self, id: int) -> Scope:
        unknown = [id]
        while unknown[-1] not in self._scopes:
            unknown.append(self._parents[unknown[-1]][0])
        for each in reversed(unknown[:-1]):
            parent, name = self._parents[each]
            self._scopes[each] = (*self._scopes[parent], name)
        return self._scopes[id]


def read_scopes(merge: Merge, tree: ScopeTree, groups: list[Group]) -> dict[Group, Scopes]:
    """The table `groups` gives each process's index in `groups`."""
    found: dict[Group, Scopes] = {}
    rows = merge.rows(f"""
        WITH totals AS (
            SELECT in_group, scope, {range_totals()}
            FROM ({merge.ranges}) JOIN groups USING (process) GROUP BY ALL),
        buckets AS (
            SELECT in_group, scope, bucket, {sums("calls")}
            FROM ({merge.histograms}) JOIN groups USING (process) GROUP BY ALL)
        FROM (SELECT in_group, scope, list(bucket), list(calls) FROM buckets GROUP BY ALL)
            JOIN totals USING (in_group, scope)
        ORDER BY in_group, scope""")
    for group, id, buckets, counts, calls, total, in_children, shortest, longest, *gpu in rows:
        scope, histogram = tree[id], Counter(dict(zip(buckets, counts, strict=True)))
        parameters = tree.parameters.get(scope[-1])
        timing = Timing(
            calls, total, in_children, shortest, longest, histogram, parameters, _gpu_use(gpu)
        )
        found.setdefault(groups[group], {})[scope] = timing
    return found


def read_each_step(merge: Merge, groups: list[Group]) -> Iterator[tuple[Group, Name, Timing]]:
    """Yields each numbered step, over all the processes of its group. Grouped ones are left out."""
    result = merge.database.execute(f"""
        SELECT in_group, name, number, list(duration), {sums("in_children", *GPU_SUMS)},
            {maxima(*GPU_MAXIMA)}
        FROM ({merge.steps(("in_children", *GPU_SUMS), GPU_MAXIMA)}) JOIN groups USING (process)
        WHERE kind = '{StepKind.STEP.value}' AND calls <= 1
        GROUP BY ALL ORDER BY in_group, name, number""")
    while rows := result.fetchmany(_ROWS_AT_ONCE):
        for group, name, number, durations, in_children, *gpu in rows:
            timing = Timing.of(np.array(durations))
            timing.in_children, timing.gpu = in_children, _gpu_use(gpu)
            title = name if number in (UNKNOWN, step_number_in(name)) else f"{name} {number}"
            yield groups[group], Name(title, "step"), timing
