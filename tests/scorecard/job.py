"""An entry of the table: how to run a job, what it needs of the machine, and its right answer."""

import math
from dataclasses import dataclass
from pathlib import Path

from tests.scorecard.answer import Answer

PROGRAMS = Path(__file__).with_name("jobs")
RECORDINGS = Path(__file__).parents[2] / "build/scorecard"

# Values of `Job.cores`.
ASLEEP = 0  # it hangs, or sleeps nearly all the time
BUSY = 1  # even if it sleeps for most of each step, since its daemon and its analysis need room
ALONE = math.inf  # no other job may run beside it


@dataclass(frozen=True)
class Job:
    name: str  # of its program in jobs/, or of its scenario on the simulator
    answer: Answer | list[Answer] | None = None  # any of a list is right; None for a healthy job

    torch: bool = True  # whether to record it with --torch
    asgi: bool = False  # and with --asgi
    ranks: int = 1  # with more, it runs under torchrun
    gpu: str = ""  # "simulator" for tests/simgpu, or "standin" for the driver in tests/nvml
    cpu_quota: float | None = None  # in cores
    memory_limit: int | None = None  # in bytes

    exit_code: int = 0  # of `profctl run`, if the job goes as planned
    # For a hang: once it has printed this text, it gets SIGTERM after so many seconds.
    stop_after: tuple[str, float] | None = None

    cores: float = BUSY  # what all its processes use, once they have started up
    startup_s: float = 6  # for so long each rank takes a whole core, as it imports

    @property
    def answers(self) -> list[Answer]:
        return [self.answer] if isinstance(self.answer, Answer) else self.answer or []

    @property
    def folder(self) -> Path:
        """Where its last run is kept."""
        return RECORDINGS / (f"sim_{self.name}" if self.gpu == "simulator" else self.name)

    @property
    def label(self) -> str:
        """Its name on the command line and in the score."""
        return self.folder.name
