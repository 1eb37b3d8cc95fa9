"""Moves events from the clients and the data sources to their owners' files, and decides when those
files rotate. Each owner has a Pipeline, which does the writing and the rotating.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from profd.config import Config
from profd.daemon.ingest.client import Client
from profd.daemon.ingest.program import ClientProgram
from profd.daemon.observers.observer import BatchObserver
from profd.daemon.peers import Owner
from profd.daemon.recording import heap
from profd.daemon.recording.losses import Losses
from profd.daemon.recording.pipeline import Pipeline
from profd.daemon.recording.storage import Storage
from profd.errors import Error
from profd.events import Batch, Exit, Loss, Process, Vanished, batch_of, exit_event, host_process
from profd.sources.data_source import Audience, DataSource
from profd.sources.gauges import Gauges
from profd.trace.folder import host_name

_MAX_PAST_OWNERS = 1024  # whose losses are kept apart; containers come and go without end
_MAX_QUIET_ROUND = 0.1  # seconds; a sync that is due sooner may fall within this round
_RESCAN_PERIOD = 60.0  # seconds between scans of the folder, for files that others add or delete


@dataclass(eq=False)
class Capture:
    """Collects the paths of files as they are finished: one owner's, or with None everyone's."""

    owner: Owner | None
    paths: list[Path] = field(default_factory=list)

    def covers(self, owner: Owner) -> bool:
        return self.owner in (None, owner)


class Recorder:
    """Owned by the recorder thread: its methods block on the disk, so call them through the runner.

    The event loop may read its attributes, and call `next_rotation` and `total_losses`. A file
    that a method returns exists only after `RecorderRunner.call_and_publish`.
    """

    def __init__(
        self,
        config: Config,
        storage: Storage,
        daemon_owner: Owner,
        sources: Sequence[DataSource],
        observers: Sequence[BatchObserver],
    ) -> None:
        self.storage = storage
        self.clients: tuple[Client, ...] = ()  # the runner sets these for the length of each call
        self.pipelines: dict[Owner, Pipeline] = {}  # replaced, never changed
        self.recording = config.autostart
        self.started_at = 0  # when recording was last started; 0 if it has been on all along
        self._config = config
        self._daemon_owner = daemon_owner
        self._sources = sources
        self._observers = observers
        self._is_started = config.autostart  # a capture can keep it recording while this is False
        self._captures: list[Capture] = []
        self._losses: dict[Owner, Losses] = {}
        self._scanned_at = -math.inf
        self._newest_files: list[Path] = []  # kept by retention, for whoever asked for them

    def tick(self) -> bool:
        """One round: moves a chunk for each owner, and rotates the files that are due.

        Returns whether more events are waiting.
        """
        self._update_clients()
        if not self.recording:
            self._discard_events()
        else:
            cutoff = time.monotonic() - self._config.dump_period
            due = [each for each in self._rotating_pipelines() if each.period_began <= cutoff]
            if any(pipeline.clients for pipeline in due):
                self._flush_sources()
            self._advance(flushing=[], is_rotating=bool(due))
            for pipeline in due:
                if pipeline.period_began <= cutoff:  # it may have just rotated for its size
                    pipeline.rotate(self._config)
        self.do_housekeeping()
        return any(pipeline.has_backlog for pipeline in self.pipelines.values())

    def next_rotation(self) -> float:
        """Returns when the next file is due to rotate, by time.monotonic(). It may be infinity."""
        began = [pipeline.period_began for pipeline in self._rotating_pipelines()]
        return min(began, default=math.inf) + self._config.dump_period

    def dump(self, owner: Owner | None, caller: Owner | None = None) -> list[Path]:
        """Finishes and returns the files of one owner, or of all. Raises Error if writing fails.

        If there are no events, `caller` still gets a file.
        """
        if not self.recording:
            return []
        capture = Capture(owner)
        self._captures.append(capture)
        try:
            self._flush(capture, caller)
        finally:
            self._captures.remove(capture)
        for pipeline in self.pipelines.values():
            if capture.covers(pipeline.owner) and pipeline.output.failure:
                raise Error(pipeline.output.failure)
        return capture.paths

    def dump_unless_captured(self, owner: Owner) -> list[Path]:
        """As `dump`, but leaves the file of a running capture whole."""
        return [] if any(each.covers(owner) for each in self._captures) else self.dump(owner)

    def add_events(self, owner: Owner, batches: list[Batch]) -> None:
        """Records events of the daemon's own in an owner's file."""
        for batch in batches if self.recording else ():
            self._pipeline(owner).enqueue(batch)

    def note_vanished(self, owner: Owner, process: Process, why: Vanished) -> None:
        """Records that a program of the previous daemon's has gone, and its last events with it."""
        pipeline = self._pipeline(owner)
        pipeline.losses.add(process, Loss.ring_gone, 1)
        pipeline.enqueue(batch_of(process, [exit_event(Exit(vanished=why), time.monotonic_ns())]))

    def note_command_exit(self, owner: Owner, job: str, exit: Exit) -> None:
        """Records how the command of a `profctl run` ended, whether or not it was a client."""
        event = exit_event(exit, time.monotonic_ns(), job)
        self.add_events(owner, [batch_of(host_process(host_name()), [event])])

    def total_losses(self, owner: Owner | None) -> Counter[str]:
        """Returns the losses of one owner, or of all, by cause, since the daemon started."""
        totals: Counter[str] = Counter()
        for each, losses in self._losses.copy().items():
            if owner in (None, each):
                totals.update(losses.totals.copy())
        return totals

    def start(self) -> None:
        self._is_started = True
        self._set_recording(True)

    def stop(self) -> list[Path]:
        """Stops recording, unless an administrator's capture is running. Returns the last files."""
        self._is_started = False
        if self.storage.is_private:
            self._note_exits_of_survivors()
        try:
            return self.dump(None)
        finally:
            self._set_recording(any(not capture.owner for capture in self._captures))

    def begin_capture(self, owner: Owner | None) -> Capture:
        """Starts new files, which rotate only by size until the capture ends.

        A capture of all owners, which only an administrator can ask for, also turns recording on.
        """
        self.dump(owner)
        self._set_recording(self.recording or not owner)
        self._captures.append(Capture(owner))
        return self._captures[-1]

    def end_capture(self, capture: Capture, caller: Owner) -> list[Path]:
        """Finishes the capture's files, and returns them. Retention may have deleted some."""
        others = [each for each in self._captures if each is not capture]
        keeps_recording = self._is_started or any(not each.owner for each in others)
        try:
            self.dump(capture.owner if keeps_recording else None, caller)
        finally:
            self._captures.remove(capture)
            self._set_recording(keeps_recording)
        return capture.paths

    def claim(self, clients: list[Client]) -> None:
        """Has the clients that a capture has claimed record their layers in every step."""
        for client in clients:
            client.apply_settings(self._config)

    def hold_after(self, clients: list[Client], steps: int | None) -> None:
        for client in clients:
            client.hold_after(steps)

    def release(self, clients: list[Client]) -> None:
        """Ends a capture's hold on the clients, and withdraws its request for kernels."""
        for client in clients:
            client.hold_after(None)
            client.ask_for_kernels(0, 0)
            client.is_claimed = False
            client.apply_settings(self._config)

    def take_files(self, capture: Capture) -> list[Path]:
        """Finishes the capture's open files, and takes all those that it has collected."""
        self.dump(capture.owner)
        paths, capture.paths = capture.paths, []
        return paths

    def configure(self, config: Config) -> None:
        """Applies changed settings."""
        if self.recording and config.continuous_dump != self._config.continuous_dump:
            self._flush(Capture(None), None)
        self._config = config
        for source in self._sources:
            source.configure(config)
        self._update_clients()
        self.do_housekeeping(rescan=True)

    def close(self) -> list[Path]:
        """Finishes every file as the daemon stops. The empty result is for `call_and_publish`."""
        if self.recording:
            self._flush(Capture(None), None)
        for losses in self._losses.values():
            losses.log(everything=True)
        return []

    def _note_exits_of_survivors(self) -> None:
        """Records an exit for each live client, since a private daemon stops before they end."""
        for client in self.clients:
            if client.ended_at is None and self.recording:
                event = exit_event(Exit(), time.monotonic_ns())
                self._pipeline(client.owner).enqueue(batch_of(client.process, [event]))

    def _set_recording(self, recording: bool) -> None:
        if recording == self.recording:
            return
        self._update_clients()
        if recording:
            self.started_at = time.monotonic_ns()
            self._discard_events()
        self.recording = recording
        for client in self.clients:
            client.set_recording(recording)
        self._update_clients()

    def _pipeline(self, owner: Owner) -> Pipeline:
        if owner not in self.pipelines:
            losses = self._losses.setdefault(owner, Losses())
            pipeline = Pipeline(owner, self.storage, losses, self._gauges_for, self._observers)
            self.pipelines = self.pipelines | {owner: pipeline}
        return self.pipelines[owner]

    def _rotating_pipelines(self) -> list[Pipeline]:
        """Returns those whose files rotate every dump_period."""
        if not (self.recording and self._config.continuous_dump):
            return []
        return [
            pipeline
            for pipeline in self.pipelines.values()
            if not any(capture.covers(pipeline.owner) for capture in self._captures)
        ]

    def _update_clients(self) -> None:
        """Gives each client its settings, and hands it to its pipeline and to the sources."""
        by_owner: defaultdict[Owner, list[Client]] = defaultdict(list, {self._daemon_owner: []})
        programs = []
        for client in self.clients:
            client.apply_settings(self._config)
            if not client.is_done:
                by_owner[client.owner].append(client)
                programs.append(client.program)
        for source in self._sources:
            source.follow(programs if self.recording else [])
        for owner in by_owner.keys() | self.pipelines.keys():
            self._pipeline(owner).clients = by_owner[owner]

    def _discard_events(self) -> None:
        """Drops whatever clients and sources have recorded so far."""
        for gauges in self._gauges_for(self._daemon_owner):
            gauges.changes()
        for source in self._sources:
            source.take()
        for pipeline in self.pipelines.values():
            pipeline.discard_events()

    def _gauges(self, audience: Audience) -> list[Gauges]:
        return [gauges for source in self._sources for gauges in source.gauges(audience)]

    def _gauges_for(self, owner: Owner) -> list[Gauges]:
        """Returns the sources' own gauges that go into an owner's files."""
        private = self._gauges(Audience.PRIVATE) if owner == self._daemon_owner else []
        return self._gauges(Audience.BACKGROUND) + self._gauges(Audience.PUBLIC) + private

    def _take_changes(self, audience: Audience) -> list[Batch]:
        return [batch for gauges in self._gauges(audience) for batch in gauges.changes()]

    def _flush_sources(self) -> None:
        for source in self._sources:
            source.flush()

    def _take_from_sources(self) -> None:
        """Queues the sources' events about programs in the pipelines of those programs' owners."""
        for source in self._sources:
            for traced, batch, lost in source.take():
                program = cast(ClientProgram, traced)
                pipeline = self._pipeline(program.owner)
                pipeline.enqueue(batch)
                for cause, count in lost.items():
                    program.lost[cause] += count
                    pipeline.losses.add(batch.process, cause, count)

    def _is_quiet(self) -> bool:
        """Whether the counters of the host and its GPUs can wait for the next sync to disk.

        Writing them is most of an idle daemon's work, and costs about the same for many as for few.
        """
        pipelines = self.pipelines.values()
        return (
            self.storage.seconds_until_sync > _MAX_QUIET_ROUND
            and all(each.output.is_open and not each.has_backlog for each in pipelines)
            and not any(gauges.has_marks for gauges in self._gauges_for(self._daemon_owner))
        )

    def _advance(self, flushing: list[Pipeline], is_rotating: bool = False) -> None:
        """Moves a chunk for each owner. Those in `flushing` read only to their last snapshot."""
        for source in self._sources:
            source.measure(is_flushing=bool(flushing))
        self._take_from_sources()
        for pipeline in self.pipelines.values():
            if pipeline not in flushing:
                pipeline.snapshot_heads()
        can_wait = not (flushing or is_rotating) and self._is_quiet()
        background, public, private = (
            [] if can_wait else self._take_changes(audience)
            for audience in (Audience.BACKGROUND, Audience.PUBLIC, Audience.PRIVATE)
        )
        for pipeline in self.pipelines.values():
            if pipeline.owner != self._daemon_owner:
                worth_a_file = public if pipeline.clients else []
                others = background if pipeline.clients else background + public
            elif self.storage.is_private:  # it runs for one command, so all that it sees matters
                worth_a_file, others = background + public + private, []
            else:
                worth_a_file, others = public + private, background
            pipeline.advance(self._config, worth_a_file, others)

    def _flush(self, capture: Capture, caller: Owner | None) -> None:
        """Writes all that the capture's owners have recorded so far, and finishes their files.

        The other owners are served meanwhile, so that one's backlog does not fill another's ring.
        """
        self._update_clients()
        self._flush_sources()
        self._take_from_sources()
        if caller:
            self._pipeline(caller)
        pipelines = [each for each in self.pipelines.values() if capture.covers(each.owner)]
        for pipeline in pipelines:
            pipeline.snapshot_heads()
        self._advance(flushing=pipelines)
        while any(pipeline.has_backlog for pipeline in pipelines):
            self._advance(flushing=pipelines)
        for pipeline in pipelines:
            pipeline.rotate(self._config)
        if caller and not any(pipeline.finished_files for pipeline in pipelines):
            self.pipelines[caller].rotate(self._config, even_if_empty=True)
        self.do_housekeeping()

    def do_housekeeping(self, rescan: bool = False) -> None:
        """Logs losses, hands finished files to the captures, and applies retention."""
        finished = []
        for pipeline in self.pipelines.values():
            pipeline.losses.log()
            for capture in self._captures:
                if capture.covers(pipeline.owner):
                    capture.paths += pipeline.finished_files
            finished += pipeline.finished_files
            pipeline.finished_files = []
        self._newest_files = finished or self._newest_files
        self._forget_idle_owners()

        writers = [each.output.writer for each in self.pipelines.values() if each.output.writer]
        self.storage.sync_open_files(writers)
        has_published = self.storage.list_published()
        period = min(_RESCAN_PERIOD, self._config.max_age / 2)
        rescan = rescan or time.monotonic() - self._scanned_at >= period
        if rescan:
            self._scanned_at = time.monotonic()
            self.storage.rescan()
            heap.release_freed_memory()
        if has_published or rescan:
            self.storage.delete_expired(self._config, keep=set(self._newest_files))

    def _forget_idle_owners(self) -> None:
        idle = {owner for owner, each in self.pipelines.items() if each.is_idle}
        idle.discard(self._daemon_owner)
        self.pipelines = {key: each for key, each in self.pipelines.items() if key not in idle}
        for owner in idle:
            if not self._losses[owner].totals:
                del self._losses[owner]
        while len(self._losses) - len(self.pipelines) > _MAX_PAST_OWNERS:
            oldest = next(owner for owner in self._losses if owner not in self.pipelines)
            self._losses[self._daemon_owner].totals += self._losses.pop(oldest).totals
