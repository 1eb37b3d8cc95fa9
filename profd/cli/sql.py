"""Query the traces, in DuckDB's SQL. `DESCRIBE ranges` lists a table's columns.

tables: steps, ranges, kernels, marks, counters, samples, frames, processes

examples:
  profctl sql "SELECT name, max(duration_ms) FROM ranges GROUP BY ALL ORDER BY 2 DESC" --last 1h
  profctl sql "SELECT time, value FROM counters WHERE name = 'power'" job:4711 --format csv
"""

import argparse
import itertools
from decimal import Decimal

from profd.analysis.tables import query
from profd.cli import output, traces
from profd.cli.terminal import Progress, note, print_table

_MAX_TABLE_ROWS = 1000  # a table is held in memory, to align its columns


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY")
    traces.add_arguments(parser)
    output.add_format(parser)


def _cell(value: object) -> object:
    return f"{value:.10g}" if isinstance(value, float) else output.cell(value)


def run(arguments: argparse.Namespace) -> None:
    with (
        traces.open_engine(arguments) as engine,
        Progress(sum(file.has_detail for file in engine.catalog.files), "file") as progress,
        query(engine, arguments.query, progress.advance) as (columns, rows),
    ):
        if arguments.format != "table":
            output.print_data(arguments.format, columns, rows)
            return
        shown = list(itertools.islice(rows, _MAX_TABLE_ROWS))
        figures = {
            index
            for row in shown
            for index, value in enumerate(row)
            if isinstance(value, int | float | Decimal)
        }
        print_table(columns, (list(map(_cell, row)) for row in shown), figures)
        if next(rows, None):
            note(f"a table stops at {_MAX_TABLE_ROWS:,} rows; --format csv gives them all")
