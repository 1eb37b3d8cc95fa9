"""Builds the daemon's parts, and runs them from start-up to a clean stop.

This is the only module that knows them all: the lists of data sources and of observers are here.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from profd.config import Config
from profd.daemon import descriptor_store
from profd.daemon.ingest.client import Client
from profd.daemon.ingest.registry import ClientRegistry
from profd.daemon.ingest.shared_memory.known_rings import RingState, RingStateFile
from profd.daemon.observers.activity import ActivityObserver
from profd.daemon.observers.awaits import AwaitsObserver
from profd.daemon.observers.findings import Findings
from profd.daemon.observers.histograms import Histograms
from profd.daemon.observers.observer import BatchObserver
from profd.daemon.observers.progress import ProgressObserver
from profd.daemon.recording.recorder import Recorder
from profd.daemon.recording.runner import RecorderRunner
from profd.daemon.recording.storage import Storage
from profd.daemon.recording.timed_captures import TimedCaptures
from profd.daemon.server.access import Access, group_id
from profd.daemon.server.context import Context
from profd.daemon.server.quotas import Quota
from profd.daemon.server.server import Server
from profd.daemon.server.status import status_line
from profd.daemon.settings import Settings
from profd.daemon.systemd import Systemd
from profd.daemon.watching.watcher import Watcher
from profd.errors import Error
from profd.sources.data_source import DataSource
from profd.sources.gauges import Gauges
from profd.sources.gpu.monitor import GpuMonitor
from profd.sources.host import HostCounters
from profd.sources.stack_samples import StackSamples
from profd.trace.folder import host_name

log = logging.getLogger(__name__)

CONTROL_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP  # two to stop, and one to reload
_ABANDONED_POLL_PERIOD = 1.0  # seconds between a private daemon's checks for its last client


class Service:
    """The whole daemon. Owned by the event loop. Building it raises Error if it cannot start."""

    def __init__(
        self,
        settings: Settings,
        systemd: Systemd,
        listener: socket.socket,
        tasks: TaskGroup,
        private: bool,
    ) -> None:
        """A private daemon is one that `profctl run` starts for a single command."""
        config = settings.current
        self._settings = settings
        self._systemd = systemd
        self._tasks = tasks
        self._problems: dict[str, str] = {}
        self._timed_captures = TimedCaptures()
        self._access = access = Access(settings.system)
        access.admin_gid = group_id(config.admin_group) if access.system else None

        activity, awaits, progress = ActivityObserver(), AwaitsObserver(), ProgressObserver()
        findings = Findings()
        observers: list[BatchObserver] = [activity, awaits, progress]
        observers += self._serve_metrics(config.metrics_address, progress, findings)

        self._storage = Storage(config, access, private, must_work=not systemd.is_activated)
        ring_state_file = RingStateFile(self._storage.path)
        inherited = self._recover(ring_state_file)

        self._gpus = GpuMonitor(host_name(), config.gpu_period, self._gauges_for_gpu_memory)
        samples = StackSamples(config)
        self._sources: list[DataSource] = [HostCounters(host_name(), config), self._gpus, samples]

        quota = Quota()
        self._recorder = Recorder(config, self._storage, access.own, self._sources, observers)
        self._registry = ClientRegistry(
            access, quota, self._recorder, systemd, inherited, tasks, self._wake_recorder
        )
        self._runner = RecorderRunner(
            self._recorder,
            self._registry,
            self._sources,
            ring_state_file,
            lambda: self.config,
            systemd if systemd.is_activated else None,
            self._on_clients_removed,
        )
        self._context = Context(
            self,
            access,
            self._registry,
            self._recorder,
            self._runner,
            self._timed_captures,
            self._gpus,
            samples.sampler,
            activity,
            awaits,
            findings,
            self._problems,
        )
        self._watcher = Watcher(self._context, progress, tasks)
        self._storage.summarizer.on_built = self._watcher.note_summary
        self._server = Server(listener, self._context, quota, systemd, systemd.is_activated, tasks)
        for gone, why in self._registry.adopt_inherited_rings():
            self._recorder.note_vanished(gone.owner, gone.process, why)

    @property
    def config(self) -> Config:
        return self._settings.current

    async def run(self) -> None:
        """Runs until it is told to stop, and then finishes the traces.

        The caller has blocked the signals that would stop it, so that none is missed before this.
        """
        self._tasks.start_soon(self._server.run)
        for source in self._sources:
            self._tasks.start_soon(source.run)
        self._tasks.start_soon(self._runner.run)
        self._tasks.start_soon(self._watcher.run)
        self._storage.summarizer.start()
        state = "recording" if self._recorder.recording else "not recording until `profctl start`"
        log.info("listening on %s; %s", self.config.socket, state)
        log.info("traces go to %s", self._storage.path)
        self._systemd.notify("READY=1")
        self._tasks.start_soon(self._systemd.send_heartbeats, partial(status_line, self._context))
        if self._storage.is_private:
            await self._serve_one_command()
            await self._stop()
            return
        with anyio.open_signal_receiver(*CONTROL_SIGNALS) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, CONTROL_SIGNALS)
            async for received in signals:
                if received != signal.SIGHUP:
                    break
                self._systemd.notify("RELOADING=1")
                await self._reload()
                self._systemd.notify("READY=1")
            await self._stop()

    async def _serve_one_command(self) -> None:
        """Waits for `profctl run` to say stop or, if that was killed, for the last client."""
        with contextlib.suppress(BrokenPipeError):  # it has been killed already
            os.write(sys.stdout.fileno(), b"ready\n")
        await anyio.wait_readable(sys.stdin.fileno())
        if not os.read(sys.stdin.fileno(), 1):
            await self._server.drain()
            while self._registry.clients:
                await anyio.sleep(_ABANDONED_POLL_PERIOD)

    async def change_settings(self, values: dict[str, Any]) -> None:
        self._settings.change(values)
        await self._apply_settings()

    async def _stop(self) -> None:
        self._systemd.notify("STOPPING=1", "STATUS=finishing the traces")
        await self._timed_captures.end_all()
        await self._server.drain()
        await self._runner.call_and_publish(self._recorder.close)
        await self._watcher.finish()
        # This blocks the loop, so that the recorder begins no new file meanwhile.
        self._storage.summarizer.wait(even_for_small_traces=not self._storage.is_private)
        self._storage.summarizer.close()
        log.info("stopped")
        self._tasks.cancel_scope.cancel()

    async def _reload(self) -> None:
        try:
            needing_restart = await anyio.to_thread.run_sync(self._settings.reload)
        except Error as error:
            self._report_problem("reload", f"keeping the old settings: {error}")
            return
        self._problems.pop("reload", None)
        await self._apply_settings()
        log.info("reloaded the settings")
        for name in needing_restart:
            log.warning("the new %s takes effect after a restart", name)

    async def _apply_settings(self) -> None:
        config = self.config
        for source in self._sources:  # now, since the recorder may be waiting for the disk
            source.prepare(config)
        if self._access.system:  # looking up a group can wait for the network
            self._access.admin_gid = await anyio.to_thread.run_sync(group_id, config.admin_group)
        await self._runner.call(self._recorder.configure, config)
        self._runner.wake()

    def _recover(self, ring_state_file: RingStateFile) -> RingState:
        """Finishes the files that a killed daemon left. Returns its rings and read positions."""
        state = ring_state_file.load()
        for name, descriptor in self._systemd.stored(descriptor_store.FILE):
            self._storage.restore(name.removeprefix(descriptor_store.FILE), descriptor)
            self._systemd.unstore(name)
        unfinished = self._storage.unfinished()
        for writer in unfinished:
            for key, cursor in writer.manifest.cursors.items():
                # A ring can be in two files, if the earlier one was still waiting for the disk.
                if (
                    key in state.rings
                    and cursor.position >= state.cursors.get(key, cursor).position
                ):
                    state.cursors[key] = cursor
        ring_state_file.save(state)  # first, since a repaired file's cursors are never read again
        self._storage.repair(unfinished)
        return state

    def _serve_metrics(
        self, address: str, progress: ProgressObserver, findings: Findings
    ) -> list[BatchObserver]:
        """Starts serving /metrics, if there is an address. Returns the observers that it needs."""
        if not address:
            return []
        # Most daemons never load Prometheus's library.
        from profd.daemon.observers import job_metrics, metrics

        try:
            listener = metrics.listen(address)
        except Error as error:
            if not self._systemd.is_activated:
                raise
            self._report_problem("metrics", str(error))  # no one sees a service fail, so record on
            return []

        def totals() -> metrics.DaemonTotals:
            return metrics.DaemonTotals(
                self._recorder.recording,
                len(self._registry.clients),
                self._storage.total_size,
                self._recorder.total_losses(None),
            )

        async def serve() -> None:
            jobs = job_metrics.JobMetrics(lambda: self._registry.clients, progress, findings)
            await metrics.serve(listener, totals, self._gpus, histograms, jobs)

        histograms = Histograms()
        self._tasks.start_soon(serve)
        return [histograms]

    def _report_problem(self, topic: str, message: str) -> None:
        log.error("%s", message)
        self._problems[topic] = message

    def _gauges_for_gpu_memory(self, pid: int) -> Gauges | None:
        client = self._registry.of_pid(pid)
        if client and client.program.is_enabled("profile_memory", self.config):
            return client.gauges
        return None

    # These two are passed to parts that are built before the one that they call.

    def _wake_recorder(self) -> None:
        self._runner.wake()

    def _on_clients_removed(self, clients: list[Client]) -> None:
        self._server.disconnect_corrupt(clients)
