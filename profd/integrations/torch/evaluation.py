"""Finds the passes of evaluation in a process that trains, and records each as one range.

Neither eval mode nor no_grad is enough to tell, since teachers, GANs and reinforcement learning use
both within their steps. So a run of such calls with no training among them is only a *candidate*.
It is an evaluation once one of these holds:

- It has taken a second batch from one DataLoader, and called a model on each.
- It calls the trained model in eval mode, which the last few steps did not.
- It has called a model several times between `eval()` and `train()`, before any training.

The range then begins, backdated to the candidate's start. It ends at `train()`, or when training
goes on, and leaves out what came after its last call if that was a checkpoint or another's batch.
"""

import atexit
import enum
import os
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import Module

from profd import evidence
from profd.client import _native
from profd.integrations.patching import Context, Feature, Guard
from profd.integrations.torch import names
from profd.integrations.torch.feature import TorchFeature
from profd.integrations.torch.model import Model

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

# Steps since the trained model last ran in eval mode. After fewer, that is a part of training.
_MIN_STEPS_BEFORE_SEVERAL_CALLS = 2
_MIN_STEPS_BEFORE_ONE_CALL = 5  # since an agent may make a few updates for each of its actions

feature = TorchFeature("evaluation ranges or shapes of inputs")


class Purpose(enum.Enum):
    """What a call of a model is for."""

    STEP = enum.auto()  # the step's own work
    UNDECIDED = enum.auto()
    EVALUATION = enum.auto()


class _Candidate:
    """A run of calls that may be an evaluation. Times are monotonic ns."""

    def __init__(self, start: int, model: Model, has_gradients: bool) -> None:
        self.start = start
        self.model = model  # that was called first, or the trained one once that has been
        self.has_gradients = has_gradients  # as when a program leaves out no_grad
        self.calls = 0  # of `model`
        self.steps_before = 0  # since the trained model last ran in eval mode, if it now does
        self.loader_id = 0  # of the iterator that gave the last batch to be used
        self.batches = 0  # from that iterator
        self.handle = 0  # of its range, once it is an evaluation
        self.last_busy = start  # when the last of its calls and waits ended
        self.left_at = 0  # when other work began, unless the candidate has gone on since

    def note_batch(self, loader_id: int) -> None:
        self.batches = self.batches + 1 if loader_id == self.loader_id else 1
        self.loader_id = loader_id

    def is_evaluation(self, is_over: bool = False) -> bool:
        if self.batches > 1:
            return True
        if self.calls > 1:
            return self.steps_before >= _MIN_STEPS_BEFORE_SEVERAL_CALLS
        may_run_backward = self.has_gradients and not is_over
        return self.steps_before >= _MIN_STEPS_BEFORE_ONE_CALL and not may_run_backward

    def begin_range(self) -> None:
        self.handle = _native.start_range(evidence.EVALUATION, category=evidence.EVALUATION)
        _native.backdate(self.handle, self.start)


class _Detector:
    """The state of one process. Only the calls of the thread that makes the steps count."""

    def __init__(self) -> None:
        self.candidate: _Candidate | None = None
        self.has_optimizer = False
        self.has_run_backward = False
        self.thread = 0
        # When these last happened since the last training, or 0. One of them starts a candidate.
        self.eval_called_at = 0
        self.loader_started_at = 0
        self.wait_began_at = 0
        self.new_batch_from = 0  # the id of an iterator, until a model is called
        self._last_step_in_eval_mode = 0  # of the trained model

    def note_call(self, model: Model, is_in_training_mode: bool) -> Purpose:
        if not (self.has_optimizer or self.has_run_backward):
            return Purpose.STEP
        if threading.get_ident() != self.thread:
            return Purpose.UNDECIDED
        has_gradients = torch.is_grad_enabled()
        is_switched = model.is_trained and not is_in_training_mode
        if has_gradients and not self._may_evaluate_with_gradients(
            is_switched, is_in_training_mode
        ):
            model.is_trained = is_in_training_mode
            self.end_candidate()
            return Purpose.STEP

        candidate = self.candidate = self.candidate or _Candidate(
            self._start(), model, has_gradients
        )
        if self.new_batch_from:
            candidate.note_batch(self.new_batch_from)
            self.new_batch_from = 0
        if candidate.handle and candidate.left_at and candidate.batches == 1 and not is_switched:
            return Purpose.UNDECIDED  # the batch may be the next step's, and this its teacher
        candidate.left_at = 0
        if candidate.handle:
            return Purpose.EVALUATION
        if is_switched and not candidate.steps_before:
            step = _native.step_count()
            candidate.steps_before = max(step - self._last_step_in_eval_mode, 1)
            candidate.model, candidate.calls = model, 0
            self._last_step_in_eval_mode = step
        candidate.calls += model is candidate.model
        if not candidate.is_evaluation():
            return Purpose.UNDECIDED
        candidate.begin_range()
        return Purpose.EVALUATION

    def _may_evaluate_with_gradients(self, is_switched: bool, is_in_training_mode: bool) -> bool:
        if self.candidate:
            return self.candidate.has_gradients and not is_in_training_mode
        return is_switched

    def _start(self) -> int:
        preparations = filter(None, (self.eval_called_at, self.loader_started_at))
        return min(preparations, default=self.wait_began_at or time.monotonic_ns())

    def note_training_mode(self, module: Module) -> None:
        """Ends the candidate if this is its model."""
        candidate = self.candidate
        if not candidate or names.info_of(module).as_model is not candidate.model:
            return
        is_before_training = not self.has_run_backward and not candidate.model.is_trained
        if not candidate.handle and (
            candidate.is_evaluation(is_over=True) or (is_before_training and candidate.calls > 1)
        ):
            candidate.begin_range()
        self.end_candidate()

    def note_backward(self) -> None:
        self.has_run_backward = True
        if self.candidate and self.candidate.has_gradients:  # so it trains in eval mode
            self.candidate.model.is_trained = False
        self.end_candidate()

    def end_candidate(self, at: int = 0) -> None:
        candidate, self.candidate = self.candidate, None
        self.eval_called_at = self.loader_started_at = self.wait_began_at = self.new_batch_from = 0
        if candidate and candidate.handle:
            _native.end_range_at(candidate.handle, {}, candidate.left_at or at)

    def end_at_exit(self) -> None:
        if self.candidate:
            self.end_candidate(self.candidate.last_busy)


_detector = _Detector()


def note_call(model: Model, is_in_training_mode: bool) -> Purpose:
    """Call it before each outermost call of a model, once a step has begun."""
    return _detector.note_call(model, is_in_training_mode)


def note_backward() -> None:
    _detector.note_backward()


def note_optimizer() -> None:
    if not _detector.has_optimizer:
        _detector.has_optimizer = True
        _detector.end_candidate()  # an earlier `eval()` belongs to the loading of a model


def note_step() -> None:
    _detector.thread = threading.get_ident()
    if _native.step_count() > 1:  # an evaluation's own work may have begun the first step
        _detector.end_candidate()


def note_other_work() -> None:
    """Notes where an evaluation ends, unless it makes another call."""
    if (candidate := _detector.candidate) and not candidate.left_at:
        candidate.left_at = time.monotonic_ns()


def note_loader_start() -> None:
    _detector.loader_started_at = time.monotonic_ns()
    note_other_work()
    if _detector.candidate:
        _detector.candidate.loader_id = 0  # the new iterator may get the id of the last


def around_call(context: Context | None) -> Context | None:
    """Returns the context for an outermost call, which also notes when a candidate's call ends."""
    return _calling(_detector.candidate, context) if _detector.candidate else context


def _calling(candidate: _Candidate, context: Context | None) -> Iterator[None]:
    with Guard(context or nullcontext()):
        yield
    candidate.last_busy = time.monotonic_ns()


def around_wait(iterator: object, context: Context | None) -> Context | None:
    """Returns the context for a wait for a batch, which may be the next step's."""
    _detector.new_batch_from = id(iterator)
    _detector.wait_began_at = time.monotonic_ns()
    candidate = _detector.candidate
    return _waiting(candidate, context) if candidate and not candidate.left_at else context


def _waiting(candidate: _Candidate, context: Context | None) -> Iterator[None]:
    note_other_work()
    try:
        with Guard(context or nullcontext()):
            yield
    except StopIteration:  # it only found the end of the candidate's data
        candidate.left_at = 0
        candidate.last_busy = time.monotonic_ns()
        raise


def _note_mode(module: Module, mode: bool = True, *_: Any, **__: Any) -> None:
    if mode is False:
        _detector.eval_called_at = time.monotonic_ns()
    elif _detector.candidate and getattr(module, "training", True) is False:
        _detector.note_training_mode(module)


def install(mode_feature: Feature) -> None:
    os.register_at_fork(after_in_child=lambda: _Detector.__init__(_detector))
    atexit.register(_detector.end_at_exit)
    mode_feature.patch(Module, "train", _note_mode)
