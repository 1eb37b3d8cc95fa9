"""The end of `profctl run`: finishes the job's trace, and prints its statistics and findings."""

import shlex
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from profd import control, protocol
from profd.analysis import inputs, stats
from profd.analysis.jobs import jobs_in
from profd.cli import advise as advise_command
from profd.cli import export
from profd.cli import stats as stats_command
from profd.cli.output import milliseconds
from profd.cli.terminal import note, width_of
from profd.diagnosis.advice import advise
from profd.diagnosis.job import QUERY, Job
from profd.errors import Error
from profd.events import Loss
from profd.gpu_names import LAUNCH_TIME_NOTE
from profd.launch.private_daemon import PrivateDaemon
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.engine import open_engine
from profd.text import count
from profd.trace.catalog import Catalog, Selection
from profd.trace.folder import span_of

# The job's machine stays allocated during the analysis, so only this much of its end is read.
_MAX_SUMMARIZED_FILES = 1500  # about a day
_MAX_FILES = 30  # that have no summary
_MAX_RANGES = 1_000_000  # in those
# What is printed must fit on one screen.
_MAX_ROWS = 6
_MAX_FINDINGS = 3
_MIN_SHARE = 0.005  # of a phase


def _say_what_was_recorded(catalog: Catalog, status: dict[str, Any]) -> None:
    counters = f"counters of {count(len(status['gpus']), 'GPU') if status['gpus'] else 'the host'}"
    for job in jobs_in(catalog):
        processes = count(len(job.processes), "process", "processes")
        note(f"recorded {count(job.presence.ranges, 'range')} from {processes}, with {counters}")
        for cause, number in job.presence.lost.items():
            note(f"lost {number:,} to {cause}: {Loss[cause].value}")
    if not catalog.selection.programs:
        note(f"recorded only {counters}: none of the command's processes connected")
    if not status["gpus"] and status["gpu_problem"] != "starting":
        note(f"no GPU counters: {status['gpu_problem']}")
    files = [file for file in catalog.files if file.has_detail] or catalog.files
    first = Path(files[0].source.name)
    note(f"trace: {first}" if len(files) == 1 else f"traces: {len(files)} files in {first.parent}")


def _last_files(catalog: SummaryCatalog) -> SummaryCatalog:
    """Cuts the catalog down to what can be read in a few seconds."""
    ids: set[str] = set()
    unsummarized = ranges = 0
    for file in catalog.files[::-1][:_MAX_SUMMARIZED_FILES]:
        if not catalog.summaries.get(file.id):
            unsummarized += 1
            ranges += sum(part.ranges for part in file.manifest.presence.values())
        if ids and (unsummarized > _MAX_FILES or ranges > _MAX_RANGES):
            break
        ids.add(file.id)
    # A compacted summary cannot be cut.
    for summary in {each for id in ids for each in catalog.summaries.get(id, ())}:
        ids.update(trace.header.profd.id for trace in summary.index.traces)
    if (kept := sum(file.id in ids for file in catalog.files)) == len(catalog.files):
        return catalog
    note(f"what follows is from its last {count(kept, 'file')}")
    return catalog.with_only(lambda file: file.id in ids)


def _phase_lines(jobs: list[Job], width: int | None) -> list[str]:
    """Where the wall time went, and the step time. Nothing, if no phase is known."""
    rows, _ = stats.by_phase(jobs, stats.Request("phase"))
    if all(row["name"] == "other" or not row["total_ms"] for row in rows):
        return []
    shares = (f"{row['name']} {row['share']:.0%}" for row in rows if row["share"] >= _MIN_SHARE)
    total = milliseconds(sum(row["total_ms"] for row in rows))
    texts = [f"Time:  {total}: {', '.join(shares)}"]
    texts += (f"Steps: {text}" for text in stats_command.pace_lines(jobs))
    return [
        line
        for text in texts
        for line in textwrap.wrap(text, width or 100, subsequent_indent=" " * 7)
    ]


def _print_stats_and_findings(catalog: SummaryCatalog, selector: str) -> None:
    width = width_of(sys.stderr)
    with open_engine(_last_files(catalog)) as engine:
        summary = engine.summarize(QUERY)
        view = "name" if any(summary.scopes.values()) else "code"
        rows, _ = stats.arrange(summary, engine, stats.Request(view, limit=_MAX_ROWS))
        findings = advise(engine, summary)
        phases = _phase_lines(stats.programs_jobs(engine, summary), width)
    lines = ["", *stats_command.lines(rows, view, width)] if rows else []
    if stats.shows_launch_time(rows, catalog):
        lines += textwrap.wrap(LAUNCH_TIME_NOTE, width or 100)
    lines += ["", *phases] if phases else []
    lines += ["", *advise_command.lines(findings[:_MAX_FINDINGS], width)] if findings else []
    with suppress(OSError):
        print(*lines, "", sep="\n", end="\n" * bool(lines), file=sys.stderr)
    found = count(len(findings), "finding") if findings else "no findings"
    note(f"{found}; for more: profctl report {selector} -o report.html")


def _selector(catalog: Catalog, job: str, has_own_folder: bool) -> str:
    """The words that choose this job in a later command, which looks only in the usual folder."""
    if has_own_folder:
        return shlex.join([str(Path(catalog.files[-1].source.name).parent), "--job", job])
    return shlex.quote(f"job:{job}")


def report(
    socket: Path,
    private: PrivateDaemon | None,
    job: str,
    code: int,
    began: int,
    output: Path | None,
) -> None:
    """Raises Error if nothing was recorded. `began` is the job's start, in Unix ns."""
    with control.WatchedDaemon(socket) as daemon:
        if daemon.ask(protocol.Status()).get("takes_command_exit"):
            daemon.ask(protocol.CommandExit(job=job, code=code))
        paths = daemon.ask(protocol.Stop() if private else protocol.Dump())["paths"]
        if not paths and not private:
            note("recording was stopped before the command ended")
        # A brief command may have ended before the counters next changed.
        since = min([began, *(int(span_of(path)[1] * 1e9) - 2 * 10**6 for path in paths[-1:])])
        sources = inputs.from_daemon(daemon, since)
        catalog = SummaryCatalog(sources, Selection(since=began, jobs=frozenset([job])))
        if not catalog.files:
            catalog = SummaryCatalog(sources, Selection(since=since, programs=False))
        if not catalog.files:
            raise Error("nothing was recorded")
        _say_what_was_recorded(catalog, daemon.ask(protocol.Status()))
        selector = _selector(catalog, job, bool(private and private.has_own_folder))
        if output:
            export.write(catalog, output)
            note(f"exported to {output}; open it at https://ui.perfetto.dev")
        elif catalog.selection.programs:
            note(f"to get one file of your own: profctl export {selector} -o trace.json.gz")
        if catalog.selection.programs:
            try:
                _print_stats_and_findings(catalog, selector)
            except (Exception, KeyboardInterrupt) as error:  # this must not change the exit code
                note(f"no summary: {str(error) or 'interrupted'}")
