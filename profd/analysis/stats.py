"""Builds the tables of `profctl stats`, as lists of rows, from a merged summary."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from profd.analysis.by_arg import timings_by_value
from profd.analysis.code_tree import code_rows
from profd.analysis.kernel_tables import gpu_rows, kernel_time_by_scope, kernel_timings
from profd.diagnosis.account import ALL_PHASES, account
from profd.diagnosis.job import QUERY, Job, program_jobs
from profd.errors import UsageError
from profd.events import RESERVED_ARGS, STEP
from profd.evidence import WITHOUT_LAYERS
from profd.gpu_names import CUDA_CALL, ON_A_STREAM
from profd.summaries.engine import QueryEngine
from profd.summaries.names import Name, unnumbered
from profd.summaries.reading.query import Query
from profd.summaries.reading.sampled_layers import step_count
from profd.summaries.reading.scopes import Scopes, by_name, regroup
from profd.summaries.reading.summary import Summary
from profd.summaries.timing import Timing
from profd.trace.catalog import Catalog

Row = dict[str, Any]
Tree = dict[tuple[Any, ...], Row]  # rows, by their path from a root; a flat table has paths of one
VIEWS = (
    "name",
    "op",
    "scope",
    "code",
    "rank",
    "step",
    "phase",
    "gpu",
    "kernel",
    "counter",
    "arg:NAME",
)
_TIMES = ("total", "self", "min", "max", "mean", "p50", "p90", "p99")
# The choices of --sort, and the column that each means.
_SORTS = {
    "name": "name",
    "count": "count",
    **{name: f"{name}_ms" for name in _TIMES},
    "gpu": "gpu_utilization",
    "energy": "energy_j",
}
_SORTS_OF_VIEW = {
    "code": {
        **{name: f"{name}_ms" for name in ("working", "self", "total", "running", "ranges")},
        **{name: name for name in ("count", "name")},
    },
    "scope": _SORTS | {"kernel": "kernel_ms"},
    "gpu": {
        "rank": "rank",
        **{name: f"{name}_ms" for name in ("span", "idle", "compute", "communication", "exposed")},
    },
    "kernel": {key: each for key, each in _SORTS.items() if key not in ("self", "gpu", "energy")},
    "phase": {"total": "total_ms", "share": "share", "name": "name"},
    "counter": {name: name for name in ("name", "count", "min", "max", "mean", "last")},
}
_SEARCHED = ("name", "file", "full_name")  # the keys in which --name looks
_STEPS_AT_ONCE = 20_000
_OPERATORS = ("operator", "cpu_op")  # the categories of profd's operators and torch.profiler's


def name_pattern(text: str | None) -> re.Pattern[str] | None:
    """The pattern for --name. It matches anywhere and in either case, and only * is special."""
    return re.compile(".*".join(map(re.escape, text.split("*"))), re.I) if text else None


@dataclass(frozen=True)
class Request:
    """The options of `stats`. Raises UsageError if they make no sense."""

    by: str = "name"
    sort: str | None = None
    reverse: bool = False
    name: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.by not in VIEWS and not self.arg:
            raise UsageError(f"there is no view by {self.by!r}; choose from {', '.join(VIEWS)}")
        if self.sort and self.sort not in (*self._sorts, *self._sorts.values()):
            choices = ", ".join(self._sorts)
            raise UsageError(f"the view by {self.by} has no {self.sort!r}; sort it by {choices}")
        if self.limit is not None and self.limit < 0:
            raise UsageError("the limit cannot be negative; 0 shows all the rows")

    @property
    def arg(self) -> str | None:
        """The NAME of the view by arg."""
        return self.by.removeprefix("arg:") if self.by.startswith("arg:") else None

    @property
    def _sorts(self) -> dict[str, str]:
        return _SORTS_OF_VIEW.get("kernel" if self.arg else self.by, _SORTS)

    @property
    def column(self) -> str:
        """The column to sort by."""
        default = {"code": "working", "counter": "name", "gpu": "rank"}.get(self.by, "total")
        return self._sorts.get(self.sort or default, self.sort or default)

    @property
    def query(self) -> Query:
        """What this view needs of the summaries."""
        if self.by == "phase":
            return replace(QUERY, code=False)
        return Query(
            group_by="rank" if self.by == "rank" else "job" if self.by == "step" else "nothing",
            scopes=self.by != "counter",
            every_step=self.by == "step",
            wanted=None if self.by in ("step", "counter") else name_pattern(self.name),
            counters=self.by == "counter",
            exact_counters=self.by == "counter",
            code=self.by == "code",
        )


def _gpu_columns(name: Name, timing: Timing) -> Row:
    """A row's GPU columns. They are empty for ranges that are too short for NVML to resolve."""
    use = timing.gpu
    # Steps follow one another, so together they are long enough even if each is too short.
    length = timing.total if name[:2] == STEP else timing.mean
    if use.time and length < use.resolution:
        return {"gpu_utilization": None, "energy_j": None, "gpu_note": "too short"}
    return {
        "gpu_utilization": None if use.utilization is None else round(use.utilization, 2),
        "energy_j": None if use.energy is None else round(use.energy, 3),
        "gpu_note": "shared" if use.is_shared else None,
    }


def _row_of(name: Name, timing: Timing) -> Row:
    quantiles = (timing.quantile(share) for share in (0.5, 0.9, 0.99))
    times = timing.total, timing.own, timing.shortest, timing.longest, timing.mean, *quantiles
    return {
        "name": name.name,
        "category": name.category,
        "domain": name.domain or None,
        "count": timing.count,
        **{f"{key}_ms": round(ns / 1e6, 6) for key, ns in zip(_TIMES, times, strict=True)},
        **_gpu_columns(name, timing),
    }


def _row_with_steps(name: Name, timing: Timing, steps: int) -> Row:
    """Adds the figures that mean the same whether or not layers were sampled."""
    return _row_of(name, timing) | {
        "per_step_ms": round(timing.total / steps / 1e6, 6) if steps else None,
        "recorded": timing.recorded,
    }


def sampling_note(rows: list[Row]) -> str | None:
    """What to say below a table in which `layer_period` left out some calls."""
    sampled = [row for row in rows if row.get("recorded", math.inf) < (row.get("count") or 0)]
    if not sampled and any(row.get("domain") == WITHOUT_LAYERS for row in rows):
        return (
            "layers were sampled (layer_period), and none of these calls has them; `profctl start "
            "--steps 5` records some"
        )
    if not sampled:
        return None
    share = sum(row["recorded"] for row in sampled) / sum(row["count"] for row in sampled)
    return (
        f"~ layers were sampled (layer_period): {100 * share:.2g}% of these calls were recorded, "
        "and their counts and totals are estimates"
    )


def _by_operator(scopes: Scopes) -> dict[Name, Timing]:
    operators = (item for item in scopes.items() if item[0][-1].category in _OPERATORS)
    return regroup(operators, lambda path: Name(path[-1].op or path[-1].name, path[-1].category))


def _counter_rows(summary: Summary, catalog: Catalog) -> Iterable[Row]:
    for (pid, name), level in summary.levels.items():
        process = catalog.processes[pid]
        yield {
            "name": name,
            "process": process.title,
            "pid": catalog.own_pids[pid] if process.is_program else None,
            "host": process.host,
            "unit": level.unit,
            "count": level.count,
            "min": level.lowest,
            "max": level.highest,
            "mean": level.mean,
            "last": level.last,
        }


def _scope_rows(summary: Summary, engine: QueryEngine) -> Tree:
    """Returns the rows of the view by scope.

    Kernels get no rows, and their time goes to the ranges that launched them. CUDA calls that a
    capture drew beside their thread get none either, since some range already has their time.
    """
    kernels = kernel_time_by_scope(engine)
    none = dict.fromkeys(("kernel_ms", "kernel_self_ms"))
    scopes = summary.all_scopes
    steps = step_count(scopes)
    return {
        path: _row_with_steps(path[-1], timing, steps)
        | {"scope": list(map(str, path[:-1])), "parameters": timing.parameters}
        | kernels.get(path, none)
        for path, timing in regroup(scopes.items(), unnumbered).items()
        if path[0].category not in (*ON_A_STREAM, CUDA_CALL)
    }


def _as_tree(rows: Iterable[Row]) -> Tree:
    """Makes a flat table a tree in which every row is a root."""
    return {(number,): row for number, row in enumerate(rows)}


def _rows(summary: Summary, engine: QueryEngine, by: str) -> Tree:
    if by == "scope":
        return _scope_rows(summary, engine)
    if by == "code":
        return code_rows(summary, by_name(summary.all_scopes))
    rows: Iterable[Row]
    if by == "counter":
        rows = _counter_rows(summary, engine.catalog)
    elif by == "rank":
        by_rank = summary.scopes.items()
        rows = ({"rank": rank} | row for rank, each in by_rank for row in _flat_rows(each, by_name))
    else:
        rows = _flat_rows(summary.all_scopes, _by_operator if by == "op" else by_name)
    return _as_tree(rows)


def _flat_rows(scopes: Scopes, group: Callable[[Scopes], dict[Name, Timing]]) -> list[Row]:
    steps = step_count(scopes)
    return [_row_with_steps(name, timing, steps) for name, timing in group(scopes).items()]


def _naturally(text: str) -> list[object]:
    """A sort key by which `step 9` comes before `step 10`."""
    parts = re.split("([0-9]+)", text)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def _ordered(rows: Tree, request: Request) -> list[tuple[Any, ...]]:
    """Sorts names up and figures down, unless reversed. Unknown values always come last."""
    column = request.column
    paths = sorted(rows, key=lambda path: _naturally(rows[path]["name"]))
    if request.by == "rank":
        paths.sort(key=lambda path: (rows[path]["rank"] is None, rows[path]["rank"]))
    if request.by == "code":
        paths.sort(key=lambda path: -(rows[path]["ranges_ms"] or 0))
    value: Callable[[Row], Any] = lambda row: row[column]  # noqa: E731
    if column == "name":
        value = lambda row: _naturally(row["name"])  # noqa: E731
    elif request.by == "rank" and not request.sort:  # the ranks of one name stay together
        totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        for row in rows.values():
            totals[row["name"], row["category"]] += row[column]
        value = lambda row: (totals[row["name"], row["category"]], row["name"])  # noqa: E731
    is_figure = column not in ("name", "rank")
    known = [path for path in paths if rows[path][column] is not None]
    known.sort(key=lambda path: value(rows[path]), reverse=is_figure != request.reverse)
    return known + [path for path in paths if rows[path][column] is None]


def arrange(summary: Summary, engine: QueryEngine, request: Request) -> tuple[list[Row], int]:
    """Returns the rows to show, and how many the limit left out. Not for steps or phases."""
    return _arranged(_rows(summary, engine, request.by), request)


def _arranged(rows: Tree, request: Request) -> tuple[list[Row], int]:
    """Sorts, filters and limits rows. The ancestors of each chosen row are kept too."""
    pattern = name_pattern(request.name)
    order = _ordered(rows, request)
    matches = [
        path
        for path in order
        if not pattern or any(pattern.search(rows[path].get(k) or "") for k in _SEARCHED)
    ]
    chosen = matches[: request.limit or None]
    shown = {path[:depth] for path in chosen for depth in range(1, len(path) + 1)} & rows.keys()
    positions = {path: position for position, path in enumerate(order)}
    in_order = sorted(shown, key=lambda p: [positions.get(p[: n + 1], -1) for n in range(len(p))])
    depth = request.by in ("scope", "code")
    table = [rows[path] | ({"depth": len(path) - 1} if depth else {}) for path in in_order]
    return table, sum(path not in shown for path in matches)


def _by_step(engine: QueryEngine, request: Request) -> tuple[list[Row], int]:
    """Applies the limit while the steps are read, since a job can have millions."""
    shown: list[Row] = []
    left_out = 0
    steps = engine.each_step(request.query)
    while some := list(islice(steps, _STEPS_AT_ONCE if request.limit else None)):
        shown += (
            {"job": job if isinstance(job, str) else f"(pid {job})"} | _row_of(name, timing)
            for job, name, timing in some
        )
        shown, more = _arranged(_as_tree(shown), request)
        left_out += more
    return shown, left_out


def _by_arg(catalog: Catalog, arg: str, request: Request) -> tuple[list[Row], int]:
    """Returns rows with no self time, since a range's children need not have the arg."""
    timings = timings_by_value(catalog, f"{arg}_" if arg in RESERVED_ARGS else arg)
    rows = (
        _row_of(name, timing) | {"value": value, "self_ms": None}
        for (name, value), timing in sorted(timings.items())
    )
    return _arranged(_as_tree(rows), request)


def _kernel_rows(engine: QueryEngine) -> list[Row]:
    of_ranges = ("domain", "self_ms", "gpu_utilization", "energy_j", "gpu_note")
    rows = (_row_of(name, timing) | more for name, timing, more in kernel_timings(engine))
    return [{key: value for key, value in row.items() if key not in of_ranges} for row in rows]


def by_phase(jobs: list[Job], request: Request) -> tuple[list[Row], int]:
    """Returns a row for each phase, added up over all the jobs."""
    times = sum(map(account, jobs), Counter[str]())
    rows: Tree = {
        (name,): {
            "name": name,
            "total_ms": round(times[name] / 1e6, 6),
            "share": round(times[name] / times.total(), 6),
        }
        for name in (ALL_PHASES if times else ())
    }
    return _arranged(rows, request)


def stats(engine: QueryEngine, request: Request) -> tuple[list[Row], int]:
    """Reads the summaries, and returns what `arrange` does."""
    if request.by == "step":
        return _by_step(engine, request)
    if request.arg:
        return _by_arg(engine.catalog, request.arg, request)
    if request.by in ("gpu", "kernel"):
        rows = gpu_rows(engine) if request.by == "gpu" else _kernel_rows(engine)
        return _arranged(_as_tree(rows), request)
    summary = engine.summarize(request.query)
    if request.by == "phase":
        return by_phase(program_jobs(engine, summary), request)
    return arrange(summary, engine, request)


def shows_launch_time(rows: Iterable[Row], catalog: Catalog) -> bool:
    """Whether the rows have layers, or a model's backward or optimizer, that ran on a GPU."""
    has_layers = any(row.get("category") in ("operator", "backward", "optimizer") for row in rows)
    return has_layers and any(process.gpus for process in catalog.processes.values())
