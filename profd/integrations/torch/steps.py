"""Finds training steps from the optimizer's calls, and records the optimizer's ranges.

A step ends when the optimizer has updated the model, and the next step begins at once. A program
that calls profd.step() itself gets only its own steps.
"""

import atexit
import functools
import inspect
import operator
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from profd import evidence
from profd.client import _native
from profd.integrations.patching import API, Context, Feature, Guard, is_on
from profd.integrations.torch import (
    compiler,
    completion,
    evaluation,
    gpu_time,
    kernel_capture,
    layer_period,
    periodic,
)
from profd.integrations.torch.gpu_tracks import GpuRange

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

# Updates by one optimizer in one step. After more, the leading optimizer is taken to have stopped.
_MAX_UPDATES_PER_STEP = 16
_ZERO_GRAD = _native.range("zero_grad", category="optimizer")


class _OptimizerCalls:
    """Finds the call of `step` that completes an update. Under DeepSpeed's ZeRO one takes several.

    The calls of one update are of one optimizer, follow a backward pass, and have no other work
    between them. An update is expected to take as many calls as the previous one did.
    """

    def __init__(self) -> None:
        self.total = 0
        self._is_after_backward = False  # and no optimizer has been called since
        self._is_updating = False  # the calls began after a backward, and no work has followed
        self._optimizer_id = 0  # of the last to be called
        self._count = 0  # of this update's calls so far
        self._expected_count = 1

    def note_work(self, is_backward: bool) -> None:
        self._is_updating = False
        if is_backward:
            self._is_after_backward = True

    def completes_update(self, optimizer: object) -> bool:
        """Counts a call, and returns whether it is the last of its update."""
        is_same = id(optimizer) == self._optimizer_id
        if not (is_same and self._is_updating):  # this is the first call of an update
            self._is_updating = self._is_after_backward
            self._is_after_backward = False
            self._expected_count = self._count if is_same and self._is_updating else 1
            self._optimizer_id = id(optimizer)
            self._count = 0
        self.total += 1
        self._count += 1
        return self._count == self._expected_count


class _Steps:
    """The state of this process's steps."""

    def __init__(self) -> None:
        self.are_expected = False  # there is an optimizer, and the steps are automatic
        self.is_open = False
        self.has_backward = False  # within the open step
        self.calls = _OptimizerCalls()
        self._count = 0  # of the steps that this class has begun
        self._gpu_range: GpuRange | None = None  # of the open step
        self._seen_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updates: Counter[int] = Counter()  # in the open step, by the optimizer's id
        self._leader_id = 0  # of the optimizer whose update ends a step
        self._steps_with_leader_alone = 0  # in a row

    @property
    def are_automatic(self) -> bool:
        """False once the program has called profd.step() itself."""
        return _native.step_count() == self._count

    def advance(self) -> None:
        """Ends the open step, if any, and begins the next unless profile_api is off."""
        self.has_backward = False
        if not self.are_automatic:
            self.are_expected = False
            self.is_open = False
        elif is_on(API):
            _native.step()
            self._count += 1
            self.is_open = True
        elif self.is_open:
            _native.end_step(True)
            self.is_open = False
            gpu_time.finish(self._gpu_range)
            self._gpu_range = None

    def advance_on_gpu(self) -> None:
        completion.note_step_end()
        gpu_time.finish(self._gpu_range)
        self._gpu_range = gpu_time.begin_step(_native.step_count() - 1)

    def note_update(self, optimizer: Optimizer) -> None:
        """Ends the step if `optimizer` is the leader.

        Of several optimizers that alternate, the one that appeared last leads. Another takes over
        when it has updated too often in one step: twice is enough if the leader had been alone.
        """
        key = id(optimizer)
        self._updates[key] += 1
        max_updates = 1 if self._steps_with_leader_alone > 1 else _MAX_UPDATES_PER_STEP
        if self._updates[key] > max_updates or optimizer not in self._seen_optimizers:
            self._seen_optimizers.add(optimizer)
            self._leader_id = key
            self._steps_with_leader_alone = 0
        if key == self._leader_id:
            if len(self._updates) == 1:
                self._steps_with_leader_alone += 1
            else:
                self._steps_with_leader_alone = 0
            self._updates.clear()
            self.advance()

    def end_at_exit(self) -> None:
        """Discards the step after the last update, unless it ran backward or the program failed."""
        if self.is_open and self.are_automatic:
            has_failed = hasattr(sys, "last_value")
            _native.end_step(self.has_backward or has_failed)


_steps = _Steps()
_captured: "list[weakref.ref[Optimizer]]" = []  # that stepped during the capture of a CUDA graph
_stepping_threads: set[int] = set()  # that are within an optimizer's `step`


def _reset_after_fork() -> None:
    global _steps
    _steps = _Steps()


def _on_step_begun() -> None:
    """The client calls this when any step has begun, including the program's own."""
    layer_period.note_step()
    evaluation.note_step()
    _steps.advance_on_gpu()
    kernel_capture.note_step()


def note_work(is_backward: bool = False) -> None:
    """Call it when the program runs a model, a backward pass or a data loader."""
    _steps.calls.note_work(is_backward)
    _begin_first_step()
    if is_backward:
        _steps.has_backward = True


def _begin_first_step() -> None:
    """The first step begins with the first work after an optimizer has been made."""
    if _steps.are_expected and not _steps.is_open and is_on(API):
        _steps.advance()


def note_update(optimizer: Optimizer) -> None:
    """Call it when an optimizer has updated the model, or GradScaler has skipped the update."""
    if gpu_time.is_capturing():  # the update will happen at each replay of the graph instead
        _captured.append(weakref.ref(optimizer))
    else:
        _steps.note_update(optimizer)
        periodic.run_if_due(is_between_layers=True)


def clear_captured_optimizers() -> None:
    _captured.clear()


def captured_optimizers() -> "list[weakref.ref[Optimizer]]":
    """Returns the optimizers that have stepped during the capture of a CUDA graph, each once."""
    return list(dict.fromkeys(_captured))


def _optimizer_stepping(optimizer: Optimizer, feature: Feature) -> Iterator[None]:
    name = f"{type(optimizer).__name__}.step"
    thread = threading.get_ident()
    try:
        _stepping_threads.add(thread)
        gpu_time.note_launches()
        with Guard(_native.range(name, category="optimizer") if is_on(API) else nullcontext()):
            yield
    finally:
        _stepping_threads.discard(thread)
    if _steps.calls.completes_update(optimizer):
        feature.attempt(note_update, optimizer)


def _scaler_stepping(optimizer: Any, feature: Feature) -> Iterator[None]:
    """GradScaler skips the optimizer's `step` if a gradient has overflowed. It counts even so."""
    calls_before = _steps.calls.total
    gpu_time.note_launches()
    yield
    is_skipped = _steps.calls.total == calls_before
    if is_skipped and isinstance(optimizer, Optimizer):
        feature.attempt(_mark_skipped_update, optimizer)
        if _steps.calls.completes_update(optimizer):
            feature.attempt(note_update, optimizer)


def _mark_skipped_update(optimizer: Optimizer) -> None:
    if is_on(API):
        name, category = evidence.SKIPPED_UPDATE
        _native.mark(name, category=category, args={"optimizer": type(optimizer).__name__})


class _WrappedStep(functools.partial[Any]):
    """profd's wrapper of an optimizer's `step`, which is pickled as the function that it wraps.

    cloudpickle copies a script's own classes by value, perhaps for a host that lacks profd.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        original = vars(self.func)["__wrapped__"]
        return operator.getitem, ([original], 0)  # an identity function that needs no profd


def _is_pytorchs_wrapper(step: Any) -> bool:
    """Compares the bytecode, since an unpickled copy of the wrapper has another file name."""
    example = Optimizer.profile_hook_step(lambda: None)
    return inspect.isfunction(step) and step.__code__.co_code == example.__code__.co_code


def _wrap_step(optimizer_class: type, feature: Feature) -> bool:
    """Puts profd's wrapper inside PyTorch's own wrapper of `step`, by rewriting its closure.

    Returns False if the class has no such wrapper yet. PyTorch adds it with the first instance.

    Two plainer ways were tried with PyTorch 2.4 and 2.13, and both fall short:

    - Patching the class's `step` misses every step of an optimizer whose learning rate scheduler
      was made before `instrument()`, since a scheduler keeps the function that it found.
    - PyTorch's step hooks do not run after a `step` that raises, so its range would stay open.
      In 2.4 they also add graph breaks to a compiled `step`.

    With either, cloudpickle takes profd along with a script's own optimizer class, or fails.
    """

    def around(optimizer: Optimizer, /, *_: Any, **__: Any) -> Context | None:
        if threading.get_ident() in _stepping_threads:  # one optimizer's `step` calls another's
            return None
        return _optimizer_stepping(optimizer, feature)

    step: Any = getattr(optimizer_class, "step", None)
    while step and not _is_pytorchs_wrapper(step):
        step = getattr(step, "__wrapped__", None)
    if not step:
        return False
    cell = step.__closure__[step.__code__.co_freevars.index("func")]
    if not isinstance(cell.cell_contents, _WrappedStep):
        cell.cell_contents = _WrappedStep(feature.wrap(cell.cell_contents, around))
    return True


def _class_and_subclasses(base: Any) -> list[type]:
    descendants = (each for child in base.__subclasses__() for each in _class_and_subclasses(child))
    return [base, *descendants]


def _around_zero_grad(*_: Any, **__: Any) -> Context | None:
    _steps.are_expected = _steps.are_automatic
    _begin_first_step()
    return _ZERO_GRAD if is_on(API) else None


def install(feature: Feature) -> None:
    add_pytorchs_wrapper: Any = Optimizer._patch_step_function

    def on_made_or_unpickled(self: Optimizer) -> None:
        add_pytorchs_wrapper(self)
        feature.attempt(_wrap_step, type(self), feature)
        _steps.are_expected = _steps.are_automatic
        evaluation.note_optimizer()

    def around_scaler_step(_: Any, optimizer: Any, *__: Any, **___: Any) -> Context:
        return _scaler_stepping(optimizer, feature)

    for optimizer_class in _class_and_subclasses(Optimizer):
        if _wrap_step(optimizer_class, feature):  # so the program has made an optimizer already
            _steps.are_expected = True
            evaluation.note_optimizer()
    Optimizer._patch_step_function = compiler.skip_with_callees(on_made_or_unpickled)
    feature.patch(Optimizer, "zero_grad", _around_zero_grad)
    feature.patch(torch.amp.GradScaler, "step", around_scaler_step)
    _native.set_step_callback(compiler.skip_with_callees(_on_step_begun))
    os.register_at_fork(after_in_child=_reset_after_fork)
    # The lambda looks `_steps` up when it is called, since a forked child has its own.
    atexit.register(lambda: _steps.end_at_exit())
