"""Has a child process diagnose an owner's finished files, and reports what is new.

A *quick* diagnosis reads the last few minutes. A *routine* one reads everything since the running
jobs began.
"""

import json
import os
import shutil
import time

import anyio

from profd.daemon.ingest.client import Client
from profd.daemon.observers.findings import Coverage, Row, is_about_process
from profd.daemon.observers.progress import ProgressObserver
from profd.daemon.peers import Owner
from profd.daemon.server.context import Context
from profd.daemon.watching.children import run_module
from profd.daemon.watching.reporter import Reporter
from profd.errors import Error
from profd.trace import folder

QUICK_WINDOW_S = 900  # how far back a quick diagnosis reads
_MAX_QUICK_FILES = 200  # the newest in that window; a short dump_period makes many more
_MAX_WINDOW_S = 86400  # how far back a routine diagnosis reads, at most

# The child process is killed after these times.
_QUICK_TIME_LIMIT_S = 120
_ROUTINE_TIME_LIMIT_S = 600

# The prefix of a scratch folder. It is in the daemon's, since the service cannot write to /tmp.
_SCRATCH = ".watcher-"


class Diagnoser:
    """Owned by the event loop. An owner may have one diagnosis of each kind at a time."""

    def __init__(self, context: Context, progress: ProgressObserver, reporter: Reporter) -> None:
        self._context, self._progress, self._reporter = context, progress, reporter
        self._storage = context.recorder.storage

    async def diagnose(self, owner: Owner, is_quick: bool) -> float:
        """Runs one diagnosis, and returns the CPU seconds that it took. Raises Error."""
        context = self._context
        await anyio.to_thread.run_sync(self._storage.summarizer.wait, True)
        await context.runner.call(context.recorder.do_housekeeping)
        now = time.monotonic_ns()
        oldest = min((self._progress.of(each).began for each in self._clients(owner)), default=now)
        jobs_began = time.time() - min((now - oldest) / 1e9, _MAX_WINDOW_S)
        paths = self._files(owner, time.time() - QUICK_WINDOW_S if is_quick else jobs_began)
        if not (paths := paths[-_MAX_QUICK_FILES:] if is_quick else paths):
            return 0
        reply = await self._run_child(owner, paths, is_quick)
        since, until = folder.span_of(paths[0])[0], folder.span_of(paths[-1])[1]
        coverage = Coverage(since if is_quick and since > jobs_began else 0, until, is_quick)
        rows = [row for row in reply["findings"] if self._is_current(owner, row)]
        news = context.findings.update(owner, rows, coverage)
        await self._reporter.report(news, context.settings.config)
        return float(reply["cpu_s"])

    def _clients(self, owner: Owner) -> list[Client]:
        clients = self._context.registry.clients
        return [each for each in clients if each.owner == owner and each.ended_at is None]

    def _files(self, owner: Owner, since: float) -> list[str]:
        """Returns the traces and summaries that end at `since` or later, ordered by their ends."""
        earliest = folder.format_time(int(since * 1e9))
        files = self._storage.traces_of(owner) + self._storage.summaries_of(owner)
        ends = sorted((folder.end_of(each.path.name), str(each.path)) for each in files)
        return [path for end, path in ends if end >= earliest]

    async def _run_child(self, owner: Owner, paths: list[str], is_quick: bool) -> Row:
        scratch = self._storage.path / f"{_SCRATCH}{owner.folder}-{is_quick:d}"
        reply, limit = scratch / "reply", _QUICK_TIME_LIMIT_S if is_quick else _ROUTINE_TIME_LIMIT_S
        try:
            await anyio.to_thread.run_sync(lambda: scratch.mkdir(0o700, exist_ok=True))
            with anyio.fail_after(limit):
                words, text = ["profd.diagnosis.watch", str(reply)], json.dumps(paths).encode()
                await run_module(words, text, os.environ | {"TMPDIR": str(scratch)})
            return dict(json.loads(await anyio.to_thread.run_sync(reply.read_bytes)))
        except TimeoutError:
            raise Error(f"it was killed after {limit} s") from None
        except OSError as error:
            raise Error(f"{scratch}: {error.strerror}") from None
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(shutil.rmtree, scratch, True)

    def _is_current(self, owner: Owner, row: Row) -> bool:
        """Whether a finding is about a running job, or a death that this daemon saw.

        The files also hold jobs that ended earlier, perhaps under another daemon.
        """
        facts = row["evidence"]
        processes = [each.process for each in self._clients(owner)]
        if row["check"] == "crash":
            processes += (d.process for d in self._progress.deaths.copy() if d.owner == owner)
        if facts["pid"] is None:  # it is about a GPU or the host
            return bool(processes)
        return any(is_about_process(facts, each) for each in processes)
