"""The daemon's parts, put together, and its life from start to a clean finish."""

import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from profd.daemon import requests
from profd.daemon.client import Client
from profd.daemon.known_rings import KnownRings
from profd.daemon.peers import Access, group_id
from profd.daemon.recorder import Recorder
from profd.daemon.roster import Roster
from profd.daemon.server import Server
from profd.daemon.settings import Settings
from profd.daemon.storage import Storage
from profd.errors import Error
from profd.events import Loss
from profd.sources.gauges import Gauges
from profd.sources.gpu.monitor import GpuMonitor
from profd.sources.host import HostMeter
from profd.trace.folder import host_name

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 1.0  # clients wake the recorder sooner when they need to
_SHORTEST_TICK = 0.002


class Service:
    def __init__(
        self,
        settings: Settings,
        access: Access,
        listener: socket.socket,
        tasks: TaskGroup,
        private: bool,
    ) -> None:
        config = settings.current
        self.settings, self.access = settings, access
        self._tasks = tasks
        self._woken = anyio.Event()
        self._recorder_lock = anyio.Lock()
        self._recorder_thread = anyio.CapacityLimiter(1)
        access.admin_gid = group_id(config.admin_group) if access.system else None

        self.storage = Storage(config, private, access.admin_gid)
        self._known_rings = KnownRings(self.storage.path)
        inherited = self._known_rings.load()
        unfinished = self.storage.unfinished()
        for writer in unfinished:
            inherited.cursors |= {
                k: c for k, c in writer.summary.cursors.items() if k in inherited.rings
            }
        self._known_rings.save(inherited)  # first, since a repaired file is not looked at again
        self.storage.repair(unfinished)

        self.roster = Roster(access, tasks, inherited, self.wake)
        self.gpus = GpuMonitor(host_name(), config.gpu_period, self._memory_gauges)
        self.recorder = Recorder(
            config,
            self.storage,
            access.own,
            HostMeter(host_name()),
            self.gpus,
            lambda: self._clients_to_record,
            settings.of_program,
        )
        self._clients_to_record: tuple[Client, ...] = ()
        self.roster.not_before = lambda: self.recorder.started_at
        self.roster.on_admit = lambda client: client.set_recording(self.recorder.recording)
        self.server = Server(listener, access, self.roster, tasks, self.wake)
        self.server.answer = partial(requests.answer, self)
        for known in self.roster.take_back():
            self.recorder.losses[known.owner].add(known.process, Loss.ring_gone, 1)

    def wake(self) -> None:
        self._woken.set()

    def _memory_gauges(self, pid: int) -> Gauges | None:
        client = self.roster.of_pid(pid)
        return (
            client.gauges if client and self.settings.of_program(client, "profile_memory") else None
        )

    async def record(self, work: Callable[..., T], *args: object) -> T:
        """Run one of the recorder's methods. A ring is on record before any of it is written."""
        async with self._recorder_lock:
            self._clients_to_record = self.roster.clients
            self.gpus.catch_up()
            state = self.roster.state_if_changed()

            def in_thread() -> T:
                self._known_rings.save(state)
                return work(*args)

            try:
                return await anyio.to_thread.run_sync(in_thread, limiter=self._recorder_thread)
            finally:
                self._let_go()

    def _let_go(self) -> None:
        for client in self.roster.clients[len(self._clients_to_record) :]:
            client.set_recording(self.recorder.recording)  # it came while that may have changed
        if done := set(self.roster.sweep()):
            self.wake()
            for connection in self.server.connections:
                if connection.ring in done and connection.ring and connection.ring.failure:
                    connection.refuse(connection.ring.failure)
        self._clients_to_record = ()

    async def apply_settings(self) -> None:
        config = self.settings.current
        if self.access.system:
            gid = await anyio.to_thread.run_sync(group_id, config.admin_group)
            self.access.admin_gid = self.storage.admin_gid = gid
        self.gpus.set_period(config.gpu_period)
        await self.record(self.recorder.configure, config)
        self.wake()

    async def _keep_recording(self) -> None:
        while True:
            self._woken = anyio.Event()
            if await self.record(self.recorder.tick):
                continue
            await anyio.sleep(_SHORTEST_TICK)
            due = self.recorder.next_rotation() - time.monotonic()
            with anyio.move_on_after(min(_TICK, due)):
                await self._woken.wait()

    async def _reload(self) -> None:
        try:
            waiting = await anyio.to_thread.run_sync(self.settings.reload)
        except Error as error:
            log.error("keeping the old settings: %s", error)
            return
        await self.apply_settings()
        log.info("reloaded the settings")
        for name in waiting:
            log.warning("the new %s takes effect after a restart", name)

    async def stop_when_abandoned(self) -> None:
        """A private daemon outlives a killed `profctl run` for as long as the job does."""
        await anyio.wait_readable(sys.stdin.fileno())
        await self.server.settle()
        while self.roster.clients:
            await anyio.sleep(_TICK)
        signal.raise_signal(signal.SIGTERM)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Until SIGTERM or SIGINT."""
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            for task in (self.server.run, self.gpus.run, self._keep_recording):
                self._tasks.start_soon(task)
            state = (
                "recording" if self.recorder.recording else "not recording until `profctl start`"
            )
            log.info("listening on %s; %s", self.settings.current.socket, state)
            log.info("traces go to %s", self.storage.path)
            on_ready()
            async for received in signals:
                if received != signal.SIGHUP:
                    break
                await self._reload()
            await self.server.settle()
            await self.record(self.recorder.close)
            await self.record(lambda: None)  # saves the rings without those that have ended
            log.info("stopped")
            self._tasks.cancel_scope.cancel()
