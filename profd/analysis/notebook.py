"""`profd.load`: the analysis commands, for use from Python."""

import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

from profd.analysis import stats, tables
from profd.analysis.inputs import Filters, open_catalog
from profd.diagnosis.advice import advise
from profd.errors import Error
from profd.summaries.engine import QueryEngine, open_engine

_Name = str | os.PathLike[str]


def _several(value: Any) -> list[Any]:
    """A list, from one value, several or None."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


class Traces:
    """Each method returns a list of dicts, as its command prints with `--format json`."""

    def __init__(self, engine: QueryEngine) -> None:
        self._engine = engine

    def __repr__(self) -> str:
        catalog = self._engine.catalog
        return f"<profd traces: {len(catalog.files)} files, {len(catalog.processes)} processes>"

    def stats(
        self,
        by: str = "name",
        *,
        sort: str | None = None,
        reverse: bool = False,
        name: str | None = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        return stats.stats(self._engine, stats.Request(by, sort, reverse, name, limit))[0]

    def sql(self, query: str) -> list[dict[str, Any]]:
        with tables.query(self._engine, query, lambda: None) as (columns, rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]

    def advise(self) -> list[dict[str, Any]]:
        return [finding.as_row() for finding in advise(self._engine)]


def load(
    paths: _Name | Iterable[_Name] | None = None,
    *,
    executor: Executor | None = None,
    last: str | float | None = None,
    since: str | None = None,
    until: str | None = None,
    pid: int | Iterable[int] | None = None,
    rank: int | Iterable[int] | None = None,
    job: str | Iterable[str] | None = None,
    host: str | Iterable[str] | None = None,
) -> Traces:
    """Choose traces as the commands do. `executor` reads those that need a summary."""
    jobs = [str(each) for each in _several(job)]
    since, until = since and str(since), until and str(until)  # a datetime's text will do
    filters = Filters(last, since, until, _several(pid), _several(rank), jobs, _several(host))
    with ExitStack() as stack:
        catalog = stack.enter_context(open_catalog(list(map(os.fspath, _several(paths))), filters))
        if not catalog.files:
            raise Error(catalog.explain_emptiness())
        traces = Traces(stack.enter_context(open_engine(catalog, executor)))
        weakref.finalize(traces, stack.pop_all().close)  # files may come through the daemon
    return traces
