"""The statistics and findings that `profctl run` prints when its job has ended."""

import sys
import textwrap
from contextlib import suppress

from profd.analysis import stats
from profd.cli import advise as advise_command
from profd.cli import stats as stats_command
from profd.cli.output import milliseconds
from profd.cli.terminal import note, width_of
from profd.diagnosis.advice import advise
from profd.diagnosis.job import QUERY, Job, program_jobs
from profd.gpu_names import LAUNCH_TIME_NOTE
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.engine import open_engine
from profd.text import count

# The job's machine stays allocated during the analysis, so only this much of its end is read.
_MAX_SUMMARIZED_FILES = 1500  # about a day
_MAX_FILES = 30  # that have no summary
_MAX_RANGES = 1_000_000  # in those
# What is printed must fit on one screen.
_MAX_ROWS = 6
_MAX_FINDINGS = 3
_MIN_SHARE = 0.005  # of a phase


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


def print_summary(catalog: SummaryCatalog, selector: str) -> None:
    """Prints the job's largest ranges, its phases and its findings to stderr.

    `selector` has the arguments that choose this job in a later command.
    """
    width = width_of(sys.stderr)
    with open_engine(_last_files(catalog)) as engine:
        summary = engine.summarize(QUERY)
        view = "name" if any(summary.scopes.values()) else "code"
        rows, _ = stats.arrange(summary, engine, stats.Request(view, limit=_MAX_ROWS))
        findings = advise(engine, summary)
        phases = _phase_lines(program_jobs(engine, summary), width)
    lines = ["", *stats_command.lines(rows, view, width)] if rows else []
    if stats.shows_launch_time(rows, catalog):
        lines += textwrap.wrap(LAUNCH_TIME_NOTE, width or 100)
    lines += ["", *phases] if phases else []
    lines += ["", *advise_command.lines(findings[:_MAX_FINDINGS], width)] if findings else []
    with suppress(OSError):
        print(*lines, "", sep="\n", end="\n" * bool(lines), file=sys.stderr)
    found = count(len(findings), "finding") if findings else "no findings"
    note(f"{found}; for more: profctl report {selector} -o report.html")
