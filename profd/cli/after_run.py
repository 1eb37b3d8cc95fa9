"""The end of `profctl run`: finishes the job's trace, and prints its statistics and findings."""

import shlex
from pathlib import Path
from typing import Any

from profd import control, protocol
from profd.analysis import inputs
from profd.analysis.jobs import jobs_in
from profd.cli.terminal import note
from profd.errors import Error
from profd.events import Exit, Loss
from profd.launch.private_daemon import PrivateDaemon
from profd.summaries.catalog import SummaryCatalog
from profd.text import count
from profd.trace.catalog import Catalog, Selection
from profd.trace.folder import span_of

# A job that ends well within this time, and has no ranges, has too few samples to be analysed.
_MIN_LENGTH = 5 * 10**8  # ns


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


def _is_worth_analysing(catalog: Catalog) -> bool:
    """Whether to load the analysis, which takes longer than a brief command does."""
    parts = [catalog.presence[pid] for pid, each in catalog.processes.items() if each.is_program]
    length = max(part.last for part in parts) - min(part.first for part in parts) if parts else 0
    has_failed = any(each not in (Exit(), Exit(code=0)) for each in catalog.exits.values())
    return length >= _MIN_LENGTH or has_failed or any(part.ranges or part.lost for part in parts)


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
    """Finishes the job's trace, exports it if there is an `output`, and prints its summary.

    Raises Error if nothing was recorded. `began` is the job's start, in Unix ns.
    """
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
            from profd.cli import export

            export.write(catalog, output)
            note(f"exported to {output}; open it at https://ui.perfetto.dev")
        elif catalog.selection.programs:
            note(f"to get one file of your own: profctl export {selector} -o trace.json.gz")
        if catalog.selection.programs and (code or _is_worth_analysing(catalog)):
            try:
                from profd.cli.run_summary import print_summary

                print_summary(catalog, selector)
            except (Exception, KeyboardInterrupt) as error:  # this must not change the exit code
                note(f"no summary: {str(error) or 'interrupted'}")
