"""Carries out each request, after checking that its sender may make it.

profd/protocol.py defines the requests, and docs/frames.md describes them.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio

from profd import protocol, units
from profd.daemon.ingest.client import MAX_NAME_LENGTH, Client
from profd.daemon.ingest.program_settings import parse_overrides
from profd.daemon.recording import kernel_capture, step_capture
from profd.daemon.recording.recorder import Capture
from profd.daemon.server.connection import Connection, Reply
from profd.daemon.server.context import Context
from profd.daemon.server.stacks import StackReader
from profd.daemon.server.status import status
from profd.errors import Error, UsageError
from profd.events import Exit

_QUICK_DRAIN_TIMEOUT = 0.25  # seconds; `status` and `stacks` must answer even during a flood


def _paths_reply(paths: list[Path]) -> Reply:
    return {"paths": [str(path) for path in paths]}


class RequestHandler:
    """Answers one request, on the event loop. Building it raises Error for an unknown sender."""

    def __init__(
        self,
        context: Context,
        connection: Connection,
        drain: Callable[..., Awaitable[None]],
        stack_reader: StackReader,
    ) -> None:
        """`drain` is Server.drain."""
        if not context.access.can_verify(connection.peer):
            raise Error("the daemon cannot tell who you are: it needs to see your process in /proc")
        self._context = context
        self._recorder = context.recorder
        self._runner = context.runner
        self._connection = connection
        self._drain = drain
        self._stack_reader = stack_reader
        self._caller = context.access.owner(connection.peer)
        self._is_admin = context.access.is_admin(connection.peer)
        # Whose clients and files the request applies to. None means everyone's.
        self._scope = None if self._is_admin else self._caller

    async def answer(self, request: protocol.Request) -> Reply:
        """Returns the reply, or raises Error."""
        if isinstance(request, protocol.OpenTrace):
            return await self._open_trace(request.path)
        if isinstance(request, protocol.ListFindings):
            return {"findings": self._context.findings.describe(self._scope)}
        if isinstance(request, protocol.Status | protocol.Stacks):
            await self._drain(_QUICK_DRAIN_TIMEOUT)
        else:
            await self._drain()
        match request:
            case protocol.Start(steps=int(steps)):
                return await self._capture_steps(request, steps)
            case protocol.Start(kernels=True):
                raise UsageError("kernels are captured for a number of steps; give `steps` too")
            case protocol.Start(duration=None):
                return await self._start()
            case protocol.Start(duration=duration):
                return await self._capture_duration(duration)
            case protocol.Stop():
                self._require_admin("stop recording")
                await self._context.timed_captures.end_all()
                return _paths_reply(await self._runner.call_and_publish(self._recorder.stop))
            case protocol.Dump():
                dump = self._recorder.dump
                return _paths_reply(
                    await self._runner.call_and_publish(dump, self._scope, self._caller)
                )
            case protocol.Stacks(pid=pid, job=job):
                clients = self._find_clients(pid, job)
                await self._runner.catch_up(_QUICK_DRAIN_TIMEOUT)  # for what the tasks await
                return {"stacks": await self._stack_reader.read(clients)}
            case protocol.Configure():
                return await self._configure(request)
            case protocol.CommandExit(job=job, code=code):
                exit = Exit(code=code) if code >= 0 else Exit(signal=-code)
                note_exit = self._recorder.note_command_exit
                await self._runner.call(note_exit, self._caller, job[:MAX_NAME_LENGTH], exit)
                return {}
            case protocol.ListTraces():
                return await self._list_traces()
        assert isinstance(request, protocol.Status)
        self._context.gpus.read_reports()
        if request.activity:
            self._runner.wake()
        return status(self._context, self._scope, request.activity)

    def _require_admin(self, action: str) -> None:
        if not self._is_admin:
            group = self._context.settings.config.admin_group
            raise Error(
                f"to {action} for the whole host you must be root or in the group {group!r}, "
                "outside any container"
            )

    def _require_recording_or_admin(self) -> None:
        if not self._recorder.recording:
            self._require_admin("start recording")

    async def _start(self) -> Reply:
        self._require_recording_or_admin()
        if self._is_admin:
            await self._runner.call(self._recorder.start)
        return {}

    async def _capture_duration(self, duration: object) -> Reply:
        try:
            seconds = units.parse_duration(duration)
        except ValueError as error:
            raise UsageError(f"duration = {duration!r:.40}: {error}") from None
        self._require_recording_or_admin()
        with self._context.timed_captures.track() as waiting:
            capture = await self._runner.call(self._recorder.begin_capture, self._scope)
            with waiting, anyio.move_on_after(seconds):
                await self._connection.wait_until_closed()
            await self._drain()
            paths = await self._end_capture(capture)
        return _paths_reply(paths)

    async def _capture_steps(self, request: protocol.Start, steps: int) -> Reply:
        if request.duration is not None:
            raise UsageError("give a duration or a number of steps, not both")
        if request.kernels and steps > kernel_capture.MAX_STEPS:
            raise UsageError(
                f"kernels can be captured for up to {kernel_capture.MAX_STEPS} steps; 5 are enough "
                "for most questions"
            )
        self._require_recording_or_admin()
        self._find_clients(request.pid, request.job)  # refuses an unknown pid or job at once
        runner, recorder = self._runner, self._recorder
        record = kernel_capture.record_kernels if request.kernels else step_capture.record_steps
        clients: list[Client] = []
        paths: list[Path] = []
        recorded = 0
        with self._context.timed_captures.track() as waiting:
            capture = await runner.call(recorder.begin_capture, self._scope)
            try:
                with waiting:
                    async with self._until_closed(waiting):
                        clients = await self._stepping_clients(request)
                        await runner.call(recorder.claim, clients)
                        with contextlib.suppress(Error):  # a full disk, which end_capture reports
                            paths, recorded = await record(
                                runner, recorder, capture, clients, steps
                            )
            finally:
                with anyio.CancelScope(shield=True):
                    await runner.call(recorder.release, clients)
                    rest = await self._end_capture(capture)
        reply = _paths_reply(paths or rest) | {"steps": recorded}
        if request.kernels:
            reply["kernels"] = [kernel_capture.describe(client) for client in clients]
        return reply

    async def _stepping_clients(self, request: protocol.Start) -> list[Client]:
        clients = await step_capture.wait_for_stepping_clients(
            lambda: self._clients_not_in_a_capture(request)
        )
        clients = kernel_capture.able_to_capture(clients) if request.kernels else clients
        for client in clients:
            client.is_claimed = True
        return clients

    async def _end_capture(self, capture: Capture) -> list[Path]:
        """Returns those of its files that retention has not deleted."""
        recorder = self._recorder
        paths = await self._runner.call_and_publish(recorder.end_capture, capture, self._caller)
        return [path for path in paths if str(path) in recorder.storage.by_path]

    async def _list_traces(self) -> Reply:
        with contextlib.suppress(Error):  # a full disk is no reason to withhold the old ones
            await self._runner.call_and_publish(self._recorder.dump, self._scope)
        storage = self._recorder.storage
        await anyio.to_thread.run_sync(storage.summarizer.wait)
        await self._runner.call(partial(self._recorder.do_housekeeping, rescan=True))
        reply = _paths_reply([each.path for each in storage.traces_of(self._scope)])
        return reply | {"summaries": [str(each.path) for each in storage.summaries_of(self._scope)]}

    @contextlib.asynccontextmanager
    async def _until_closed(self, scope: anyio.CancelScope) -> AsyncIterator[None]:
        """Cancels the scope if the caller hangs up meanwhile."""

        async def watch() -> None:
            await self._connection.wait_until_closed()
            scope.cancel()

        refusal = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                yield
            except Error as error:  # the task group would wrap it
                refusal = error
            tasks.cancel_scope.cancel()
        if refusal:
            raise refusal

    def _clients_not_in_a_capture(self, request: protocol.Start) -> list[Client]:
        """Leaves out those whose steps another request is counting."""
        with contextlib.suppress(Error):
            return [c for c in self._find_clients(request.pid, request.job) if not c.is_claimed]
        return []

    async def _configure(self, request: protocol.Configure) -> Reply:
        settings = self._context.settings
        if request.pid is None and request.job is None:
            if request.settings:
                self._require_admin("change settings")
                await settings.change_settings(request.settings)
            shown = settings.config.shown()
            if shown["on_finding"] and not self._is_admin:  # it may hold a webhook's secret
                shown["on_finding"] = "(hidden)"
            return {"settings": shown}
        clients = self._find_clients(request.pid, request.job)
        overrides = parse_overrides(request.settings)
        for client in clients:
            client.program.settings.overrides |= overrides
        await self._runner.call(self._recorder.tick)  # which passes the settings to the programs
        return {"settings": clients[0].program.settings.shown(settings.config)}

    def _find_clients(self, pid: int | None, job: protocol.Key | None) -> list[Client]:
        """Returns the live clients in scope. Raises Error if a pid or job matches none."""
        is_in_container = bool(self._caller.container)  # where it knows processes by other pids
        clients = [
            client
            for client in self._context.registry.clients
            if self._scope in (None, client.owner)
            and client.ended_at is None
            and (pid in (None, client.process.pid) or (is_in_container and pid == client.own_pid))
            and (job is None or str(job) == client.process.job)
        ]
        if not clients and (pid, job) != (None, None):
            wanted = f"pid {pid}" if job is None else f"job {job!r:.80}"
            raise Error(f"you have no client with {wanted}; `profctl status` lists them")
        return clients

    async def _open_trace(self, name: str) -> Reply:
        """Opens only a file in the daemon's own list: the name is never used as a path."""
        file = self._recorder.storage.by_path.get(name)
        if not file or (self._scope and file.owner != self._scope.folder):
            raise Error(f"{name:.200} is none of your traces, or has been deleted")
        try:
            descriptor = await anyio.to_thread.run_sync(
                os.open, file.path, os.O_RDONLY | os.O_NOFOLLOW
            )
        except OSError as error:
            raise Error(f"{name}: {error.strerror}") from None
        return {"descriptor": descriptor}
