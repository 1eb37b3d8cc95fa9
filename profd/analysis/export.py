"""`profctl export`: joins a selection of traces into one file, which is in format 1 too."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from profd.analysis.outcomes import Outcomes
from profd.analysis.saving import draft_of
from profd.analysis.spilled_flows import SpilledFlows
from profd.events import Process
from profd.gpu_names import GPU_RECORDS
from profd.stacks import Sample, ThreadState
from profd.trace.catalog import Catalog
from profd.trace.code_table import CodeTable
from profd.trace.encoder import metadata_line, process_lines
from profd.trace.flame_chart import FlameChart
from profd.trace.flows import Flows, Slice
from profd.trace.format import Header, Manifest, Presence, TimedExit
from profd.trace.reader import Reader, open_reader
from profd.trace.schema import NOT_FAILED
from profd.trace.tracebacks import call_site_line
from profd.trace.writer import TraceWriter

_LINES_PER_CHUNK = 20_000  # bounds the memory that is used
_MAX_HOSTS_IN_HEADER = 8
_HEAD_START = 10**6  # ns before the first event, so that no time is negative

_MACROS = """
CREATE MACRO us(ns) AS printf('%d.%03d', ns // 1000, ns % 1000);
CREATE MACRO member(key, value) AS ',"' || key || '":' || to_json(value)::VARCHAR;
"""

# Each event's line, without its opening brace, and for a range with flows what `Flows` needs.
# concat() leaves out the members that are null. Ranges are in the encoder's order.
_LINES = r"""
WITH texts AS (
    SELECT *,
        concat(member('name', name), member('cat', cat), member('cname', cname),
            member('s', scope), member('pid', pid), member('tid', tid)) AS common,
        ',"id2":{"local":' || to_json(track)::VARCHAR || '}' AS id2,
        CASE WHEN ph = 'C' OR earlier = 0 AND NOT continues THEN args ELSE regexp_replace(
            args, '^\{"id":\d+', concat('\0',
                CASE WHEN earlier > 0 THEN ',"earlier":' || us(earlier) END,
                CASE WHEN continues THEN ',"continues":true' END)) END AS full_args
    FROM events WHERE ph != 'P' AND NOT (ph = 'M' AND name = 'profd_call_site')
)
SELECT concat('"ph":"', ph, '"', common, id2, ',"ts":' || us(start - $base),
        CASE WHEN ph IN ('X', 'b') THEN ',"dur":' || us(stop - start) END,
        ',"args":', full_args,
        CASE WHEN ph IN ('X', 'b') AND NOT failed AND has_error_text(args) THEN '{not_failed}' END,
        '},', chr(10),
        CASE WHEN ph = 'b' THEN
            concat('{"ph":"e"', common, id2, ',"ts":', us(stop - $base), '},', chr(10)) END),
    CASE WHEN ph IN ('X', 'b') AND NOT continues AND contains(args, '"flow_') THEN
        json_array(start - $base, stop - $base, pid, tid,
            coalesce(substr(member('cat', cat), 2) || id2 || ',', ''),
            json_extract(args, '$.flow_out'), json_extract(args, '$.flow_in')) END
FROM texts ORDER BY stop NULLS FIRST, start DESC, id
""".replace("{not_failed}", NOT_FAILED.decode())

# The watcher's marks quote the line that a finding blames.
_DROP_QUOTED_SOURCE = """
UPDATE events SET args = json_merge_patch(args, '{"where":null}') WHERE ph = 'i' AND cat = 'finding'
"""

_SAMPLES = """
SELECT pid, start - $base, (args->>'weight')::BIGINT * 1000, tid,
    coalesce(task_of(args->>'track'), 0), args->>'state', args->>'stack_id'
FROM events WHERE ph = 'P' ORDER BY start
"""
_STATES = {state.name.lower(): state for state in ThreadState}
_CALL_SITES = """
SELECT pid, args->>'name', args->>'stack_id' FROM events WHERE ph = 'M' AND name = 'profd_call_site'
"""

_PRESENCE = f"""
SELECT pid, min(start) - $base, max(stop) - $base,
    count(*) FILTER (ph IN ('X', 'b') AND NOT continues), count(*) FILTER (cat IN {GPU_RECORDS})
FROM events WHERE ph != 'M' GROUP BY pid
"""
_LOSSES = """
SELECT pid, args->>'cause', sum(TRY_CAST(args->>'count' AS BIGINT))::BIGINT
FROM events WHERE ph = 'i' AND cat = 'loss' AND id IS NULL GROUP BY ALL
"""

_Keys = list[str] | None
_decode_flow = msgspec.json.Decoder(tuple[int, int, int, int, str, _Keys, _Keys]).decode


def export(catalog: Catalog, output: Path, with_source: bool, on_file: Callable[[], None]) -> int:
    """Writes `output`, compressed if its name ends in .gz, and returns the size of its text."""
    base = catalog.since - _HEAD_START
    hosts = ",".join(
        sorted({process.host for process in catalog.processes.values()})[:_MAX_HOSTS_IN_HEADER]
    )
    with draft_of(output) as draft:
        header = Header.new(base, hosts, has_exits=True)
        writer = TraceWriter(draft, header, output.suffix == ".gz", 0o666)
        try:
            with open_reader(catalog) as reader, closing(SpilledFlows()) as flows:
                _Exporter(catalog, reader, writer, flows, with_source).run(on_file)
            writer.finish(output)
        except BaseException:
            writer.close()
            raise
    return writer.text_size


def _ranks_first(process: Process) -> tuple[object, ...]:
    """The order of processes in a viewer: programs by job and rank, then hosts and GPUs."""
    return (
        not process.is_program,
        process.job or "",
        process.rank is None,
        process.rank,
        process.host,
    )


class _Exporter:
    def __init__(
        self,
        catalog: Catalog,
        reader: Reader,
        writer: TraceWriter,
        flows: Flows,
        with_source: bool,
    ) -> None:
        self._catalog = catalog
        self._processes = catalog.processes
        self._reader, self._writer = reader, writer
        self._base = {"base": writer.header.base}
        self._flows = flows
        self._with_source = with_source
        self._chart, self._code = FlameChart(with_source), CodeTable(with_source)
        self._named_call_sites: set[tuple[int, str]] = set()

    def run(self, on_file: Callable[[], None]) -> None:
        database = self._reader.database
        database.execute(_MACROS)
        names = [
            process_lines(each) + metadata_line("process_sort_index", each.pid, {"sort_index": n})
            for n, each in enumerate(sorted(self._processes.values(), key=_ranks_first))
        ]
        self._writer.append(names, Manifest(processes=self._processes))
        for _ in self._reader.parts():
            if not self._with_source:
                database.execute(_DROP_QUOTED_SOURCE)
            self._writer.append(self._code_lines(), self._manifest())
            for rows in self._chunks(_LINES):
                lines = [
                    self._flow_members(flow) + line if flow else "{" + line for line, flow in rows
                ]
                self._writer.append(["".join(lines).encode()], Manifest())
            for rows in self._chunks(_SAMPLES):
                self._writer.append([self._sample(*row) for row in rows], Manifest())
            on_file()
        flows = self._flows.remaining()
        while some := list(islice(flows, _LINES_PER_CHUNK)):
            self._writer.append(some, Manifest())
        self._writer.append([self._chart.finish()], self._exits())

    def _exits(self) -> Manifest:
        outcomes = Outcomes(self._catalog)
        manifest = Manifest()
        for pid in self._writer.manifest.presence:
            if self._processes[pid].is_program and (exit := outcomes.exit_of(pid)):
                end = min(self._catalog.presence[pid].last, self._catalog.selection.until)
                at = end - self._writer.header.base
                manifest.exits[pid] = TimedExit(at, exit)
                manifest.note(pid, Presence(at, at))
        for job in {process.job for process in self._processes.values() if process.job}:
            for command in self._catalog.commands.get(job, []):
                at = command.at - self._writer.header.base
                manifest.commands.append((job, TimedExit(at, command.how)))
        return manifest

    def _chunks(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        result = self._reader.database.execute(query, self._base)
        while rows := result.fetchmany(_LINES_PER_CHUNK):
            yield rows

    def _code_lines(self) -> list[bytes]:
        for stack in self._reader.stacks_in("events").values():
            self._code.add(stack)
        lines = [self._code.line()]
        self._code.commit()
        for pid, name, stack_id in self._reader.database.execute(_CALL_SITES).fetchall():
            if (pid, name) not in self._named_call_sites:
                self._named_call_sites.add((pid, name))
                lines.append(call_site_line(pid, name, stack_id))
        return lines

    def _sample(
        self, pid: int, at: int, weight: int, tid: int, task: int, state: str, stack_id: str
    ) -> bytes:
        if not (stack := self._reader.stacks.get(stack_id)):
            return b""
        known_state = _STATES.get(state, ThreadState.WAITING)
        return self._chart.add(pid, Sample(at, weight, tid, task, known_state, stack), 0)

    def _manifest(self) -> Manifest:
        database, manifest = self._reader.database, Manifest()
        for pid, first, last, ranges, kernels in database.execute(_PRESENCE, self._base).fetchall():
            manifest.note(pid, Presence(first, last, ranges, kernels=kernels))
        for pid, cause, count in database.execute(_LOSSES).fetchall():
            manifest.presence[pid].lost[cause] = count
        return manifest

    def _flow_members(self, flow: str) -> str:
        """The start of the line of a range that has flows."""
        start, end, pid, tid, track, flow_out, flow_in = _decode_flow(flow)
        where = Slice(start, end, pid, tid, track.encode())
        job = self._processes[pid].job
        return "{" + self._flows.bind(where, job, flow_out or (), flow_in or ()).decode()
