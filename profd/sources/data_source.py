"""The interface between the recorder and whatever the daemon measures by itself.

To add a source, subclass DataSource, override the methods that it needs, and add it to the list of
sources in profd/daemon/service.py.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from profd.config import Config
from profd.events import Batch, Loss
from profd.sources.gauges import Gauges
from profd.sources.stacks.program import Program


class Audience(Enum):
    """Whose trace files get a set of gauges that belongs to no client."""

    BACKGROUND = auto()  # every owner's, but a change never starts a file
    PUBLIC = auto()  # every owner's; a change starts a file for the daemon's, and any with clients
    PRIVATE = auto()  # only those of the daemon's own user


class TracedProgram(Program, Protocol):
    """A client's process, as sources see it."""

    gauges: Gauges  # written to the files of the client's owner
    has_ended: bool

    @property
    def is_measured(self) -> bool:
        """Whether to record its CPU and memory. Of a process's clients, only one is measured."""

    @property
    def withholds_source_code(self) -> bool:
        """Whether it has published source code that its settings keep out of the trace."""

    def is_enabled(self, setting: str, config: Config) -> bool:
        """The value of a per-program setting, for which `config` gives the default."""


class ProgramEvents(NamedTuple):
    """Events that a source has recorded about one client, for the files of its owner."""

    program: TracedProgram  # one that was given to `follow`; it may have ended since
    batch: Batch
    lost: dict[Loss, int]


class DataSource:
    """A source of counters or events. Every method does nothing by default.

    A source sets counters on Gauges, its own or a program's, and returns other events from `take`.
    `run` and `prepare` are called on the event loop, and must not block. The rest are called on the
    recorder thread, where waiting delays all recording. No method may raise, since that ends the
    daemon: leave out a reading that fails.
    """

    async def run(self) -> None:
        """Does the source's background work. It is cancelled when the daemon stops."""

    def prepare(self, config: Config) -> None:
        """Brings state that the event loop owns up to date, before each call to the recorder."""

    def configure(self, config: Config) -> None:
        """Applies changed settings."""

    def follow(self, programs: Sequence[TracedProgram]) -> None:
        """Sets the programs to measure, in every round. There are none while recording is off."""

    def measure(self, is_flushing: bool) -> None:
        """Takes the readings that are due, in every round while recording is on.

        Rounds can be milliseconds apart, so a source keeps its own period. `is_flushing` means that
        a request is about to finish the files, which makes a fresher reading worthwhile.
        """

    def flush(self) -> None:
        """Waits briefly until `take` can return everything that has been measured so far."""

    def take(self) -> Sequence[ProgramEvents]:
        """Returns the events since the last call."""
        return ()

    def gauges(self, audience: Audience) -> Sequence[Gauges]:
        """Returns the source's own gauges for this audience."""
        return ()
