"""Chooses the steps in which layers are recorded, by the setting `layer_period`.

Calls of a model that are no part of training, as in evaluation or a server, are chosen in the same
way, but one by one. An iteration here is one step or one such call. Times are ns.
"""

import math
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator

import torch

from profd.client import _native
from profd.client._layout import LAYER_PERIOD_AUTO, LAYER_PERIOD_SHIFT
from profd.integrations.patching import OPS, Context, Guard, is_on
from profd.integrations.torch import _layers

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_FIRST_ITERATIONS = 10  # always have layers, so that a short run has enough to compare
_MAX_AUTO_PERIOD = 1000
_BUDGET = 0.0025  # of the time, for `auto`; half of what it promises, as it only estimates
# The whole cost of layers, over the part that can be timed. The rest is autograd's calling and
# freeing of hooks, and the program's own cache misses afterwards.
_UNTIMED_COST_RATIO = 2
_MEASURED_ITERATIONS = 5  # the latest with layers, whose median counts
_GOLDEN_FRACTION = 0x9E3779B97F4A7C15  # 0.618…, the golden ratio less one, times 2**64


def is_chosen(iteration: int, period: int) -> bool:
    """Chooses one iteration in `period`, by its number alone, so that all ranks choose the same.

    The number times the golden ratio has a fractional part, and it is chosen if that is under
    1/period. Those parts spread evenly and have no cycle, so they cannot follow one of the job's.
    """
    fraction = iteration * _GOLDEN_FRACTION % 2**64
    return iteration < _FIRST_ITERATIONS or fraction * period < 2**64


def _period_in_environment() -> int:
    text = os.environ.get("PROFD_LAYER_PERIOD", "").strip().lower()
    if text == "auto":
        return LAYER_PERIOD_AUTO
    return max(int(text), 1) if text.isdecimal() and len(text) <= 5 else 1


_ENVIRONMENT_PERIOD = _period_in_environment()  # used until a daemon sends the setting


def _setting() -> int:
    """Operators are named after their layers, so profile_ops needs them all."""
    return 1 if is_on(OPS) else _native.settings() >> LAYER_PERIOD_SHIFT or _ENVIRONMENT_PERIOD


class Iterations:
    """The steps of this process, or the calls of one model, and what their layers cost."""

    def __init__(self) -> None:
        self.count = 0
        self.has_layers = True  # in the latest iteration
        self._auto_period = 1
        self._shares: deque[float] = deque(maxlen=_MEASURED_ITERATIONS)  # of an iteration's time
        self._measuring: tuple[int, int] | None = None  # the clock and the cost at its start

    def begin(self, count: int) -> None:
        """Begins an iteration. `count` is the number of iterations, including this one."""
        setting = _setting()
        is_auto = setting == LAYER_PERIOD_AUTO
        self.count = count
        self.has_layers = is_chosen(count - 1, self._auto_period if is_auto else setting)
        if self.has_layers:
            cost = _layers.measure_cost(is_auto) + _cost_in_python
            self._measuring = (time.monotonic_ns(), cost) if is_auto else None

    def end(self) -> None:
        if measuring := self._measuring:
            self._measuring = None
            cost = _layers.measure_cost(True) + _cost_in_python - measuring[1]
            self._shares.append(
                _UNTIMED_COST_RATIO * cost / max(time.monotonic_ns() - measuring[0], 1)
            )
            period = math.ceil(statistics.median(self._shares) / _BUDGET)
            self._auto_period = min(max(period, 1), _MAX_AUTO_PERIOD)

    def ending_after(self, context: Context) -> Context:
        """Returns a context that enters `context`, and then ends the iteration."""
        return self._ending_after(context) if self._measuring else context

    def _ending_after(self, context: Context) -> Iterator[None]:
        with Guard(context):
            yield
        self.end()


_steps = Iterations()
_latest = _steps  # of the last call with gradients; the next backward pass belongs to it
_cost_in_python = 0


def add_cost(since: int) -> None:
    """Counts the time since that reading of time.monotonic_ns() as a cost of layers."""
    global _cost_in_python
    _cost_in_python += time.monotonic_ns() - since


def note_step() -> None:
    """Call it when a step has begun."""
    global _latest
    _steps.end()
    _steps.begin(_native.step_count())
    _latest = _steps


def in_call(calls: Iterations, with_layers: Context, without_layers: Context) -> Context:
    """Chooses a context for an outermost call of a model. `calls` are that model's."""
    global _latest
    if torch.is_grad_enabled():
        if _steps.count:
            return with_layers if _steps.has_layers else without_layers
        _latest = calls
    calls.begin(calls.count + 1)
    return calls.ending_after(with_layers) if calls.has_layers else without_layers


def in_backward() -> bool:
    """Whether a backward pass has its layers."""
    return _latest.has_layers


# A child's steps are its own, and it may have none.
os.register_at_fork(after_in_child=lambda: Iterations.__init__(_steps))
