"""Measures an event loop's stalls by how late a timer fires.

The daemon's sampler has the stack from within each stall, so nothing here runs during one.
"""

import asyncio
import contextvars
import gc
from time import monotonic_ns

from profd.client import _native
from profd.evidence import LOOP_LAG, LOOP_STALL
from profd.integrations.event_loop.awaits import poll_tasks
from profd.integrations.patching import API, Feature

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MS = 10**6
# A stall's length is known to within half a period. A wake-up is costly only for an idle loop.
_PERIOD = 25 * _MS
_QUIET_PERIOD = 90 * _MS
_PERIOD_WHEN_OFF = 250 * _MS  # with no daemon, or with profile_api off
_MAX_QUIET_CALLBACKS = 6  # between two ticks; an idle uvicorn runs up to that many
_QUIET_AFTER = 1000 * _MS
_MIN_STALL = 100 * _MS  # as in asyncio's own debug mode
_POLL_PERIOD = 85 * _MS  # at least, between polls of the tasks
_LAG_PERIOD = 1000 * _MS  # over which the counter is a mean
_MIN_LAG_CHANGE = 2 * _MS  # timers are only this exact
_STARTUP = 1000 * _MS  # a program counts as starting until it has run this long without stalls
_CATCH_UP_ROUNDS = 3  # of the loop, for the requests that arrived in a stall to begin
_MAX_EARLY_TICKS = 5  # in a row; then the loop's clock is not the real one, as in some tests


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Heartbeat:
    """The timer of one run of one loop. Only that loop's thread may use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, feature: Feature) -> None:
        self.loop = loop
        self._feature = feature
        self._context = contextvars.Context()  # so that it keeps none of the program's alive
        self._stall_free_time = 0  # ns, summed over the periods that had no stall
        self._early_ticks = 0  # in a row
        self._callbacks = _native.callback_count()
        self._usual_callbacks = 0  # between the last two ticks that were on time
        self._collections = _full_collections()
        self._lag_since = self._polled_at = self._busy_at = monotonic_ns()
        self._lag_sum = self._lag_ticks = 0
        self._recorded_lag = -_MIN_LAG_CHANGE  # so that the first mean is recorded
        self._schedule(self._lag_since, _PERIOD)

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self, now: int, period: int) -> None:
        self._due, self._period = now + period, period
        self._timer = self.loop.call_later(
            period / 1e9, self._feature.attempt, self._tick, context=self._context
        )

    def _tick(self) -> None:
        now = monotonic_ns()
        lag = now - self._due
        self._early_ticks = self._early_ticks + 1 if lag < -self._period // 2 else 0
        if self._early_ticks >= _MAX_EARLY_TICKS:
            return
        earlier, self._callbacks = self._callbacks, _native.callback_count()
        is_on = _native.settings() & API
        if self._period != _PERIOD_WHEN_OFF:
            self._measure(now, max(lag, 0), self._callbacks - earlier)
        if is_on and now - self._polled_at >= _POLL_PERIOD:
            self._polled_at, self._collections = now, _full_collections()
            poll_tasks(now)
        if self._callbacks - earlier > _MAX_QUIET_CALLBACKS:
            self._busy_at = now
        period = _QUIET_PERIOD if now - self._busy_at > _QUIET_AFTER else _PERIOD
        self._schedule(now, period if is_on else _PERIOD_WHEN_OFF)

    def _measure(self, now: int, lag: int, callbacks: int) -> None:
        # A stall begins between two ticks, so on average half a period before the next is due.
        if (stall := lag + self._period // 2) >= _MIN_STALL:
            args = {
                "duration_ms": round(stall / _MS),
                "callbacks": max(callbacks - self._usual_callbacks, 1),
                "tasks": len(asyncio.all_tasks(self.loop)),
                "full_gc": _full_collections() > self._collections,
                "startup": self._stall_free_time < _STARTUP,
            }
            self._mark_stall(args, now, _CATCH_UP_ROUNDS)
        else:
            self._stall_free_time += self._period
            self._usual_callbacks = callbacks
        self._lag_sum += lag
        self._lag_ticks += 1
        if now - self._lag_since >= _LAG_PERIOD:
            mean = self._lag_sum // self._lag_ticks
            if abs(mean - self._recorded_lag) >= max(_MIN_LAG_CHANGE, self._recorded_lag // 4):
                self._recorded_lag = mean
                _native.counter(LOOP_LAG, round(mean / _MS, 1))
            self._lag_since, self._lag_sum, self._lag_ticks = now, 0, 0

    def _mark_stall(self, args: dict[str, int], ended: int, rounds: int) -> None:
        """Waits some rounds first, so that every request that the stall delayed has begun."""
        if rounds:
            again = self._mark_stall, args, ended, rounds - 1
            self.loop.call_soon(self._feature.attempt, *again, context=self._context)
        elif _native.settings() & API:
            ago = {"ended_ms_ago": round((monotonic_ns() - ended) / _MS, 3)}
            _native.mark(LOOP_STALL[0], category=LOOP_STALL[1], args=args | ago)
