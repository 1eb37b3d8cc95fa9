"""The SQL table `steps`. It comes from the summaries, so it reaches back as far as they do."""

import tempfile
from pathlib import Path

from duckdb import DuckDBPyConnection

from profd.diagnosis.account import ALL_PHASES
from profd.errors import Error
from profd.summaries.engine import QueryEngine
from profd.summaries.reading.query import Query
from profd.summaries.tables import PHASES, STEP_FIGURES, UNKNOWN, StepKind
from profd.trace.database import literal

_PHASES = [each for each in ALL_PHASES if each in PHASES]
_PHASE_COLUMNS = ", ".join(f"cpu.{each} / count / 1e6 AS {each}_ms" for each in _PHASES)
_STEPS = f"""
WITH cpu AS (
    SELECT *, greatest(calls, 1) AS count FROM steps
    WHERE kind IN ('{StepKind.STEP.value}', '{StepKind.NAMED.value}')),
gpu AS (
    SELECT process, number, max(duration) AS duration FROM steps
    WHERE kind = '{StepKind.GPU.value}' AND calls = 1 GROUP BY ALL HAVING count(*) = 1)
SELECT cpu.process, cpu.tid, cpu.name, nullif(cpu.number, {UNKNOWN}) AS step,
    cpu.start AS time_ns, make_timestamp(cpu.start // 1000) AS time,
    cpu.start + cpu.duration + cpu.gaps AS end_ns, count, cpu.calls = 0 AS open,
    cpu.duration / count / 1e6 AS duration_ms, if(count = 1, gpu.duration / 1e6, NULL) AS gpu_ms,
    {_PHASE_COLUMNS},
    nullif(cpu_time, 0) / count / 1e6 AS cpu_ms,
    if(cpu_time > 0, run_queue / count / 1e6, NULL) AS run_queue_ms,
    nullif(memory, 0) AS rss, skipped,
    coalesce(nullif(samples, 0), nullif(input_samples, 0)) / count AS samples,
    coalesce(nullif(tokens, 0), nullif(input_tokens, 0)) / count AS tokens,
    nullif(flops, 0) / count AS flops, nullif(input_size, 0) / count AS input_size,
    cpu.samples = 0 AND input_samples > 0 AS samples_inferred,
    cpu.tokens = 0 AND input_tokens > 0 AS tokens_inferred
FROM cpu LEFT JOIN gpu USING (process, number)
WHERE end_ns >= {{since}} AND time_ns <= {{until}} ORDER BY time_ns, cpu.process
"""


def add_step_table(engine: QueryEngine, database: DuckDBPyConnection, process_columns: str) -> None:
    """Creates the view `steps`. `database` must have the table `processes`."""
    selection = engine.catalog.selection
    with tempfile.TemporaryDirectory(prefix="profd-") as scratch:
        path = literal(Path(scratch, "steps.parquet"))
        with engine.merged(Query()) as merge:
            if not merge:
                raise Error("none of these traces could be read")
            steps = _STEPS.format(since=selection.since, until=selection.until)
            stored = merge.steps(STEP_FIGURES, ["memory"])
            merge.database.execute(f"COPY (WITH steps AS ({stored}) FROM ({steps})) TO {path}")
        database.execute(
            f"CREATE TABLE own_steps AS FROM read_parquet({path}, hive_partitioning = false)"
        )
    database.execute(
        f"CREATE VIEW steps AS SELECT own.*, {process_columns} "
        "FROM own_steps AS own JOIN processes USING (process)"
    )
