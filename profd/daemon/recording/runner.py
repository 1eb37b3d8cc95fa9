"""Runs the recorder on a worker thread, one call at a time, so that a slow disk never blocks the
event loop. It also calls the recorder in rounds, for as long as the daemon runs.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import anyio

from profd.config import Config
from profd.daemon import descriptor_store
from profd.daemon.descriptor_store import DescriptorStore
from profd.daemon.ingest.client import Client
from profd.daemon.ingest.registry import ClientRegistry
from profd.daemon.ingest.shared_memory.known_rings import RingStateFile
from profd.daemon.recording.recorder import Recorder
from profd.errors import Error
from profd.sources.data_source import DataSource

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_PERIOD = 1.0  # seconds between rounds, unless a client wakes the recorder sooner
_MIN_PERIOD = 0.002  # seconds; lets events gather, however often clients wake the recorder


class _FolderUnreachable(Exception):
    """The output folder was deleted, and systemd's sandbox does not let us create it again."""


class RecorderRunner:
    """Owned by the event loop."""

    def __init__(
        self,
        recorder: Recorder,
        registry: ClientRegistry,
        sources: Sequence[DataSource],
        ring_state_file: RingStateFile,
        current_config: Callable[[], Config],
        store: DescriptorStore | None,
        on_removed: Callable[[list[Client]], None],
    ) -> None:
        """`store` is None unless systemd runs the daemon. `on_removed` gets finished clients."""
        self.busy_since: float | None = None  # when the call that is running now began
        self._recorder = recorder
        self._registry = registry
        self._sources = sources
        self._ring_state_file = ring_state_file
        self._current_config = current_config
        self._store = store
        self._on_removed = on_removed
        self._woken = anyio.Event()
        self._round_ended = anyio.Event()
        self._lock = anyio.Lock()
        self._thread = anyio.CapacityLimiter(1)  # so that other blocked threads cannot delay it

    def is_busy(self) -> bool:
        return self._lock.locked()

    def wake(self) -> None:
        """Asks for the next round now."""
        self._woken.set()

    async def catch_up(self, timeout: float) -> None:
        """Waits for a round that reads what clients have recorded by now, unless the disk hangs."""
        self.wake()
        with anyio.move_on_after(timeout):
            await self._round_ended.wait()

    async def run(self) -> None:
        while True:
            self._woken = anyio.Event()
            round_ended, self._round_ended = self._round_ended, anyio.Event()
            has_backlog = await self.call(self._recorder.tick)
            round_ended.set()
            if has_backlog:
                continue
            ended_at = time.monotonic()
            with anyio.move_on_after(min(_IDLE_PERIOD, self._recorder.next_rotation() - ended_at)):
                await self._woken.wait()
            if (too_soon := ended_at + _MIN_PERIOD - time.monotonic()) > 0:
                await anyio.sleep(too_soon)

    async def call(self, method: Callable[..., T], *args: object) -> T:
        """Runs one of the recorder's methods on the recorder thread, and returns its result."""
        async with self._lock:
            self._recorder.clients = self._registry.clients
            for source in self._sources:
                source.prepare(self._current_config())
            ring_state = self._registry.state_if_changed()

            def on_recorder_thread() -> T:
                if self._store and self._recorder.storage.is_unreachable():
                    raise _FolderUnreachable
                # The next daemon must know of a ring before any of its events are in a file.
                self._ring_state_file.save(ring_state)
                return method(*args)

            self.busy_since = time.monotonic()
            try:
                result = await anyio.to_thread.run_sync(on_recorder_thread, limiter=self._thread)
                self._registry.note_state_saved()
                return result
            except _FolderUnreachable:
                self._exit_for_restart()
            finally:
                self.busy_since = None
                self._update_clients()

    async def call_and_publish(
        self, method: Callable[..., list[Path]], *args: object
    ) -> list[Path]:
        """As `call`, and then waits until the files that it returns have their final names.

        Recording goes on meanwhile. Raises Error if a file could not be given its name.
        """
        disk_sync = self._recorder.storage.disk_sync
        try:
            paths = await self.call(method, *args)
        finally:
            await asyncio.wrap_future(disk_sync.when_done())
            await self.call(self._recorder.do_housekeeping)
        for path in paths:
            if failure := disk_sync.failures.get(path):
                raise Error(failure)
        return paths

    def _update_clients(self) -> None:
        # Recording may have been switched after these clients came, without their being told.
        for client in self._registry.clients[len(self._recorder.clients) :]:
            client.set_recording(self._recorder.recording)
        self._recorder.clients = ()
        if finished := self._registry.remove_finished():
            self.wake()
            self._on_removed(finished)

    def _exit_for_restart(self) -> NoReturn:
        """Has systemd start a daemon in a new sandbox. Exiting as in a crash loses no ring."""
        assert self._store
        log.error("%s was deleted; restarting to create it", self._recorder.storage.path.parent)
        for pipeline in self._recorder.pipelines.values():
            if writer := pipeline.output.writer:
                name = f"{descriptor_store.FILE}{pipeline.owner.folder}/{writer.path.name}"
                self._store.store(name, writer.descriptor)
        os._exit(1)
