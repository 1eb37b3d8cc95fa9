"""The TRACE arguments and filters of every command that reads traces."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from profd.analysis import inputs
from profd.analysis.inputs import Filters
from profd.cli.terminal import Progress
from profd.errors import Error
from profd.summaries.catalog import SummaryCatalog

if TYPE_CHECKING:
    from profd.summaries.engine import QueryEngine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces",
        nargs="*",
        metavar="TRACE",
        help="a file, a folder, a glob or job:ID; with none, all your traces up to now",
    )
    add_filters(parser)


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters")
    group.add_argument("--last", metavar="D", help="only the last D before now, such as 10m")
    group.add_argument("--since", metavar="T", help="a local time: 14:05, or 2026-03-01T14:05:30")
    group.add_argument("--until", metavar="T", help="the same")
    for name, kind in (("pid", int), ("rank", int), ("job", str), ("host", str)):
        group.add_argument(
            f"--{name}", type=kind, action="append", default=[], help="may be repeated"
        )


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dask", metavar="ADDRESS", help="summarize traces on this scheduler's workers"
    )


def open_catalog(
    arguments: argparse.Namespace, ignore: Path | None = None, traces: list[str] | None = None
) -> AbstractContextManager[SummaryCatalog]:
    """Opens the traces that the arguments select, or `traces` if given.

    `ignore` is the command's own output file, which may be in a folder that it reads.
    """
    filters = Filters(**{each.name: getattr(arguments, each.name) for each in fields(Filters)})
    return inputs.open_catalog(traces or arguments.traces, filters, ignore)


@contextmanager
def _cleaning_up_at_sigterm() -> Iterator[None]:
    """Exits by an exception, so that the copies of summaries in TMPDIR are removed."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def open_engine(
    arguments: argparse.Namespace,
    ignore: Path | None = None,
    traces: list[str] | None = None,
    with_source: bool = True,
) -> Iterator["QueryEngine"]:
    """Like `open_catalog`, but gives a query engine. Raises Error if there are no files."""
    from profd.analysis.cluster import executor_at
    from profd.summaries import engine

    with _cleaning_up_at_sigterm(), open_catalog(arguments, ignore, traces) as catalog:
        if not catalog.files:
            raise Error(catalog.explain_emptiness())
        with (
            executor_at(getattr(arguments, "dask", None)) as executor,
            Progress(0, "file") as progress,
            engine.open_engine(catalog, executor, progress.show, with_source) as opened,
        ):
            yield opened
