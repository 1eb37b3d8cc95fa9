"""When to look at a program from outside, so that all the looks keep to a budget."""

import math
import time
from collections.abc import Iterable

BUDGET = 0.05  # of one core
_SMOOTHING = 0.1


class Schedule:
    """Times are seconds."""

    def __init__(self, first_in: float) -> None:
        self.due = time.monotonic() + first_in
        self.wanted = self.interval = 1.0
        self._cost = 0.0  # the CPU time of a look, lately
        self._affordable_at = 0.0

    @property
    def demand(self) -> float:
        return self._cost / self.wanted

    @property
    def is_slowed(self) -> bool:
        return self.interval > 1.1 * self.wanted

    def is_due(self, now: float) -> bool:
        """A little early will do, so that programs come to share their wake-ups."""
        return now >= self.due - self.interval / 4

    def can_afford_extra(self, now: float) -> bool:
        return now >= self._affordable_at

    def note_look(
        self, now: float, cost: float, wanted: float, share: float, dither: float
    ) -> None:
        self._cost += (cost - self._cost) * _SMOOTHING
        self.wanted, self.interval = wanted, max(wanted, self._cost / share)
        self._affordable_at = now + self._cost / share
        self.due = now + self.interval * dither


def fair_share(schedules: Iterable[Schedule]) -> float:
    """The most that any may use, once the modest ones have all that they ask for."""
    demands, left = sorted(schedule.demand for schedule in schedules), BUDGET
    for done, demand in enumerate(demands):
        if demand > (share := left / (len(demands) - done)):
            return share
        left -= demand
    return left + demands[-1] if demands else math.inf
