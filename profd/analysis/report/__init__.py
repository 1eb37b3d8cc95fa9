"""`profctl report`: one HTML page that needs no network.

Python makes the text and the tables, with page.html and job.html. The plots and the flame graph go
into the page as JSON, and its scripts draw them.

    overview.py   the top of a job: how it ended, its pace, and where its time went
    findings.py   each finding, with its evidence
    timeline.py   steps, ranks and counters, over time; latency.py adds a server's requests
    code.py       the flame graph and the annotated source
    uplot/        the plotting library, from its npm package: `make uplot` fetches it anew
"""

import secrets
from collections import Counter
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from profd.analysis import stats
from profd.analysis.report import code, latency, timeline
from profd.analysis.report.findings import ShownFinding, shown_findings, split_commands
from profd.analysis.report.overview import Overview, overview_of
from profd.diagnosis.advice import advise, describe_limits
from profd.diagnosis.job import QUERY, Job, jobs_in
from profd.diagnosis.wording import when
from profd.gpu_names import LAUNCH_TIME_NOTE, title_of
from profd.summaries.engine import QueryEngine
from profd.summaries.reading.summary import Summary
from profd.text import count, printable
from profd.trace.format import VERSION
from profd.units import about_duration

# These limits keep the page under 5 MB.
_MAX_JOBS = 5  # jobs that get a section: first those with findings, and then the longest
_MAX_LISTED_JOBS = 200  # rows in the index
_MAX_KERNELS = 100  # rows in their table
_MAX_SCOPES = 1500  # rows in all the jobs' tables of ranges
_MAX_FLAMES = 20_000  # boxes in all their flame graphs


@dataclass
class Section:
    """All that the page shows of one job."""

    overview: Overview
    findings: list[ShownFinding]
    checked: str  # what `advise` could and could not judge
    timeline: dict[str, Any]
    notes: list[str]  # about the timeline
    scopes: list[stats.Row]
    more_scopes: int
    scope_notes: list[str]
    flames: code.Flame | None


def _own_part(job: Job) -> Summary:
    summary = job.summary
    samples = {each: weight for each, weight in summary.samples.items() if each.group == job.group}
    return replace(summary, scopes={job.group: job.scopes}, samples=Counter(samples))


def _section(job: Job, overview: Overview, findings: list[ShownFinding], sections: int) -> Section:
    own = _own_part(job)
    request = stats.Request("scope", limit=_MAX_SCOPES // sections)
    scopes, more_scopes = stats.arrange(own, job.engine, request)
    has_launch_time = stats.shows_launch_time(scopes, job.catalog)
    scope_notes = [LAUNCH_TIME_NOTE if has_launch_time else None, stats.sampling_note(scopes)]
    latencies, notes = latency.plots(job)
    return Section(
        overview,
        findings,
        describe_limits(job.engine, job.summary, [job]),
        timeline.timeline_of(job, findings, latencies),
        notes,
        scopes,
        more_scopes,
        list(filter(None, scope_notes)),
        code.flame_graph(own, _MAX_FLAMES // sections),
    )


def _duration(ms: float | None) -> str:
    return "" if ms is None else about_duration(ms / 1000)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"duration": _duration, "when": when, "text": printable, "of": count}
    environment.globals |= {
        "asset": lambda name: Markup(files(__name__).joinpath(name).read_text("utf-8")),
        "split_commands": split_commands,
        "title_of": title_of,
    }
    return environment.get_template("page.html")


def render(engine: QueryEngine) -> str:
    """Reads the traces, and returns the page."""
    summary = engine.summarize(QUERY)
    jobs = jobs_in(engine, summary)
    findings = shown_findings(jobs, advise(engine, summary))
    programs = [job for job in jobs if job.group is not None]
    by_interest = sorted(
        programs, key=lambda job: (not findings[job.group], job.window[0] - job.window[1])
    )
    listed = {job.group for job in by_interest[:_MAX_LISTED_JOBS]}
    overviews = {
        job.group: overview_of(job, f"job{number}", findings[job.group])
        for number, job in enumerate(programs, 1)
        if job.group in listed
    }
    chosen = by_interest[:_MAX_JOBS]
    sections = [_section(j, overviews[j.group], findings[j.group], len(chosen)) for j in chosen]
    hosts = next((job for job in jobs if job.group is None), None)
    host_timeline = None
    if hosts and (findings[None] or not programs):
        host_timeline = timeline.timeline_of(hosts, findings[None], [])
    kernels, more_kernels = stats.stats(engine, stats.Request("kernel", limit=_MAX_KERNELS))
    return _template().render(
        version=VERSION,
        nonce=secrets.token_hex(16),
        notes=engine.notes,
        overviews=list(overviews.values()),
        unlisted=len(programs) - len(overviews),
        sections=sections,
        host_findings=findings[None],
        host_timeline=host_timeline,
        gpus=stats.stats(engine, stats.Request("gpu"))[0],
        kernels=kernels,
        more_kernels=more_kernels,
        listings=code.listings(summary),
    )
