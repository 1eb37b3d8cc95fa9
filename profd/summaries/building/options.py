"""What to leave out of a summary that is built for one query. A stored one has the defaults."""

import re
from dataclasses import dataclass

from profd.summaries.tables import Window

ALL_TIME = -(2**62), 2**62


@dataclass(frozen=True)
class Options:
    window: Window = ALL_TIME  # on the trace's monotonic clock
    host_window: Window = ALL_TIME  # for the counters of the host and its GPUs
    wanted: re.Pattern[str] | None = None  # these names are kept if there are too many
    keeps_every_step: bool = False
    tid: int | None = None  # only this thread's ranges; all threads' samples are kept
    track: int | None = None  # a task's, as the trace numbers it
    within: str | None = None  # only the samples that were taken in ranges of this name
    only_training: bool = False  # leave out evaluation, checkpoints and compilation
