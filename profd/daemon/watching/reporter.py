"""Reports a finding: in the log, to the hook, and in the trace, which it keeps from retention."""

import contextlib
import logging
import time

from profd.config import Config
from profd.daemon.ingest.client import Client
from profd.daemon.observers.findings import Entry, State, is_about_process
from profd.daemon.server.context import Context
from profd.daemon.server.stacks import StackReader, Thread
from profd.daemon.watching.hook import Hook
from profd.errors import Error
from profd.events import (
    Details,
    Event,
    Kind,
    Label,
    batch_of,
    host_process,
    json_members,
    mark_event,
)
from profd.stacks import Frame, Stack
from profd.text import finding_line, printable
from profd.trace.folder import host_name

log = logging.getLogger(__name__)

_CATEGORY = "finding"
_SAVED_STACK = Label("stack at a hang", _CATEGORY)
_KEPT_AROUND_S = 30  # traces this close to a finding's start, end or report are kept longer


def is_about(entry: Entry, client: Client) -> bool:
    """Whether a finding is about the job of this client, and the client is still running."""
    is_its_job = is_about_process(entry.facts, client.process)
    return is_its_job and client.owner == entry.owner and client.ended_at is None


def _stack_mark(thread: Thread, at: int) -> Event:
    args = {key: thread[key] for key in ("tid", "thread", "state", "ranges", "awaits", "problem")}
    args["awaits"] = [str(Frame(**each["frames"][-1])) for each in args["awaits"]]
    frames = [Frame(**frame) for frame in thread["frames"]]
    details = Details(json_members(args), stack=Stack(frames) if frames else None)
    return Event(Kind.MARK, _SAVED_STACK, at, details=details)


class Reporter:
    """Owned by the event loop."""

    def __init__(self, context: Context, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._stacks = StackReader(context.awaits)

    def log(self, entry: Entry) -> None:
        """Logs a finding as one line.

        A private daemon logs it below its log level, since `profctl run` already prints findings
        to the same stderr.
        """
        is_quiet = entry.state is State.ENDED or self._context.recorder.storage.is_private
        line = printable(finding_line(entry.describe()))
        log.log(logging.INFO if is_quiet else logging.WARNING, "%s", line)

    async def report(self, entries: list[Entry], config: Config) -> None:
        """Reports findings, which must all have one owner, and has their traces kept."""
        if not entries:
            return
        times: list[float] = []
        for entry in entries:
            self.log(entry)
            await self._mark(entry)  # before the hook, which may end the job
            if entry.state is not State.ENDED:
                self._hook.give(entry, config)
            times += filter(None, map(entry.facts.get, ("time", "until")))
        spans = [(at - _KEPT_AROUND_S, at + _KEPT_AROUND_S) for at in (*times, time.time())]
        recorder, runner, owner = self._context.recorder, self._context.runner, entries[0].owner
        with contextlib.suppress(Error):  # a full disk, which `status` shows
            await runner.call_and_publish(recorder.dump_unless_captured, owner)
        await runner.call(recorder.storage.keep_traces, owner, spans)

    async def _mark(self, entry: Entry) -> None:
        """Records a finding as a mark. For a new hang, it also records every thread's stack."""
        context, row = self._context, entry.row
        clients = [each for each in context.registry.clients if is_about(entry, each)]
        processes = {each.process.pid: each.process for each in clients}
        # A process that has ended gets no more events, since those would move its end.
        process = processes.get(entry.facts["pid"]) or host_process(host_name())
        args = {key: row[key] for key in ("message", "where", "suggestion")}
        args |= {"state": entry.state.value, "job": entry.facts["job"]}
        mark = mark_event(Label(entry.check, _CATEGORY), time.monotonic_ns(), args)
        batches = [batch_of(process, [mark])]
        if entry.check == "hang" and entry.state is State.NEW:
            threads = await self._stacks.read(clients)
            now = time.monotonic_ns()
            for pid in {each.process.pid for each in clients if each.ended_at is None}:
                marks = [_stack_mark(each, now) for each in threads if each["pid"] == pid]
                batches.append(batch_of(processes[pid], marks))
        await context.runner.call(context.recorder.add_events, entry.owner, batches)
