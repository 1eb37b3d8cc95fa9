"""Reads the tables of earlier summary formats as those of the current one, in SQL."""

from collections.abc import Callable

from profd.summaries.tables import SCHEMA, UNKNOWN, StepKind

_PHASES_OF_FORMAT_1 = "data, forward, backward, optimizer, communication, gc"
# In format 1 these read as 0 or false, but for `dry`, where 0 would say that the GPU was busy.
_NEW_IN_FORMAT_2 = {
    "steps": (
        *("checkpoint", "compile", "evaluation", "dry", "cpu_time", "run_queue", "skipped"),
        *("samples", "tokens", "flops", "input_samples", "input_tokens", "input_size", "memory"),
    ),
    "samples": ("is_runnable",),
}


def upgraded(table: str, format: int, rows_of: Callable[[str], str]) -> str:
    """Returns a query for a table's rows. `rows_of` gives one for a table as it is stored."""
    if format >= 2:
        return rows_of(table)
    if table == "phases":  # only those within steps are known
        return f"""
            SELECT part, process, phase AS name, start, start + duration + gaps AS stop, total
            FROM ({rows_of("steps")}) UNPIVOT (total FOR phase IN ({_PHASES_OF_FORMAT_1}))
            WHERE total > 0 AND kind IN ('{StepKind.STEP.value}', '{StepKind.NAMED.value}')"""
    if table == "stalls":
        columns = ", ".join(f"NULL::{kind} AS {name}" for name, kind in SCHEMA[table].items())
        return f"SELECT 0::BIGINT AS part, {columns} WHERE false"
    added = (
        f", ({UNKNOWN if name == 'dry' else 0})::{SCHEMA[table][name]} AS {name}"
        for name in _NEW_IN_FORMAT_2.get(table, ())
    )
    return f"SELECT *{''.join(added)} FROM ({rows_of(table)})"
