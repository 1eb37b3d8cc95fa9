"""Samples one program for sampler.py, with eBPF if it is attached and otherwise by polling.

What either finds goes into a ledger for each thread, which gives the samples their weights. A
thread that waits is walked once, and not again for as long as it gets no CPU.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from profd.sources.procfs import SchedStat
from profd.sources.stacks.ebpf import Attachment, Ebpf, RawSample
from profd.sources.stacks.inspector import CLOSED, Inspector, explain
from profd.sources.stacks.ledger import UNKNOWN_STACK, Ledger, Location
from profd.sources.stacks.program import Program, SourceResolver
from profd.sources.stacks.walker import StackSnapshot
from profd.stacks import TORN, Frame, Sample, Stack

# This native frame is left out, since the Python frame above it says the same, and better.
_EVAL_LOOP = "_PyEval_EvalFrameDefault"
_WINDOW_NS = 5 * 10**8  # the first poll after this long settles the ledgers
_MAX_WINDOW_NS = 2 * 10**9  # after this long they are settled even without a poll
_QUIET_AFTER_NS = 2 * 10**9  # under eBPF, a longer wait is checked only once in each window
# For how long brief waits are expected: in a new program, and after the last ones.
_FIRST_WAITS_NS = 2 * 10**9
_MORE_WAITS_NS = 10 * 10**9
# A thread's time in one state is left for later samples up to this many polls' worth, within these
# bounds. So many polls in a row rarely miss it.
_OWED_POLLS = 5
_MIN_OWED_NS = 2 * 10**8
_MAX_OWED_NS = 5 * 10**9
_MAX_CLAIM_POLLS = 3  # a poll that comes very late stands for no more than this many intervals
_THREAD_NAME_TTL_NS = 5 * 10**8  # how long a name is cached; a thread may rename itself
# References to frames, of 8 bytes each, in a program's caches; past this they are discarded.
_MAX_CACHED_FRAMES = 200_000
_STACK_OVERHEAD_FRAMES = 40  # what an entry costs beyond those
# A program whose eBPF records take more than this share of a core to decode is flooding the
# sampler, and loses them. It can save up _MAX_DECODING_CREDIT seconds of CPU time for a burst.
_DECODING_SHARE = 0.25
_MAX_DECODING_CREDIT = 1.0


@dataclass
class Report:
    """A program's new samples, the names of their threads, and how many samples were lost."""

    samples: list[Sample] = field(default_factory=list)
    thread_names: dict[int, str] = field(default_factory=dict)
    lost: int = 0
    on_written: Callable[[float], None] | None = None  # for the samples' Batch


class _PolledThread(NamedTuple):
    tid: int
    totals: SchedStat | None
    is_waiting: bool
    snapshot: StackSnapshot  # it has no frames if they were not read


class SamplingTarget:
    """One program that is being sampled.

    Only the sampler's thread calls it. Any call may block while the program's memory is locked.
    """

    def __init__(self, program: Program) -> None:
        now = time.monotonic_ns()
        self.program = program
        self.inspector = Inspector(program)
        self.attachment: Attachment | None = None
        self.why_no_ebpf: str | None = None  # set if the host has eBPF, but it cannot be attached
        self.why_unreadable: str | None = None  # set if the last poll could not read the program
        self.torn_samples = 0
        self.last_active_at = now  # of the last poll that found that it may have run
        self._polled_at = now
        self._all_polled_at = now  # of the last poll that left out no thread
        self._settled_at = now
        self._expects_waits_until = now + _FIRST_WAITS_NS
        # The process's CPU time at the last poll, if that found all its threads waiting.
        self._idle_cpu_time: int | None = None
        self._ledgers: dict[int, Ledger] = {}
        self._ended: set[int] = set()  # threads whose ledgers are to be closed
        self._helpers: set[int] = set()  # threads outside Python, in a Python program
        self._max_owed = _MIN_OWED_NS
        self._report = Report()
        self._thread_names: dict[int, str] = {}
        self._names_cached_at = 0
        self._stacks: dict[tuple[Frame, ...], Stack] = {}  # by their frames without source
        self._python_frames: dict[bytes, tuple[Frame, ...]] = {}  # by a sample's `python_stack`
        self._cached_frames = 0
        self._resolve_source: SourceResolver = program.sources(0)
        self._decoding_credit = _MAX_DECODING_CREDIT
        self._decoding_time = 0.0
        self._decoded_at = time.monotonic()

    @property
    def has_new_interpreter(self) -> bool:
        """Whether eBPF must be attached anew, as when a C program that records starts Python."""
        if not self.attachment:
            return False
        python = self.program.interpreter()
        return python is not None and python != self.attachment.python

    @property
    def expects_brief_waits(self) -> bool:
        """Whether a thread has lately been going in and out of waits, which only polls can see."""
        return self._polled_at < self._expects_waits_until

    def attach(self, ebpf: Ebpf, rate: int) -> None:
        """Starts sampling with eBPF, or else sets `why_no_ebpf`."""
        try:
            if not self.program.is_still_readable():
                self.why_no_ebpf = CLOSED
                return
            self.attachment = ebpf.attach(self.program, rate, self.inspector.threads.daemon_tids)
        except OSError as error:
            self.why_no_ebpf = f"eBPF cannot be attached to it: {error.strerror}"
            return
        if self.program.is_still_readable():
            self.inspector.native.read_mappings()
        else:  # the pid may belong to another process by now
            self.attachment.stop()

    def detach(self, ebpf: Ebpf | None) -> None:
        """Stops sampling with eBPF, and reports all the samples so far."""
        if ebpf and self.attachment:
            self.attachment.stop()
            ebpf.drain()
            self.decode_records()
            ebpf.detach(self.attachment)
            self.attachment = None
        self._end_all_threads()
        self._close_ledgers(self._ended)

    def decode_records(self) -> None:
        """Turns the drained eBPF records into samples."""
        if not (attachment := self.attachment) or not attachment.has_unread:
            return
        if not self.program.is_still_readable() and self.inspector.threads.has_memory():
            # It is alive but may no longer be read, and some records are from after that change.
            attachment.drop_unread()
            return
        now = time.monotonic()
        cpu_before = time.thread_time()
        earned = (now - self._decoded_at) * _DECODING_SHARE
        credit = min(self._decoding_credit + earned, _MAX_DECODING_CREDIT)
        while attachment.has_unread:
            if time.thread_time() - cpu_before > credit:
                attachment.drop_unread()
            elif (raw := attachment.read_record()) and (stack := self._stack_of(raw, attachment)):
                self._idle_cpu_time = None
                self._ledger_of(raw.tid).add_cpu_sample(raw.at, Location(stack, raw.task))
        cost = time.thread_time() - cpu_before
        self._decoding_credit = credit - cost
        self._decoding_time += cost
        self._decoded_at = now
        self._report.lost += attachment.new_losses()

    def take_decoding_time(self) -> float:
        """Returns the CPU seconds that `decode_records` has taken since the last call."""
        seconds, self._decoding_time = self._decoding_time, 0.0
        return seconds

    def _stack_of(self, raw: RawSample, attachment: Attachment) -> Stack | None:
        self._refresh_stack_cache(raw.at)
        native = self.inspector.native.frame(raw.native_address)
        if (python := self._python_frames.get(raw.python_stack)) is None:
            if (frames := attachment.frames(raw.python_stack)) is None:
                return None
            self._cached_frames += 3 * len(frames) + _STACK_OVERHEAD_FRAMES  # with the key
            python = self._python_frames[raw.python_stack] = tuple(frames)
        has_native = not python or (native.function != _EVAL_LOOP and python != (TORN,))
        return self._cached_stack((*python, native) if has_native else python)

    def poll(self, interval: float, is_urgent: bool) -> None:
        """Reads the threads' totals, and the stacks that eBPF does not sample.

        `interval` is the seconds that were meant to pass since the last poll.
        """
        now = time.monotonic_ns()
        polls_all = is_urgent or now - self._all_polled_at >= _WINDOW_NS
        cpu_time = self.inspector.threads.cpu_time()
        if self.program.is_paused:
            self._end_all_threads()
        elif cpu_time is not None and cpu_time == self._idle_cpu_time:  # no thread has run
            for ledger in self._ledgers.values():
                ledger.extend_wait(now)
        else:
            self.last_active_at = now
            self._idle_cpu_time = cpu_time  # until a thread is found running
            self._poll_threads(now, polls_all, round(_MAX_CLAIM_POLLS * 1e9 * interval))
        self._polled_at = now
        if polls_all:
            self._all_polled_at = now

    def _poll_threads(self, now: int, polls_all: bool, max_claim: int) -> None:
        try:
            states = self._threads_to_poll(now, polls_all)
            polled = [
                thread
                for tid, state in states.items()
                if (thread := self._poll_thread(tid, state, now))
            ]
            self.why_unreadable = None if self.program.is_still_readable() else CLOSED
        except OSError as error:
            self.why_unreadable = explain(error)
        if self.why_unreadable:
            self._end_all_threads()
        elif polled:
            # This must follow the walks, since a module may have begun to run during them.
            self._refresh_stack_cache(polled[-1].snapshot.at)
            for tid, totals, is_waiting, snapshot in polled:
                location = self._location_of(snapshot)
                if not location and is_waiting and totals == self.inspector.threads.totals(tid):
                    location = Location(UNKNOWN_STACK, 0)  # it did not just wake up
                self._ledgers[tid].add_poll(snapshot.at, totals, is_waiting, location, max_claim)

    def _threads_to_poll(self, now: int, polls_all: bool) -> dict[int, int]:
        """Returns the address of each one's Python state, or 0, by tid. Raises OSError."""
        states = self.inspector.python_threads()
        if states is None:  # it has no Python to walk
            states = dict.fromkeys(self.inspector.threads.all(), 0)
        self._helpers = self._ledgers.keys() - states.keys()
        if polls_all:
            return dict.fromkeys(self._helpers, 0) | states
        skipped = set(self._helpers)
        if self.attachment:
            ledgers = self._ledgers.items()
            skipped |= {tid for tid, each in ledgers if each.time_in_wait(now) > _QUIET_AFTER_NS}
        if skipped:
            self._idle_cpu_time = None  # since those may have run
        return {tid: state for tid, state in states.items() if tid not in skipped}

    def _poll_thread(self, tid: int, state: int, now: int) -> _PolledThread | None:
        """Returns None if the thread has ended, or is still in the same wait. Raises OSError."""
        ledger = self._ledger_of(tid)
        totals = self.inspector.threads.totals(tid)
        if ledger.is_in_same_wait(totals):
            ledger.extend_wait(now)
            return None
        activity = self.inspector.threads.describe(tid).state
        if activity == "ended":
            self._ended.add(tid)
            return None
        if ledger.polled_at is None:
            self._begin(ledger, tid, totals, now)
        is_ready = activity == "running"
        # eBPF shows where a thread runs, but not where it is woken and then finds no core.
        if is_ready and self.attachment and not (state and ledger.was_runnable):
            snapshot = StackSnapshot([], 0, time.monotonic_ns())
        else:
            snapshot = self.inspector.frames(tid, state, is_ready)
        if is_ready or not snapshot.frames:
            self._idle_cpu_time = None
        return _PolledThread(tid, totals, not is_ready, snapshot)

    def _begin(self, ledger: Ledger, tid: int, totals: SchedStat | None, now: int) -> None:
        """Counts a new thread's time from its start, and an older one's from now."""
        age = self.inspector.threads.age(tid)
        if age is not None and now - age > self._all_polled_at:
            ledger.begin(now - age, SchedStat(0, 0, 0), switches=0)
        else:
            ledger.begin(now, totals, self.inspector.threads.switches(tid))

    def _location_of(self, snapshot: StackSnapshot) -> Location | None:
        if not snapshot.frames:
            return None
        return Location(self._cached_stack(tuple(snapshot.frames)), snapshot.task)

    def _ledger_of(self, tid: int) -> Ledger:
        if not (ledger := self._ledgers.get(tid)):
            period = self.attachment.period if self.attachment else 0
            ledger = self._ledgers[tid] = Ledger(self.inspector.shown_id(tid), period)
            self._thread_name(tid, time.monotonic_ns())  # it may have ended by its first report
        return ledger

    def _end_all_threads(self) -> None:
        self._idle_cpu_time = None
        self._ended = set(self._ledgers)

    def settle(self, wait_interval: float, is_urgent: bool) -> None:
        """Weighs and reports the samples so far, if that is due or urgent.

        `wait_interval` is the seconds between the polls of a program that has brief waits.
        """
        owed = round(_OWED_POLLS * 1e9 * wait_interval)
        self._max_owed = min(max(owed, _MIN_OWED_NS), _MAX_OWED_NS)
        self._close_ledgers(self._ended)
        now = time.monotonic_ns()
        is_due = self._all_polled_at > self._settled_at or now - self._settled_at > _MAX_WINDOW_NS
        if not (is_due or is_urgent):
            return
        self._settled_at = now
        for tid, ledger in self._ledgers.items():
            if is_urgent or ledger.is_worth_settling:
                switches = self.inspector.threads.switches(tid) if ledger.has_run else None
                is_helper = tid in self._helpers  # these are polled rarely, so they may owe more
                max_owed = _MAX_OWED_NS if is_helper else self._max_owed
                self._add_samples(tid, ledger.settle(switches, max_owed))
                if ledger.has_brief_waits and not is_helper:
                    self._expects_waits_until = now + _MORE_WAITS_NS

    def _close_ledgers(self, tids: set[int]) -> None:
        for tid in tids:
            self._add_samples(tid, self._ledgers.pop(tid).close(self._max_owed))
        self._ended = set()

    def _add_samples(self, tid: int, samples: list[Sample]) -> None:
        if samples:
            self._report.thread_names[samples[0].tid] = self._thread_name(tid, samples[-1].at)
            self.torn_samples += sum(sample.stack.frames[-1] == TORN for sample in samples)
            self._report.samples += samples

    def _thread_name(self, tid: int, now: int) -> str:
        if now - self._names_cached_at > _THREAD_NAME_TTL_NS:
            self._thread_names = {}
            self._names_cached_at = now
        if tid not in self._thread_names:
            self._thread_names[tid] = self.inspector.thread_name(tid)
        return self._thread_names[tid]

    def _refresh_stack_cache(self, at: int) -> None:
        """Empties the cache if it is full, or if the program's source was different at `at`."""
        resolver = self.program.sources(at)
        if resolver is not self._resolve_source or self._cached_frames > _MAX_CACHED_FRAMES:
            self._resolve_source = resolver
            self._stacks, self._python_frames = {}, {}
            self._cached_frames = 0

    def _cached_stack(self, frames: tuple[Frame, ...]) -> Stack:
        if not (stack := self._stacks.get(frames)):
            self._cached_frames += 2 * len(frames) + _STACK_OVERHEAD_FRAMES  # with the key
            stack = self._stacks[frames] = Stack(map(self._resolve_source, frames))
        return stack

    def take_report(self) -> Report | None:
        """Returns what has been settled since the last call, if anything."""
        if not (self._report.samples or self._report.lost):
            return None
        report, self._report = self._report, Report()
        return report
