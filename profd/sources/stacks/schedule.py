"""Decides how often each program is sampled, so that all sampling keeps to a CPU budget."""

import math
import time
from collections.abc import Iterable

BUDGET = 0.05  # of one core, for all programs together
_SMOOTHING = 2.0  # seconds over which the cost of a poll is averaged
_MAX_WEIGHT = 0.5  # of one poll in that average
_SLOWED_RATIO = 1.1  # an interval this many times the wanted one is reported as a lowered rate
_EARLY_FRACTION = 0.25  # of its interval, by which a poll may be early so as to share a wake-up
# eBPF must be attached anew to change its rate, so that is done seldom, and only by a large factor.
_EBPF_REVIEW_PERIOD = 10.0  # seconds
_MIN_EBPF_RAISE = 1.5
_MIN_SHARE_FOR_POLLS = 0.2  # of a program's share, while eBPF takes more than it should


class Schedule:
    """How often one program is sampled, and what that costs. Times are in seconds.

    All the CPU time that its samples take, until they are in the file, is charged to it: either as
    eBPF's, or else as the polls'.
    """

    def __init__(self, delay: float) -> None:
        self.due = self._polled_at = time.monotonic() + delay
        self.interval = 1.0  # the wanted interval, or a longer one if the budget requires it
        self._wanted_interval = 1.0
        self._cost = 0.0  # the CPU time of a poll, as a moving average
        self._affordable_at = 0.0
        self._charged_for_polls = 0.0  # since the last poll

        self.set_ebpf_rate(1, self.due)

    def set_ebpf_rate(self, wanted: int, now: float) -> None:
        """Starts over at this rate, whatever eBPF has cost so far."""
        self.ebpf_rate = self._wanted_ebpf_rate = wanted  # the first is lowered if need be
        self._ebpf_cost = 0.0  # the share of a core that it takes, for each sample a second
        self._charged_for_ebpf = 0.0  # since the last review
        self._reviewed_at = now

    @property
    def demand(self) -> float:
        """The share of a core that sampling at the wanted rates would take."""
        return self._cost / self._wanted_interval + self._ebpf_cost * self._wanted_ebpf_rate

    @property
    def is_slowed(self) -> bool:
        return self.interval > _SLOWED_RATIO * self._wanted_interval

    def is_due(self, now: float) -> bool:
        return now >= self.due - (0 if self.is_slowed else self.interval * _EARLY_FRACTION)

    def can_afford_extra(self, now: float) -> bool:
        """Whether a poll ahead of schedule would keep the program within its share."""
        return now >= self._affordable_at

    def charge(self, for_polls: float, for_ebpf: float) -> None:
        self._charged_for_polls += for_polls
        self._charged_for_ebpf += for_ebpf

    def note_poll(self, now: float, wanted: float, share: float, dither: float) -> None:
        """Schedules the next poll, after one that began at `now` and has been charged.

        `wanted` is the interval to aim for, and `share` is the most of a core that the program may
        use. The time until the next poll is multiplied by `dither`.
        """
        weight = min(max(now - self._polled_at, 0) / _SMOOTHING, _MAX_WEIGHT)
        self._cost += (self._charged_for_polls - self._cost) * weight
        self._charged_for_polls, self._polled_at = 0, now
        self._wanted_interval = wanted
        if now - self._reviewed_at >= _EBPF_REVIEW_PERIOD:
            self._review_ebpf(now, share)
        for_polls = max(share - self._ebpf_cost * self.ebpf_rate, _MIN_SHARE_FOR_POLLS * share)
        min_interval = self._cost / for_polls
        self.interval = max(wanted, min_interval)
        self._affordable_at = now + min_interval
        self.due = now + self.interval * dither

    def _review_ebpf(self, now: float, share: float) -> None:
        """Sets eBPF's rate to fit what polls leave of the share, or half of it if that is more."""
        used = self._charged_for_ebpf / (now - self._reviewed_at)
        self._ebpf_cost = used / self.ebpf_rate
        self._charged_for_ebpf, self._reviewed_at = 0, now
        allowed = max(share - self._cost / self._wanted_interval, share / 2)
        wanted = self._wanted_ebpf_rate
        is_affordable = self._ebpf_cost * wanted <= allowed
        rate = wanted if is_affordable else max(int(allowed / self._ebpf_cost), 1)
        if rate >= min(_MIN_EBPF_RAISE * self.ebpf_rate, wanted) or used > _SLOWED_RATIO * allowed:
            self.ebpf_rate = rate


def fair_share(schedules: Iterable[Schedule]) -> float:
    """Returns the most of a core that any one program may use, by max-min fairness.

    Programs that need little get all that they need, and the others split the rest equally.
    """
    demands = sorted(schedule.demand for schedule in schedules)
    if not demands:
        return math.inf
    left = BUDGET
    for satisfied, demand in enumerate(demands):
        share = left / (len(demands) - satisfied)
        if demand > share:
            return share
        left -= demand
    return left + demands[-1]
