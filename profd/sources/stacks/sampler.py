"""The sampler's thread, which serves every program, and its interface for the rest of the daemon.

The thread works in rounds. Each drains the eBPF ring buffer, and then for each program decodes its
records, polls it if that is due, and hands over its samples.

Reading a program can block for ever, as when a driver holds its memory lock. A new thread then
takes over the other programs. If the stuck one resumes, it finishes with that program and exits.
"""

import contextlib
import logging
import os
import random
import select
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from profd.errors import Error
from profd.sources.stacks.ebpf import Ebpf
from profd.sources.stacks.inspector import CLOSED, explain_delay
from profd.sources.stacks.program import Program
from profd.sources.stacks.schedule import BUDGET, Schedule, fair_share
from profd.sources.stacks.target import Report, SamplingTarget
from profd.stacks import ThreadState

log = logging.getLogger(__name__)

# Seconds between polls that cannot sample running threads, as when eBPF does that.
_SLOW_POLL_PERIOD = 1.0
# Polls a second of a program whose threads go in and out of waits. It is lower if `sample_rate` is
# below its default: no more than _MAX_WAIT_RATE_RATIO times that.
_WAIT_RATE = 25
_MAX_WAIT_RATE_RATIO = 4 / 3
# Seconds between polls of a program that has used no CPU for _IDLE_AFTER_NS.
_IDLE_POLL_PERIOD = 0.25
_IDLE_AFTER_NS = 2 * 10**9
# Seconds before sampling a client that has no shared memory. Most of those have exited by then.
_START_DELAY = 0.25
# Seconds on one program after which the thread counts as stuck. Callers wait no longer than this.
_STUCK_TIMEOUT = 1.0
# Samples kept for the recorder, which may be waiting for its disk. Further ones count as lost.
_MAX_PENDING_SAMPLES = 200_000


class _Settings(NamedTuple):
    mode: str  # one of config.SAMPLERS
    rate: int  # samples a second

    @property
    def wait_interval(self) -> float:
        """The seconds between polls that are to show where threads wait briefly."""
        return 1 / min(_WAIT_RATE, self.rate * _MAX_WAIT_RATE_RATIO)


@dataclass(eq=False)
class _Entry:
    """The sampler's state for one program."""

    target: SamplingTarget
    schedule: Schedule
    settings: _Settings | None = None  # those last applied to it; None until sampling begins
    busy_since: float | None = None  # set while a thread is working on it
    served_by: int = 0  # the id of the last such thread
    has_failed: bool = False
    ebpf_rate: int = 0  # at which eBPF was last attached
    ebpf_share: float = 0  # of its latest samples, that came from eBPF
    # The CPU seconds that the recorder took to write its samples, until they are charged.
    writing_costs: deque[float] = field(default_factory=deque)

    @property
    def is_ebpf_slowed(self) -> bool:
        return bool(
            self.target.attachment and self.settings and self.ebpf_rate < self.settings.rate
        )


class _ThreadReplaced(Exception):
    """Ends a sampler thread that was replaced while it was stuck."""


class Sampler:
    """Samples a set of programs on a thread of its own.

    The public methods are for other threads, and never wait on a program for long. Only the
    sampler's thread changes the entries; other threads just read them.
    """

    def __init__(self, mode: str, rate: int) -> None:
        self._settings = _Settings("off", 0)
        self._ebpf: Ebpf | None = None
        self._why_no_ebpf: str | None = None
        self._programs: Collection[Program] = ()
        self._entries: dict[Program, _Entry] = {}
        self._current_entry: _Entry | None = None  # the one that self._thread is working on
        self._thread: threading.Thread | None = None
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        self._lock = threading.Lock()  # guards the next three
        self._waiters: list[threading.Event] = []
        self._reports: dict[Program, Report] = {}
        self._pending_samples = 0

        self.configure(mode, rate)

    def configure(self, mode: str, rate: int) -> None:
        """Applies the settings `sampler` and `sample_rate`. A new mode may try to load eBPF."""
        if mode in ("auto", "ebpf") and not self._ebpf and mode != self._settings.mode:
            try:
                self._ebpf = Ebpf()
                self._why_no_ebpf = None
            except Error as error:
                self._why_no_ebpf = f"eBPF needs {error}"
            except OSError as error:
                self._why_no_ebpf = f"eBPF needs to map its memory: {error.strerror}"
        if self._settings != (mode, rate):
            self._settings = _Settings(mode, rate)
            self._wake()

    def follow(self, programs: Collection[Program]) -> None:
        """Sets the programs to sample. Call it often: it also replaces a thread that is stuck."""
        programs = programs if self._backend() != "off" else ()
        if programs != self._programs:
            self._programs = programs
            self._wake()
        entry = self._current_entry
        busy_since = entry and entry.busy_since
        is_stuck = busy_since and time.monotonic() - busy_since > _STUCK_TIMEOUT
        is_running = self._thread and self._thread.is_alive()
        if is_stuck or (programs and not is_running):
            self._current_entry = None
            self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
            self._thread.start()

    def catch_up(self) -> None:
        """Waits, for a limited time, until take() would return all that has been sampled so far."""
        if self._entries:
            done = threading.Event()
            with self._lock:
                self._waiters.append(done)
            self._wake()
            done.wait(_STUCK_TIMEOUT)

    def take(self) -> dict[Program, Report]:
        """Returns each program's samples and losses since the last call."""
        with self._lock:
            reports, self._reports = self._reports, {}
            self._pending_samples = 0
        return reports

    def describe(self) -> dict[str, Any]:
        """Returns the daemon's `sampler` object for the status reply."""
        mode, rate = self._settings
        reasons = {
            "off": "turned off; `profctl config sampler=auto` turns it on",
            "poll": "as set; `profctl config sampler=auto` picks the best that works",
        }
        return {
            "backend": self._backend(),
            "reason": reasons.get(mode, self._why_no_ebpf),
            "rate": rate,
        }

    def describe_program(self, program: Program) -> dict[str, Any] | None:
        """Returns a client's `sampler` object for the status reply; None if it is not sampled."""
        if not (entry := self._entries.get(program)) or not entry.settings:
            return None
        target, schedule = entry.target, entry.schedule
        rate = float(entry.settings.rate)
        backend = "ebpf" if target.attachment else "poll"
        reasons = [target.why_no_ebpf, target.why_unreadable]
        if not target.attachment and (target.why_unreadable or entry.settings.mode == "ebpf"):
            backend = "off"
        elif why := target.inspector.why_no_python():
            kind = "native functions" if target.attachment else "waiting threads, without eBPF"
            reasons.append(f"only {kind}: {why}")
        lowered = []
        if entry.is_ebpf_slowed:
            rate = float(entry.ebpf_rate)
            lowered.append(f"{rate:g} samples")
        if schedule.is_slowed:
            poll_rate = float(f"{1 / schedule.interval:.2g}")
            rate = rate if target.attachment else poll_rate
            lowered.append(f"{poll_rate:g} polls")
        if lowered:
            rates = " and ".join(lowered)
            reasons.append(f"lowered to {rates} a second, to keep to {BUDGET:.0%} of a core")
        if entry.has_failed:
            backend = "off"
            reasons = ["sampling it failed; see the daemon's log"]
        elif (since := entry.busy_since) and (waited := time.monotonic() - since) > _STUCK_TIMEOUT:
            reasons.append(explain_delay(entry.served_by, waited))
        reason = "; ".join(dict.fromkeys(filter(None, reasons))) or None
        return {"backend": backend, "reason": reason, "rate": rate, "torn": target.torn_samples}

    def slowed(self) -> dict[Program, tuple[float, int | None]]:
        """For each program that the budget has slowed: its polls a second, and eBPF's rate."""
        return {
            program: (
                1 / entry.schedule.interval,
                entry.ebpf_rate if entry.is_ebpf_slowed else None,
            )
            for program, entry in self._entries.copy().items()
            if entry.schedule.is_slowed or entry.is_ebpf_slowed
        }

    def _backend(self) -> str:
        mode = self._settings.mode
        if mode in ("auto", "ebpf") and not self._ebpf:
            return "poll" if mode == "auto" else "off"
        return "ebpf" if mode == "auto" else mode

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe will wake the thread anyway
            os.write(self._wake_writer, b"!")

    # The remaining methods run on the sampler's thread.

    def _run(self) -> None:
        with contextlib.suppress(_ThreadReplaced):
            while True:
                self._run_round()
                self._sleep()

    def _sleep(self) -> None:
        """Sleeps until a poll is due, another thread wakes this one, or the ring buffer fills."""
        due_times = [
            entry.schedule.due for entry in self._entries.copy().values() if not entry.busy_since
        ]
        timeout_ms = None
        if due_times:  # the limit keeps the ring buffer drained even if all polls are far off
            seconds = min(min(due_times) - time.monotonic(), 2 * _SLOW_POLL_PERIOD)
            timeout_ms = max(seconds, 0) * 1000
        descriptors = select.poll()
        descriptors.register(self._wake_reader, select.POLLIN)
        if self._ebpf:
            descriptors.register(self._ebpf.ring.descriptor, select.POLLIN)
        if (self._wake_reader, select.POLLIN) in descriptors.poll(timeout_ms):
            os.read(self._wake_reader, 4096)

    def _run_round(self) -> None:
        with self._lock:
            waiters = list(self._waiters)
        wanted = set(self._programs)
        for program in wanted - self._entries.keys():
            delay = 0 if program.nonce else _START_DELAY
            self._entries[program] = _Entry(SamplingTarget(program), Schedule(delay))
        if self._ebpf:
            self._ebpf.drain()
        entries = list(self._entries.items())
        for _, entry in entries:
            cost = sum(entry.writing_costs.popleft() for _ in range(len(entry.writing_costs)))
            entry.schedule.charge(cost * (1 - entry.ebpf_share), cost * entry.ebpf_share)
        share = fair_share(entry.schedule for _, entry in entries)
        dither = random.uniform(0.5, 1.5)  # else a periodic program could hide between polls
        for program, entry in entries:
            if not entry.busy_since:  # otherwise an earlier thread is stuck in it
                self._serve(entry, program in wanted, bool(waiters), share, dither)
        with self._lock:
            del self._waiters[: len(waiters)]
        for waiter in waiters:
            waiter.set()

    def _serve(
        self, entry: _Entry, is_wanted: bool, is_urgent: bool, share: float, dither: float
    ) -> None:
        """Does one round's work for one program. `is_urgent` means that catch_up() is waiting."""
        target, schedule = entry.target, entry.schedule
        entry.served_by = threading.get_native_id()
        now = entry.busy_since = time.monotonic()
        self._current_entry = entry
        cpu_before, has_polled = time.thread_time(), False
        try:
            target.decode_records()
            if not is_wanted or entry.has_failed:
                target.detach(self._ebpf)
                schedule.due = now + _SLOW_POLL_PERIOD
            elif entry.settings or now >= schedule.due:
                self._apply_settings(entry)
                if schedule.is_due(now) or (is_urgent and schedule.can_afford_extra(now)):
                    self._poll(entry, is_urgent)
                    has_polled = True
                self._settle(entry, is_urgent)
            self._deliver(entry)
            for_ebpf = target.take_decoding_time()
            schedule.charge(time.thread_time() - cpu_before - for_ebpf, for_ebpf)
            if has_polled:
                schedule.note_poll(now, self._wanted_interval(target), share, dither)
        except Exception:
            log.exception("stopped sampling pid %d; this is a bug in profd", target.program.pid)
            entry.has_failed = True
        entry.busy_since = None
        if not is_wanted:
            del self._entries[target.program]
        if threading.current_thread() is not self._thread:
            self._wake()  # so that the new thread takes this program up again
            raise _ThreadReplaced
        self._current_entry = None

    def _apply_settings(self, entry: _Entry) -> None:
        target, settings = entry.target, self._settings
        if entry.settings != settings:
            entry.schedule.set_ebpf_rate(settings.rate, time.monotonic())
        rate = entry.schedule.ebpf_rate
        has_new_rate = target.attachment and rate != entry.ebpf_rate
        if entry.settings != settings or has_new_rate or target.has_new_interpreter:
            target.detach(self._ebpf)
            target.why_no_ebpf = None
            if self._ebpf and settings.mode in ("auto", "ebpf"):
                target.attach(self._ebpf, rate)
            entry.settings, entry.ebpf_rate = settings, rate
            entry.schedule.due = 0

    def _poll(self, entry: _Entry, is_urgent: bool) -> None:
        target = entry.target
        if target.attachment or self._settings.mode != "ebpf":  # which never falls back to polling
            target.poll(entry.schedule.interval, is_urgent)
        if self._ebpf and target.attachment:
            # Samples from before the poll must not be reported after it.
            self._ebpf.drain()
            target.decode_records()
        if target.why_unreadable == CLOSED:
            target.detach(self._ebpf)

    def _settle(self, entry: _Entry, is_urgent: bool) -> None:
        interval = entry.schedule.interval if entry.schedule.is_slowed else 0
        entry.target.settle(max(interval, self._settings.wait_interval), is_urgent)

    def _wanted_interval(self, target: SamplingTarget) -> float:
        settings = self._settings
        if target.why_unreadable or (settings.mode == "ebpf" and not target.attachment):
            return _SLOW_POLL_PERIOD
        interval = _SLOW_POLL_PERIOD if target.attachment else 1 / settings.rate
        if time.monotonic_ns() - target.last_active_at > _IDLE_AFTER_NS:
            return max(interval, _IDLE_POLL_PERIOD)
        return min(interval, settings.wait_interval) if target.expects_brief_waits else interval

    def _deliver(self, entry: _Entry) -> None:
        """Moves a program's new samples to where take() finds them."""
        target = entry.target
        if report := target.take_report():
            # eBPF's samples also place the time for which a thread was runnable.
            of_waits = sum(sample.state is ThreadState.WAITING for sample in report.samples)
            entry.ebpf_share = (
                1 - of_waits / max(len(report.samples), 1) if target.attachment else 0
            )
            with self._lock:
                pending = self._reports.setdefault(target.program, Report())
                pending.on_written = entry.writing_costs.append
                pending.lost += report.lost
                if self._pending_samples > _MAX_PENDING_SAMPLES:
                    pending.lost += len(report.samples)
                    return
                self._pending_samples += len(report.samples)
                pending.samples += report.samples
                pending.thread_names |= report.thread_names
