"""Reads a trace back into batches, like those that the daemon wrote it from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from profd.errors import Error
from profd.events import (
    DEFAULT_CATEGORIES,
    NO_DETAILS,
    ROW,
    SAMPLE_LABELS,
    WAITING,
    Batch,
    Details,
    Ending,
    Kind,
    Label,
    TrackKind,
)
from profd.stacks import Stack
from profd.trace.catalog import TraceFile, foreign_batches
from profd.trace.loader import PHASES, Loader

# `variant` stands for all that makes up an event's label and details. Few events differ in it, so
# the costly work on JSON is done once for each.
_EVENTS = r"""
CREATE OR REPLACE TEMP VIEW with_variants AS
SELECT *, hash(ph, name, cat, members) AS variant FROM (
    SELECT rowid AS row, *, CASE ph
        WHEN 'C' THEN regexp_extract(args, '^\{\s*"(.*)"\s*:', 1)
        WHEN 'P' THEN concat(args->>'state', ' ', args->>'stack_id')
        ELSE members_after_id(args, id) END AS members
    FROM current WHERE ph != 'M')
"""
_ROWS = f"""
SELECT row, variant, pid, start, earlier, coalesce(id, 0) AS id, coalesce(tid, 0) AS tid,
    CASE ph WHEN 'i' THEN {Kind.MARK:d} WHEN 'C' THEN {Kind.COUNTER:d} WHEN 'P' THEN {Kind.SAMPLE:d}
        ELSE {Kind.RANGE:d} END::UTINYINT AS kind,
    if(ph = 'P', coalesce(TRY_CAST(args->>'weight' AS BIGINT), 0) * 1000, stop) AS "end",
    if(ph = 'C', coalesce(TRY_CAST(regexp_extract(args, ':([^:]*)\\}}$', 1) AS DOUBLE), 'nan'), 0)
        AS value,
    track_kind AS track,
    coalesce(CASE WHEN ph = 'P' THEN task_of(args->>'track')
        WHEN track_kind = {TrackKind.TASK:d} THEN task_of(track) END, 0) AS task,
    CASE WHEN continues THEN {Ending.CONTINUES:d} WHEN unfinished THEN {Ending.UNFINISHED:d}
        WHEN failed THEN {Ending.FAILED:d} ELSE {Ending.FINISHED:d} END::UTINYINT AS ending
FROM with_variants WHERE start IS NOT NULL
"""
_VARIANTS = """
SELECT ph, coalesce(name, ''), category(ph, cat, args), coalesce(arg(args, 'domain'), ''),
    coalesce(arg(args, 'op'), ''), arg(args, 'stack_id'), encode(members)
FROM with_variants JOIN first_rows USING (row) ORDER BY number
"""
_CALL_SITES = """
SELECT args->>'name', args->>'stack_id' FROM current
WHERE ph = 'M' AND name = 'profd_call_site' ORDER BY ALL
"""
_LABELS_BY_STATE = {label.name.encode(): label for label in SAMPLE_LABELS}
_ROWS_AT_ONCE = 20_000  # that become Python objects


def read_batches(
    loader: Loader, file: TraceFile, window: tuple[int, int] | None = None
) -> Iterator[Batch]:
    """Yields the selected processes' events, with the file's own pids and monotonic times.

    With a `window` on that clock, events far from it may be left out. Colours, flows and depths
    always are, as are the names of threads.
    """
    try:
        if converted := foreign_batches(file.source):
            yield from (each for each in converted if each.process.pid in file.pids)
            return
    except (OSError, Error) as error:
        file.source.fail(error)
        return
    own = replace(file, base=file.header.profd.monotonic_ns, pids={pid: pid for pid in file.pids})
    if (stacks := loader.load(own, PHASES, window)) is None:
        return
    database = loader.database
    columns: Any = database.execute(_EVENTS).execute(_ROWS).fetchnumpy()
    _, firsts, variants = np.unique(columns.pop("variant"), return_index=True, return_inverse=True)
    database.register(
        "first_rows", {"row": columns.pop("row")[firsts], "number": np.arange(len(firsts))}
    )
    labels, label_of_variant, details = _variants(loader, stacks)
    sites = {
        name: stacks[key] for name, key in database.execute(_CALL_SITES).fetchall() if key in stacks
    }
    call_sites = {n: sites[label.name] for n, label in enumerate(labels) if label.name in sites}
    database.execute("DROP VIEW with_variants; DROP TABLE current")

    rows = np.zeros(len(variants), ROW)
    rows["label"], rows["details"] = np.array(label_of_variant, np.int64)[variants], variants + 1
    for name in ("start", "end", "id", "tid", "task", "kind", "track", "ending"):
        rows[name] = columns.pop(name)
    is_counter = rows["kind"] == Kind.COUNTER
    rows["end"][is_counter] = columns["value"][is_counter].view(np.int64)

    boundaries = np.where(columns["earlier"] > 0, rows["start"] + columns["earlier"], 0)
    keys = boundaries, rows["kind"], columns["pid"]
    order = np.lexsort(keys)
    changes = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    for part in filter(len, np.split(order, np.flatnonzero(changes) + 1)):
        process = file.manifest.processes[int(columns["pid"][part[0]])]
        boundary = int(boundaries[part[0]])
        yield Batch(
            process,
            rows.take(part),
            labels,
            details,
            rotation_boundary=boundary,
            call_sites=call_sites,
        )


def _variants(
    loader: Loader, stacks: dict[str, Stack]
) -> tuple[list[Label], list[int], list[Details]]:
    """Returns the distinct labels, each variant's index among them, and the details."""
    labels: dict[Label, int] = {}
    numbers, details = [], [NO_DETAILS]
    result = loader.database.execute(_VARIANTS)
    while rows := result.fetchmany(_ROWS_AT_ONCE):
        for phase, name, category, domain, op, stack_id, members in rows:
            if phase == "P":
                label, members = _LABELS_BY_STATE.get(members.partition(b" ")[0], WAITING), b""
            elif phase == "C":
                label = Label(
                    name, category or DEFAULT_CATEGORIES[Kind.COUNTER], unit=members.decode()
                )
                members = b""
            else:
                label = Label(name, category, domain, op=op)
            numbers.append(labels.setdefault(label, len(labels)))
            details.append(Details(members, stack=stacks.get(stack_id)))
    return list(labels), numbers, details
