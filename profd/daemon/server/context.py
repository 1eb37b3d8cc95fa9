"""The parts of the daemon that requests read and control. The service builds them."""

from dataclasses import dataclass
from typing import Any, Protocol

from profd.config import Config
from profd.daemon.ingest.registry import ClientRegistry
from profd.daemon.observers.activity import ActivityObserver
from profd.daemon.observers.awaits import AwaitsObserver
from profd.daemon.observers.findings import Findings
from profd.daemon.recording.recorder import Recorder
from profd.daemon.recording.runner import RecorderRunner
from profd.daemon.recording.timed_captures import TimedCaptures
from profd.daemon.server.access import Access
from profd.sources.gpu.monitor import GpuMonitor
from profd.sources.stacks.sampler import Sampler


class LiveSettings(Protocol):
    @property
    def config(self) -> Config:
        """The settings in force."""

    async def change_settings(self, values: dict[str, Any]) -> None:
        """Parses and applies new values. Raises UsageError."""


@dataclass(frozen=True)
class Context:
    settings: LiveSettings
    access: Access
    registry: ClientRegistry
    recorder: Recorder
    runner: RecorderRunner
    timed_captures: TimedCaptures
    gpus: GpuMonitor
    sampler: Sampler
    activity: ActivityObserver
    awaits: AwaitsObserver
    findings: Findings
    problems: dict[str, str]  # what is wrong with the daemon's own set-up, by topic
