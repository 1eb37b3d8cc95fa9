"""Show how the steps changed from A to B and why, and what got slower or faster beyond noise.

examples:
  profctl diff job:4711 job:4712
  profctl diff main.json.gz branch.json.gz --fail-above 5%
"""

import argparse
import re
import sys
from collections import Counter

from profd.analysis.diff import MIN_CALLS, diff
from profd.analysis.stats import Row, shows_launch_time
from profd.cli import output, traces
from profd.cli.output import milliseconds
from profd.cli.terminal import note, print_table
from profd.errors import Error, UsageError
from profd.gpu_names import LAUNCH_TIME_NOTE, title_of
from profd.text import count, printable

_MAX_ROWS = 40  # in a table; the other formats have them all


def _percent(text: str) -> float:
    if match := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]*)?)\s*%\s*", text):
        return float(match[1])
    raise argparse.ArgumentTypeError(f"expected a percentage such as 5%, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a file, a folder, a glob or job:ID")
    parser.add_argument("after", metavar="B", help="the same")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if a name got this much slower",
    )
    parser.add_argument("--name", metavar="TEXT", help="only names that hold this; * is any text")
    output.add_format(parser)
    traces.add_filters(parser)


def _cells(row: Row) -> list[object]:
    key = "mean" if row["basis"] == "mean" else "p50"
    change = row["verdict"] if row["basis"] is None else f"{row['change_percent']:+.0f}%"
    name = title_of(row["name"], row["category"])
    if key == "mean":
        name += " (by the mean: its tail changed)"
    return [
        change,
        *(milliseconds(row[f"{side}_{key}_ms"]) for side in "ab"),
        *(f"{row[f'{side}_count']:,}" for side in "ab"),
        name,
    ]


def _print_table_of_changes(rows: list[Row]) -> None:
    verdicts = Counter(row["verdict"] for row in rows)
    changed = [row for row in rows if row["verdict"] not in ("same", "general", "too few")]
    if changed:
        heading = ["CHANGE", "MEDIAN A", "MEDIAN B", "CALLS A", "CALLS B", "NAME"]
        print_table(heading, map(_cells, changed[:_MAX_ROWS]), range(5))
    if len(changed) > _MAX_ROWS:
        note(f"{count(len(changed) - _MAX_ROWS, 'more change')}; --format csv shows all")
    if verdicts["general"]:
        note(f"{count(verdicts['general'], 'name')} only changed as most layers did")
    note(f"{count(verdicts['same'], 'name')} stayed within the noise")
    if verdicts["too few"]:
        note(f"{count(verdicts['too few'], 'name')} had fewer than {MIN_CALLS} calls to judge by")


def run(arguments: argparse.Namespace) -> None:
    if arguments.job and "job:" in (arguments.before[:4], arguments.after[:4]):
        raise UsageError(
            "--job would add that job to both sides; leave it out, or give two folders"
        )
    with (
        traces.open_engine(arguments, traces=[arguments.before]) as before,
        traces.open_engine(arguments, traces=[arguments.after]) as after,
    ):
        opening, rows = diff(before, after, arguments.name)
        has_launch_time = shows_launch_time(rows, after.catalog)
    if opening:
        file = sys.stdout if arguments.format == "table" else sys.stderr
        print(*map(printable, opening), "", sep="\n", file=file, flush=True)
    if arguments.format == "table":
        _print_table_of_changes(rows)
    else:
        output.print_rows(arguments.format, rows)
    if has_launch_time:
        note(LAUNCH_TIME_NOTE)
    if (limit := arguments.fail_above) is None:
        return
    if not any(row["verdict"] in ("slower", "faster", "general", "same") for row in rows):
        raise Error(f"nothing could be compared: no name has {MIN_CALLS} calls in both A and B")
    if slower := [row for row in rows if (row["change_percent"] or 0) > limit]:
        names = ", ".join(f"{row['name']} ({row['change_percent']:+.0f}%)" for row in slower[:3])
        raise Error(f"{count(len(slower), 'name')} got more than {limit:g}% slower: {names}")
