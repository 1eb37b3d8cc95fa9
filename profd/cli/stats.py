"""Add up the time in the traces.

examples:
  profctl stats --last 10m
  profctl stats job:4711 --by scope --limit 100
  profctl stats job:4711 --by phase
  profctl stats torch_trace.json.gz --by gpu
  profctl stats --last 1h --by arg:route --sort p99
  profctl stats trace.json.gz --name attn --sort p99 --format csv
"""

import argparse
import sys
import textwrap
from collections.abc import Callable
from operator import itemgetter

from profd.analysis.by_arg import MAX_VALUES, OTHER_VALUES
from profd.analysis.stats import (
    VIEWS,
    Request,
    Row,
    by_phase,
    sampling_note,
    shows_launch_time,
    stats,
)
from profd.cli import output, traces
from profd.cli.output import milliseconds
from profd.cli.terminal import note, table_lines, truncate, width_of
from profd.diagnosis.account import pace
from profd.diagnosis.job import Job, program_jobs
from profd.gpu_names import LAUNCH_TIME_NOTE, title_of
from profd.summaries.names import OTHER_NAMES
from profd.text import count, printable
from profd.units import about_size

_DEFAULT_TABLE_ROWS = 30
_MIN_RUNNABLE_SHARE = 0.05  # of the first row's time, for that column to be shown
_MAX_LAUNCHER_WIDTH = 32  # columns
_MAX_PACES = 5  # jobs whose step times are shown
_WIDE_TERMINAL = 140  # columns; a narrower one gets fewer percentiles

_Columns = dict[str, Callable[[Row], object]]  # each heading, and the function that gives its cells

_KERNEL_NAMES: _Columns = {
    "LAUNCHED BY": lambda row: row["range"] and truncate(row["range"], _MAX_LAUNCHER_WIDTH),
    "KERNEL": itemgetter("name"),
}
# The footnote for each value of a row's gpu_note.
_GPU_NOTES = {
    "shared": "* another process used the GPU too, and these figures include its work",
    "too short": "short: these ranges are briefer than the GPU's counters can resolve",
}
_KERNELS_NOTE = "KERNELS: the GPU's time for what it launched, in the steps that have kernels"
_NO_KERNELS = "kernels; `profctl start --steps 5 --kernels` captures them"
# What the traces lack when a view has no rows.
_MISSING_BY_VIEW = {
    "op": "operators; profd.op() makes them{with_torch}",
    "step": "steps; profd.step() makes them{with_torch}",
    "phase": "programs",
    "code": "samples or call sites",
    "counter": "counters",
    "gpu": _NO_KERNELS,
    "kernel": _NO_KERNELS,
}


def configure(parser: argparse.ArgumentParser) -> None:
    traces.add_arguments(parser)
    parser.add_argument(
        "--by", default="name", metavar="VIEW", help=f"what a row is: {', '.join(VIEWS)}"
    )
    parser.add_argument(
        "--sort",
        metavar="S",
        help="total, self, count, min, max, mean, p50, p90, p99, gpu, energy or name; "
        "some views have others",
    )
    parser.add_argument("--reverse", action="store_true", help="smallest first, or Z to A")
    parser.add_argument("--name", metavar="TEXT", help="only names that hold this; * is any text")
    parser.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help=f"0 for all; a table's default is {_DEFAULT_TABLE_ROWS}",
    )
    output.add_format(parser)
    traces.add_cluster(parser)


def _time_columns(*names: str) -> _Columns:
    def column(key: str) -> Callable[[Row], object]:
        return lambda row: milliseconds(row[key])

    return {name.upper(): column(f"{name}_ms") for name in names}


def _integer_cell(key: str) -> Callable[[Row], object]:
    return lambda row: None if row[key] is None else f"{row[key]:,}"


def _count_cell(row: Row) -> str:
    is_estimate = row.get("recorded", row["count"]) < row["count"]
    return f"{'~' * is_estimate}{row['count']:,}"


def _gpu_cell(key: str, text: str) -> Callable[[Row], object]:
    def cell(row: Row) -> str | None:
        if row[key] is None:
            return "short" if row["gpu_note"] == "too short" else None
        return text.format(row[key]) + ("*" if row["gpu_note"] == "shared" else "")

    return cell


def _counter_cell(key: str) -> Callable[[Row], object]:
    def cell(row: Row) -> str:
        value, unit = row[key], row["unit"]
        if unit.startswith("bytes"):
            return f"{about_size(value)}{unit.removeprefix('bytes')}"
        number = f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
        return number if unit in ("value", "mask") else f"{number} {unit}"

    return cell


def _title(row: Row) -> str:
    name = f"{row['domain']}: {row['name']}" if row.get("domain") else row["name"]
    name = title_of(name, row["category"])
    if "value" in row:
        name += f"  {row['value']}"
    if ranges := row.get("ranges"):
        name += f"  [{', '.join(ranges[:2])}{', …' * (len(ranges) > 2)}]"
    return str("  " * row.get("depth", 0) + name)


def _counter_title(row: Row) -> str:
    pid = "" if row["pid"] is None else f" ({row['pid']})"
    return f"{row['process']}{pid}: {row['name']}"


def _idle_cell(row: Row) -> str:
    return f"{row['idle_ms'] / (row['span_ms'] or 1):.0%}"


def _overlap_cell(row: Row) -> str | None:
    return None if row["overlap_percent"] is None else f"{row['overlap_percent']:.0f}%"


def _gpu_title(row: Row) -> str:
    return f"{row['name']} of {row['process']} ({row['pid']})"


def _idle_lines(row: Row) -> list[str]:
    """Returns the lines below the table of GPUs: one GPU's longest gaps and costliest waits."""
    found = [f"{_gpu_title(row)} was idle longest for:"] * bool(row["longest_gaps"])
    found += (f"{milliseconds(gap['idle_ms']):>10}  {gap['doing']}" for gap in row["longest_gaps"])
    found += ["Its idle time after the CPU had waited for it:"] * bool(row["waits"])
    found += (
        f"{milliseconds(wait['idle_ms']):>10}  {wait['count']:,} {wait['call']} in {wait['where']}"
        for wait in row["waits"]
    )
    return ["", *map(printable, found)]


def _columns(rows: list[Row], by: str, is_narrow: bool, sorted_by: str) -> _Columns:
    if by == "counter":
        figures = {key.upper(): _counter_cell(key) for key in ("mean", "min", "max", "last")}
        return figures | {"COUNTER": _counter_title}
    if by == "phase":
        share: _Columns = {"SHARE": lambda row: f"{row['share']:.1%}"}
        return share | _time_columns("total") | {"PHASE": itemgetter("name")}
    if by == "gpu":
        times = _time_columns("span", "compute", "communication", "exposed", "idle")
        return times | {"IDLE %": _idle_cell, "OVERLAP": _overlap_cell, "GPU": _gpu_title}
    if by == "kernel":
        counts = {"SHARE": lambda row: f"{row['share']:.1%}", "COUNT": _integer_cell("count")}
        return counts | _time_columns("total", "mean", "max") | _KERNEL_NAMES
    columns: _Columns = {key.upper(): itemgetter(key) for key in ("rank", "job") if key in rows[0]}
    if by == "code":
        columns |= _time_columns("total", "self", "running")
        if any(
            (row["runnable_ms"] or 0) > _MIN_RUNNABLE_SHARE * (row["total_ms"] or 0)
            for row in rows[:1]
        ):
            columns |= _time_columns("runnable")
        columns["CALLS"] = _integer_cell("count")
        return columns | _time_columns("ranges") | {"CODE": _title}
    spread = ["min", "p50", "p90", "p99", "max"]
    if is_narrow or by == "scope":
        spread = [key for key in spread if key == "p99" or f"{key}_ms" == sorted_by]
    columns["COUNT"] = _count_cell
    if "value" in rows[0]:
        return columns | _time_columns("total", "mean", *spread) | {"NAME AND VALUE": _title}
    if sampling_note(rows) and any(row.get("per_step_ms") for row in rows):
        columns["PER STEP"] = lambda row: milliseconds(row["per_step_ms"])
    columns |= _time_columns("total", "self", "mean", *spread)
    if any(row.get("kernel_ms") for row in rows):
        columns["KERNELS"] = lambda row: milliseconds(row["kernel_ms"])
    if any(row.get("parameters") for row in rows):
        columns["PARAMS"] = _integer_cell("parameters")
    if any(row["gpu_note"] or row["gpu_utilization"] is not None for row in rows):
        columns["GPU"] = _gpu_cell("gpu_utilization", "{:.0f}%")
        columns["ENERGY"] = _gpu_cell("energy_j", "{:,.0f} J")
    return columns | {"NAME": _title}


def lines(rows: list[Row], by: str, width: int | None, sorted_by: str = "") -> list[str]:
    """Formats the rows of one view as a table, with its footnotes."""
    is_narrow = width is not None and width < _WIDE_TERMINAL
    columns = _columns(rows, by, is_narrow, sorted_by)
    cells = ([cell(row) for cell in columns.values()] for row in rows)
    notes = [
        text for key, text in _GPU_NOTES.items() if any(r.get("gpu_note") == key for r in rows)
    ]
    if any(row.get("kernel_ms") for row in rows):
        notes.append(_KERNELS_NOTE)
    if sampled := sampling_note(rows):
        notes += textwrap.wrap(sampled, width or _WIDE_TERMINAL)
    if by == "gpu":
        notes += _idle_lines(max(rows, key=itemgetter("idle_ms")))
    figures = range(len(columns) - (len(_KERNEL_NAMES) if by == "kernel" else 1))
    return table_lines(list(columns), cells, width, figures) + notes


def pace_lines(jobs: list[Job]) -> list[str]:
    """A line with the step time and the throughput of each job that has steps."""
    paces = [(job, each) for job in jobs if (each := pace(job))]
    return [f"Job {job.group}: {each}" if len(jobs) > 1 else str(each) for job, each in paces]


def run(arguments: argparse.Namespace) -> None:
    is_table = arguments.format == "table"
    limit = _DEFAULT_TABLE_ROWS if arguments.limit is None and is_table else arguments.limit
    request = Request(arguments.by, arguments.sort, arguments.reverse, arguments.name, limit)
    with traces.open_engine(arguments) as engine:
        jobs = []
        if request.by == "phase":
            jobs = program_jobs(engine, engine.summarize(request.query))
        rows, more = by_phase(jobs, request) if jobs else stats(engine, request)
        has_torch = any(
            "torch" in dict(each.versions) for each in engine.catalog.processes.values()
        )
        has_launch_time = shows_launch_time(rows, engine.catalog)
        lost = sum(sum(part.lost.values()) for part in engine.catalog.presence.values())
    if not is_table:
        output.print_rows(arguments.format, rows)
    elif rows:
        print(*lines(rows, request.by, width_of(sys.stdout), request.column), sep="\n", flush=True)
    for line in pace_lines(jobs[:_MAX_PACES]):
        print(printable(line), file=sys.stdout if is_table else sys.stderr, flush=True)
    if not rows:
        missing = _MISSING_BY_VIEW.get(request.by, "ranges; `--by code` shows the samples")
        missing = missing.format(with_torch=", as does `profctl run --torch`" * (not has_torch))
        missing = f"range with the arg {request.arg!r}" if request.arg else missing
        note(
            f"no name holds {request.name!r}" if request.name else f"these traces have no {missing}"
        )
    if has_launch_time:
        note(LAUNCH_TIME_NOTE)
    if more and is_table:
        note(f"{count(more, 'more row')}; --limit 0 shows all")
    if any(row["name"] == OTHER_NAMES.name for row in rows):
        note(f"there are too many names to keep: the smallest count as {OTHER_NAMES.name}")
    if any(row.get("value") == OTHER_VALUES for row in rows):
        note(f"a name has over {MAX_VALUES:,} values: the smallest count as {OTHER_VALUES}")
    if lost:
        note(f"these traces lost {count(lost, 'event')}; `profctl advise` says why")
