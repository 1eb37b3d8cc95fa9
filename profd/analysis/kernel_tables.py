"""The rows of `stats --by gpu` and `--by kernel`, and the SQL table `kernels`."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from profd.diagnosis.gaps import describe_gap, place_in
from profd.kernels.loading import profiles_of
from profd.kernels.profile import NONE, Profile
from profd.kernels.timeline import Timeline, timelines_of, total, without_steps
from profd.summaries.engine import QueryEngine
from profd.summaries.names import Name, Scope
from profd.summaries.tables import UNKNOWN, Table, length
from profd.summaries.timing import Timing

_MAX_GAPS = 5  # in a GPU's row, and as many places that waited for it


def _ms(ns: float) -> float:
    return round(ns / 1e6, 6)


def _wait_rows(gpus: list[Timeline]) -> list[dict[str, Any]]:
    calls, costs = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for gpu in gpus:
        for wait in gpu.waits:
            place = wait.call, place_in(gpu.profile, wait.scope, wait.times)
            calls[place] += wait.calls
            costs[place] += wait.cost
    return [
        {"call": call, "where": where, "count": calls[call, where], "idle_ms": _ms(cost)}
        for (call, where), cost in costs.most_common(_MAX_GAPS)
    ]


def _gpu_row(engine: QueryEngine, gpus: list[Timeline]) -> dict[str, Any]:
    """Adds up `gpus`, the captures of one GPU. The time between captures is not counted."""
    pid, device = gpus[0].profile.pid, gpus[0].device
    process = engine.catalog.processes[pid]
    communication = sum(total(each.communication) for each in gpus)
    exposed = sum(each.exposed for each in gpus)
    streams = [each.stream_gaps() for each in gpus]
    gaps = [(gap, each) for each in gpus for gap in each.longest_gaps(_MAX_GAPS)]
    gaps.sort(key=lambda each: each[0].start - each[0].stop)
    return {
        "name": f"GPU {device}",
        "device": device,
        "process": process.title,
        "pid": engine.catalog.own_pids[pid],
        "host": process.host,
        "rank": process.rank,
        "steps": sum(len(each.profile.steps) for each in gpus),
        "count": sum(length(each.records) for each in gpus),
        "span_ms": _ms(sum(each.span for each in gpus)),
        "idle_ms": _ms(sum(each.idle for each in gpus)),
        "compute_ms": _ms(sum(total(each.compute) for each in gpus)),
        "communication_ms": _ms(communication),
        "exposed_ms": _ms(exposed),
        "overlap_percent": round(100 * (1 - exposed / communication), 2) if communication else None,
        "stream": streams[0].stream,
        "host_wait_ms": _ms(sum(each.host for each in streams)),
        "kernel_wait_ms": _ms(sum(each.kernel for each in streams)),
        "other_wait_ms": _ms(sum(each.other for each in streams)),
        "longest_gaps": [
            {"time_ns": gap.start, "idle_ms": _ms(gap.stop - gap.start)}
            | {"doing": describe_gap(each.profile, gap)}
            for gap, each in gaps[:_MAX_GAPS]
        ],
        "waits": _wait_rows(gpus),
    }


def gpu_rows(engine: QueryEngine) -> list[dict[str, Any]]:
    """A row for each GPU of each process."""
    processes, own_pids = engine.catalog.processes, engine.catalog.own_pids
    gpus: defaultdict[object, list[Timeline]] = defaultdict(list)
    for profile in profiles_of(engine):
        process = processes[profile.pid]
        for gpu in timelines_of(profile):
            gpus[process.host, own_pids[profile.pid], process.rank, gpu.device].append(gpu)
    return [_gpu_row(engine, each) for each in gpus.values()]


def _launchers(profile: Profile) -> list[str | None]:
    """The name of the range that launched each record."""
    rows = profile.records["launcher"].tolist()
    scopes = (without_steps(profile.scope_of(row)) for row in rows)
    return [scope[-1].name if scope else None for scope in scopes]


def kernel_timings(engine: QueryEngine) -> list[tuple[Name, Timing, dict[str, Any]]]:
    """Each kernel, copy and set, with its durations and the other keys of its row."""
    durations: defaultdict[Name, list[int]] = defaultdict(list)
    launchers: defaultdict[Name, Counter[str | None]] = defaultdict(Counter)
    full_names: dict[Name, str] = {}
    for profile in profiles_of(engine):
        records, name_of = profile.records, profile.ranges.name_of
        full_names |= {name_of(number): text for number, text in profile.full_names.items()}
        times = (records["stop"] - records["start"]).tolist()
        names = map(name_of, records["name"].tolist())
        for name, time, launcher in zip(names, times, _launchers(profile), strict=True):
            durations[name].append(time)
            launchers[name][launcher] += time
    whole = max(sum(map(sum, durations.values())), 1)
    return [
        (
            name,
            Timing.of(np.array(times)),
            {
                "share": round(sum(times) / whole, 6),
                "range": launchers[name].most_common(1)[0][0],
                "full_name": full_names.get(name, name.name),
            },
        )
        for name, times in durations.items()
    ]


def kernel_time_by_scope(engine: QueryEngine) -> dict[Scope, dict[str, float]]:
    """The keys that `stats --by scope` gains, for each scope that launched anything."""
    whole, own = Counter[Scope](), Counter[Scope]()
    for profile in profiles_of(engine):
        more, more_own = profile.time_by_scope()
        whole.update(more)
        own.update(more_own)
    return {
        scope: {"kernel_ms": _ms(time), "kernel_self_ms": _ms(own[scope])}
        for scope, time in whole.items()
    }


_CREATE = """
CREATE TABLE own_kernels (
    process BIGINT, device BIGINT, stream BIGINT, name VARCHAR, full_name VARCHAR, kind VARCHAR,
    time_ns BIGINT, time TIMESTAMP, end_ns BIGINT, duration_ms DOUBLE, bytes BIGINT,
    launch_ns BIGINT, tid BIGINT, range VARCHAR, step BIGINT)
"""
_INSERT = f"""
INSERT INTO own_kernels
SELECT $process, device, stream, name, full_name,
    CASE WHEN is_communication THEN 'communication' WHEN is_kernel THEN 'compute'
        ELSE replace(category, 'gpu_', '') END,
    start, make_timestamp(start // 1000), stop, (stop - start) / 1e6, nullif(bytes, {UNKNOWN}),
    nullif(launched, {NONE}), nullif(tid, {NONE}), nullif(range, ''), nullif(step, {UNKNOWN})
FROM records ORDER BY start
"""


def _with_texts(profile: Profile) -> Table:
    numbers = profile.records["name"].tolist()
    names = list(map(profile.ranges.name_of, numbers))
    texts = {
        "name": [each.name for each in names],
        "category": [each.category for each in names],
        "full_name": list(map(profile.full_names.get, numbers, (each.name for each in names))),
        "range": [each or "" for each in _launchers(profile)],
    }
    columns = {key: np.array(values, object) for key, values in texts.items()}
    return profile.records | columns | {"step": profile.step_numbers()}


def add_kernel_table(
    engine: QueryEngine, database: DuckDBPyConnection, process_columns: str
) -> None:
    """Creates the view `kernels`. `database` must have the table `processes`."""
    database.execute(_CREATE)
    for profile in profiles_of(engine):
        database.register("records", _with_texts(profile))
        database.execute(_INSERT, {"process": profile.pid}).unregister("records")
    database.execute(
        f"CREATE VIEW kernels AS SELECT own.*, {process_columns} "
        "FROM own_kernels AS own JOIN processes USING (process)"
    )
