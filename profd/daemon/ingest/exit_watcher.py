"""Ends a ring client when its process ends, and finds out how it did.

A closed socket proves nothing, since a program may close it, or a child may keep it open. So the
process itself is watched, by a pidfd where the kernel has them.
"""

import os
import signal
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from profd.daemon import processes
from profd.daemon.ingest.out_of_memory import OutOfMemoryWatcher
from profd.daemon.ingest.shared_memory.ring_client import RingClient
from profd.events import Exit, Label

_POLL_PERIOD = 0.25  # seconds between checks of a process that has no pidfd
_OOM_POLL_PERIOD = 1.0  # seconds


class ExitWatcher:
    """Owned by the event loop."""

    def __init__(self, tasks: TaskGroup, wake_recorder: Callable[[], None]) -> None:
        self._tasks = tasks
        self._wake_recorder = wake_recorder
        self._pidfds: dict[RingClient, int] = {}
        self._scopes: dict[RingClient, anyio.CancelScope] = {}
        self._oom = OutOfMemoryWatcher()
        self._is_watching_for_oom_kills = False

    def watch(self, client: RingClient) -> None:
        if not client.peer.pid:
            return
        if client.peer.started is None and not processes.exists(client.peer.pid):
            self._end(client)  # it had gone before its connection was accepted
            return
        self._oom.watch(client)
        if (pidfd := processes.open_pidfd(client.peer.pid)) is not None:
            self._pidfds[client] = pidfd
        if self._has_exited(client) or processes.is_pid_reused(client.peer):
            self._end(client)
        self._scopes[client] = anyio.CancelScope()
        self._tasks.start_soon(self._wait_for_exit, client, self._scopes[client])
        if not self._is_watching_for_oom_kills:
            self._is_watching_for_oom_kills = True
            self._tasks.start_soon(self._watch_for_oom_kills)

    def unwatch(self, client: RingClient) -> None:
        self._oom.unwatch(client)
        if scope := self._scopes.pop(client, None):
            scope.cancel()

    def check(self, client: RingClient) -> None:
        """Ends the client now if its process has exited, ahead of the task that waits for that."""
        if client.ended_at is None and self._has_exited(client):
            self._end(client)

    async def _wait_for_exit(self, client: RingClient, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                if client in self._pidfds:
                    await anyio.wait_readable(self._pidfds[client])
                else:
                    while processes.is_running(client.peer):
                        await anyio.sleep(_POLL_PERIOD)
                self._end(client)
                self._wake_recorder()
        finally:
            if client in self._pidfds:
                os.close(self._pidfds.pop(client))

    def _has_exited(self, client: RingClient) -> bool:
        if client in self._pidfds:
            return processes.has_exited(self._pidfds[client])
        return client.peer.pid != 0 and not processes.is_running(client.peer)

    async def _watch_for_oom_kills(self) -> None:
        while self._scopes:
            self._oom.poll()
            await anyio.sleep(_OOM_POLL_PERIOD)
        self._is_watching_for_oom_kills = False

    def _end(self, client: RingClient) -> None:
        """Ends the client. A signal or an exit code other than 0 is also recorded as a mark."""
        if client.ended_at is None:
            client.exit = self._exit_of(client)
            args = self._describe(client)
            if args:
                client.gauges.mark(Label("exited", "process"), time.monotonic_ns(), args)
        client.end()

    def _exit_of(self, client: RingClient) -> Exit:
        status = None
        if client in self._pidfds:
            status = processes.wait_status(self._pidfds[client], client.peer)
        if status is None:
            status = client.reported_wait_status()
        if status is None:
            if client in self._scopes and self._oom.memory_if_victim(client):
                return Exit(signal=signal.SIGKILL.value)
            return Exit(is_abrupt=client.reports_exit)  # a signal, or _exit()
        if os.WIFSIGNALED(status):
            return Exit(signal=os.WTERMSIG(status))
        return Exit(code=os.WEXITSTATUS(status))

    def _describe(self, client: RingClient) -> dict[str, object]:
        """Returns the args of the mark `exited`. There are none for a process that ended well."""
        exit = client.exit
        if exit.signal == signal.SIGKILL and (memory := self._oom.memory_if_victim(client)):
            figures = {"memory_limit": memory.limit, "memory_peak": memory.peak}
            known = {name: value for name, value in figures.items() if value}
            return {"signal": exit.signal, "out_of_memory": True, **known}
        if exit.signal:
            return {"signal": exit.signal}
        return {"code": exit.code} if exit.code else {}
