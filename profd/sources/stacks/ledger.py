"""Weighs one thread's samples so that they add up to its wall time.

Samples say where a thread was, and the kernel's totals say for how long it ran and for how long it
was runnable. The rest of its time it waited. A ledger collects both for a short window, and then
settles it: each state's time is shared among the stacks that were seen in that state.

Time in a state that no sample saw stays owed, and goes to the next samples of that state. Once too
much is owed for that to be a fair guess, it is written off as NOT_SAMPLED.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

from profd.sources.procfs import SchedStat
from profd.stacks import NOT_SAMPLED, Sample, Stack, ThreadState

WAITING, RUNNING, RUNNABLE = ThreadState.WAITING, ThreadState.RUNNING, ThreadState.RUNNABLE
UNKNOWN_STACK = Stack([NOT_SAMPLED])

# All of these are in ns.
_MAX_WAIT_WEIGHT = 10 * 10**9  # a longer wait is reported as several samples
_MIN_WEIGHT = 1000  # a trace has whole microseconds
_MIN_SPACING = 1000  # between a thread's samples; the flame chart would move closer ones
_MIN_RUNNABLE_WEIGHT = 5 * 10**6  # else the delay of each wake-up would double the samples
_MAX_OWED_AT_END = 50 * 10**6  # less than this is dropped when the thread ends
_MAX_OWED_UNSEEN = 2 * 10**9  # after this much with no sample, the thread's stack is not known
_MAX_TICK = 10 * 10**6  # by which the kernel's total of running time may lag
_MAX_EXCESS_RUNNABLE = 10**9  # that is kept for later windows
_MIN_BRIEF_WAITS = 10 * 10**6  # in one window, for its waits to be worth frequent polls
# A thread that wakes this little, and waits in the same place again, has only had a timeout.
_MAX_TIMEOUT_RUNNING = 5 * 10**6
_MAX_TIMEOUTS = 2  # in one window


class Location(NamedTuple):
    stack: Stack
    task: int


@dataclass(slots=True)
class _Observation:
    """A sample that has no weight yet."""

    at: int
    location: Location
    claim: int = 0  # the ns that it would stand for if the kernel kept no totals
    certain: int = 0  # further ns, between polls that found the thread in this same wait


class Ledger:
    """The time of one thread. All times are in ns."""

    def __init__(self, tid: int, period: int) -> None:
        """`period` is the CPU time between eBPF's samples, or 0 if the thread is only polled."""
        self._tid = tid
        self._period = period
        self.polled_at: int | None = None
        self.has_brief_waits = False  # whether slow polls would have misplaced the last window's
        self.was_runnable = False  # for long enough in the last window to make a sample

        # What the last poll found.
        self._totals: SchedStat | None = None
        self._wait: _Observation | None = None
        self._wait_began = 0

        # The open window.
        self._began = 0
        self._running = 0
        self._runnable = 0
        self._waits: list[_Observation] = []
        self._ready: list[_Observation] = []  # polls cannot tell running from runnable
        self._on_cpu: list[_Observation] = []  # from eBPF

        # What earlier windows left.
        self._owed = dict.fromkeys(ThreadState, 0)
        self._overdraft = 0  # by which their time in all states exceeded their length
        self._uncounted: list[int] = []  # times of eBPF samples that no poll has yet followed
        self._switches: int | None = None
        self._has_waited = True
        self._last_sample_at = 0

    def begin(self, at: int, totals: SchedStat | None, switches: int | None) -> None:
        """Starts counting from the time at which the thread had these totals."""
        self.polled_at = self._began = at
        self._totals, self._switches = totals, switches
        if not self._last_sample_at:
            self._last_sample_at = min([at, *(each.at - self._period for each in self._on_cpu)])

    def add_cpu_sample(self, at: int, location: Location) -> None:
        self._on_cpu.append(_Observation(at, location, self._period))
        self._uncounted.append(at)

    def is_in_same_wait(self, totals: SchedStat | None) -> bool:
        """Whether it was waiting at the last poll, and has had no core since."""
        return self._wait is not None and totals is not None and totals == self._totals

    def time_in_wait(self, now: int) -> int:
        """For how long it seems to have been in one wait."""
        return now - self._wait_began if self._wait and not self._on_cpu else 0

    def extend_wait(self, at: int) -> None:
        """Notes a poll that found it in the same wait as the last one did."""
        if self.polled_at is not None and at > self.polled_at and (wait := self._reopen_wait()):
            wait.certain += at - self.polled_at
            wait.at = self.polled_at = at

    def add_poll(
        self,
        at: int,
        totals: SchedStat | None,
        is_waiting: bool,
        location: Location | None,
        max_claim: int,
    ) -> None:
        """Notes any other poll. `max_claim` limits what a late one stands for."""
        assert self.polled_at is not None
        elapsed = at - self.polled_at
        claim = max(min(elapsed, max_claim), _MIN_WEIGHT)
        if totals:
            before = self._totals or totals
            self._running += max(totals.running - before.running, 0)
            self._runnable += max(totals.runnable - before.runnable, 0)
            self._totals = totals
        elif not is_waiting and not self._period:
            self._running += elapsed
        # A wait is as likely to have gone on after a poll as to have begun before it.
        if ended := self._reopen_wait():
            ended.claim += claim // 2
        self.polled_at, self._wait = at, None
        if location and is_waiting:
            self._wait, self._wait_began = _Observation(at, location, claim // 2), at
            self._waits.append(self._wait)
        elif location:
            self._ready.append(_Observation(at, location, claim))

    def _reopen_wait(self) -> _Observation | None:
        """Returns the last poll's wait, after making sure that it is in the open window."""
        if self._wait and not self._waits:
            self._wait = _Observation(self._wait.at, self._wait.location)
            self._waits.append(self._wait)
        return self._wait

    @property
    def has_run(self) -> bool:
        """Whether it may have left a wait in the open window."""
        return bool(self._on_cpu) or not self._wait or any(wait.claim for wait in self._waits)

    @property
    def is_worth_settling(self) -> bool:
        """A window that holds only one unbroken wait stays open, so as to make one long sample."""
        return self.has_run or any(wait.certain >= _MAX_WAIT_WEIGHT for wait in self._waits)

    def settle(self, switches: int | None, max_owed: int) -> list[Sample]:
        """Ends the window at the last poll, and returns its samples in order.

        `switches` is how often the thread has ever begun to wait, if that is known. `max_owed` is
        the most time in one state that may be left for later samples.
        """
        self._split_window(switches)
        samples = self._weigh(max_owed)
        limit = max_owed if samples else max(max_owed, _MAX_OWED_UNSEEN)
        return self._in_order(samples, self._write_off(limit))

    def close(self, max_owed: int) -> list[Sample]:
        """Returns the last samples of a thread that has ended, or can no longer be read."""
        self._split_window(None)
        if self._uncounted and self.polled_at is not None:  # it outlived its last totals
            rest = self._uncounted[-1] - self.polled_at - len(self._uncounted) * self._period
            rest += self._owed[RUNNING] - self._overdraft  # which the first of those samples paid
            self._owed[RUNNING] = 0
            self._owed[WAITING if self._has_waited else RUNNABLE] += max(rest, 0)
        samples = self._weigh(max_owed)
        # A gap must not hide where the thread was last seen.
        return self._in_order(samples, self._write_off(_MAX_OWED_AT_END)) if samples else []

    def _split_window(self, switches: int | None) -> None:
        """Divides the window's wall time among the states, and adds it to what they are owed."""
        if self.polled_at is None or self.polled_at == self._began:
            return
        wakes = _MAX_TIMEOUTS + 1
        if switches is not None and self._switches is not None:
            wakes = switches - self._switches
            self._has_waited = wakes > 0
        self._has_waited |= bool(self._waits)
        self._switches = self._switches if switches is None else switches

        sampled = self._period * sum(self._began < at <= self.polled_at for at in self._uncounted)
        self._uncounted = [at for at in self._uncounted if at > self.polled_at]
        # eBPF's clock also runs during interrupts, which the kernel's total may leave out.
        running = max(self._running, sampled - self._owed[RUNNING])
        rest = self.polled_at - self._began - self._overdraft - running
        self._overdraft, rest = max(-rest, 0), max(rest, 0)
        # If it never waited, it lacked a core: it is still on a run queue, or a hypervisor had it.
        runnable = min(self._runnable, rest) if self._has_waited else rest
        waiting = rest - runnable

        self._owed[RUNNING] += running - sampled
        self._owed[RUNNABLE] += runnable
        self._owed[WAITING] += waiting
        self.was_runnable = runnable >= _MIN_RUNNABLE_WEIGHT
        is_timeout = (
            wakes <= _MAX_TIMEOUTS
            and running < _MAX_TIMEOUT_RUNNING
            and len({wait.location for wait in self._waits}) == 1
        )
        brief_waits = waiting - sum(wait.certain for wait in self._waits)
        self.has_brief_waits = brief_waits >= _MIN_BRIEF_WAITS and not is_timeout
        self._began, self._running = self.polled_at, 0
        self._runnable = min(max(self._runnable - runnable, 0), _MAX_EXCESS_RUNNABLE)

    def _weigh(self, max_owed: int) -> list[Sample]:
        """Turns the window's observations into samples, which pay what is owed."""
        samples = self._share(WAITING, self._waits, max_owed)
        if self._period:
            samples += self._weigh_cpu_samples()
        else:
            samples += self._share(RUNNING, self._ready, max_owed)
        samples += self._weigh_runnable(max_owed)
        self._waits, self._ready, self._on_cpu = [], [], []
        return samples

    def _share(self, state: ThreadState, seen: list[_Observation], max_owed: int) -> list[Sample]:
        """Pays for the time that is certain, and shares the rest in proportion to the claims."""
        owed = max(self._owed[state], 0)
        certain, claims = sum(each.certain for each in seen), sum(each.claim for each in seen)
        paid = min(certain, owed)  # it is less if a thread was woken, and then got no core
        shared = min(owed - paid, 2 * claims + max_owed)
        samples = []
        for each in seen:
            weight = each.certain * paid // (certain or 1) + each.claim * shared // (claims or 1)
            samples.append(self._sample(each, state, max(weight, _MIN_WEIGHT)))
        self._owed[state] -= sum(sample.weight for sample in samples)
        return samples

    def _weigh_cpu_samples(self) -> list[Sample]:
        """Each is worth a period, and a little more if perf's clock lags the scheduler's."""
        if not self._on_cpu:
            return []
        lag = max(self._owed[RUNNING] - self._period - _MAX_TICK, 0)
        extra = min(lag // len(self._on_cpu), self._period // 4)
        self._owed[RUNNING] -= extra * len(self._on_cpu)
        return [self._sample(each, RUNNING, self._period + extra) for each in self._on_cpu]

    def _weigh_runnable(self, max_owed: int) -> list[Sample]:
        """A thread lacks a core where it was running, or else in the wait that it was woken in."""
        seen = self._on_cpu + self._ready or [wait for wait in self._waits if wait.claim]
        owed = self._owed[RUNNABLE]
        if not (count := min(len(seen), owed // _MIN_RUNNABLE_WEIGHT)):
            return []
        weight = min(owed // count, _MAX_OWED_UNSEEN + max_owed)
        self._owed[RUNNABLE] -= weight * count
        return [self._sample(each, RUNNABLE, weight) for each in random.sample(seen, count)]

    def _write_off(self, limit: int) -> list[tuple[ThreadState, int]]:
        """Removes and returns each debt that has reached `limit`."""
        gaps = []
        for state, owed in self._owed.items():
            weight = owed - self._period if state is RUNNING else owed  # eBPF's next sample pays
            if weight >= limit:
                self._owed[state] -= weight
                gaps.append((state, weight))
        return gaps

    def _in_order(self, samples: list[Sample], gaps: list[tuple[ThreadState, int]]) -> list[Sample]:
        """Sorts the samples, puts the gaps before them, and gives each a time of its own."""
        # Of two at one moment only the first has room in the flame chart, so that is the heavier.
        samples.sort(key=lambda sample: (sample.at, -sample.weight))
        room_until = samples[0].at - len(gaps) * _MIN_SPACING if samples else self._began
        at, ordered = self._last_sample_at, []
        for state, weight in gaps:
            at = max(min(at + weight, room_until), at + _MIN_SPACING)
            ordered.append(Sample(at, weight, self._tid, 0, state, UNKNOWN_STACK))
        for sample in samples:
            at = max(sample.at, at + _MIN_SPACING)
            ordered.append(sample if at == sample.at else sample._replace(at=at))
        self._last_sample_at = at
        return ordered

    def _sample(self, seen: _Observation, state: ThreadState, weight: int) -> Sample:
        return Sample(seen.at, weight, self._tid, seen.location.task, state, seen.location.stack)
