"""The stack sampler (in stacks/) as a DataSource: picks its targets, and batches its samples."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from profd.config import Config
from profd.events import Details, Label, Loss, batch_of_samples
from profd.sources.data_source import DataSource, ProgramEvents, TracedProgram
from profd.sources.stacks.sampler import Sampler
from profd.stacks import Stack

log = logging.getLogger(__name__)

P = TypeVar("P", bound=TracedProgram)

_RATE_LOWERED = Label("sample rate lowered", "sampler")
_REMINDER_PERIOD = 60.0  # seconds between those marks, while a program's rate stays lowered


def one_for_each_process(programs: Iterable[P]) -> list[P]:
    """Picks one program for each live process that the daemon can see.

    A process can have several clients. One with shared memory is preferred, since only through it
    can Python stacks be read.
    """
    chosen: dict[int, P] = {}
    for program in programs:
        is_visible = not program.has_ended and program.pid and program.namespace
        if is_visible and (program.pid not in chosen or program.nonce):
            chosen[program.pid] = program
    return list(chosen.values())


def _without_source_code(details: Details) -> Details:
    if not details.stack or not any(frame.source for frame in details.stack.frames):
        return details
    return Details(stack=Stack(frame._replace(source=None) for frame in details.stack.frames))


class StackSamples(DataSource):
    """Used on the recorder thread. The sampler does its work on a thread of its own."""

    def __init__(self, config: Config) -> None:
        self.sampler = Sampler(config.sampler, config.sample_rate)
        self._reminded_at: WeakKeyDictionary[TracedProgram, float] = WeakKeyDictionary()

    def configure(self, config: Config) -> None:
        self.sampler.configure(config.sampler, config.sample_rate)

    def follow(self, programs: Sequence[TracedProgram]) -> None:
        self.sampler.follow(one_for_each_process(programs))

    def measure(self, is_flushing: bool) -> None:
        """Marks the traces of programs whose rate the sampler has lowered to save CPU."""
        for slowed, (rate, ebpf_rate) in self.sampler.slowed().items():
            program = cast(TracedProgram, slowed)
            now = time.monotonic()
            reminded_at = self._reminded_at.get(program)
            if reminded_at is None:
                name = program.gauges.process.name
                lowered = f"{ebpf_rate} samples" if ebpf_rate else f"{rate:.2g} polls"
                log.info("to save CPU, %s (pid %d) gets %s a second", name, program.pid, lowered)
            if reminded_at is None or now - reminded_at >= _REMINDER_PERIOD:
                self._reminded_at[program] = now
                args = {"looks_a_second": round(rate, 2)}
                args |= {"samples_a_second": ebpf_rate} if ebpf_rate else {}
                program.gauges.mark(_RATE_LOWERED, time.monotonic_ns(), args)

    def flush(self) -> None:
        self.sampler.catch_up()

    def take(self) -> list[ProgramEvents]:
        taken = []
        for sampled, report in self.sampler.take().items():
            program = cast(TracedProgram, sampled)
            batch = batch_of_samples(program.gauges.process, report.samples, report.thread_names)
            if program.withholds_source_code:
                # A thread that goes on waiting keeps its stack from before the setting changed.
                batch = replace(batch, details=list(map(_without_source_code, batch.details)))
            lost = {Loss.samples_full: report.lost} if report.lost else {}
            taken.append(ProgramEvents(program, replace(batch, on_written=report.on_written), lost))
        return taken
