"""`profctl report`: one HTML page that needs no network, filled in from page.html."""

import secrets

import jinja2

from profd.analysis import stats
from profd.analysis.jobs import jobs_in
from profd.analysis.report import code, plots
from profd.diagnosis.advice import advise
from profd.diagnosis.job import QUERY
from profd.diagnosis.wording import when
from profd.gpu_names import LAUNCH_TIME_NOTE, title_of
from profd.summaries.engine import QueryEngine
from profd.text import count, printable
from profd.trace.format import VERSION
from profd.units import about_duration

_MAX_JOBS = 6  # that get plots; those with the most ranges
_MAX_KERNELS = 100  # rows in their table
_MAX_SCOPES = 1500  # rows in the table of scopes


def _duration(ms: float | None) -> str:
    return "" if ms is None else about_duration(ms / 1000)


def render(engine: QueryEngine) -> str:
    """Reads the traces, and returns the page."""
    catalog, summary = engine.catalog, engine.summarize(QUERY)
    plotted = stats.programs_jobs(engine, summary)
    plotted.sort(key=lambda job: -sum(catalog.presence[pid].ranges for pid in job.pids))
    scopes, more_scopes = stats.arrange(summary, engine, stats.Request("scope", limit=_MAX_SCOPES))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": _duration, "when": when, "text": printable, "of": count}
    return environment.get_template("page.html").render(
        version=VERSION,
        nonce=secrets.token_hex(16),
        notes=engine.notes,
        jobs=jobs_in(catalog)[::-1],
        findings=advise(engine, summary),
        steps=[plot for job in plotted[:_MAX_JOBS] if (plot := plots.step_times(job))],
        heat_maps=[each for job in plotted[:_MAX_JOBS] if (each := plots.heat_map(job))],
        counters=plots.counters(summary, catalog),
        gpus=stats.stats(engine, stats.Request("gpu"))[0],
        kernels=stats.stats(engine, stats.Request("kernel", limit=_MAX_KERNELS))[0],
        scopes=scopes,
        more_scopes=more_scopes,
        title_of=title_of,
        scopes_note=LAUNCH_TIME_NOTE if stats.shows_launch_time(scopes, catalog) else None,
        sampling_note=stats.sampling_note(scopes),
        flames=code.flame_graph(summary),
        listings=code.listings(summary),
    )
