"""Counts what a model is given in each step, from the shapes of its arguments alone.

Only the step's first model counts, so that a teacher and its student do not count a batch twice.
A call that may be the start of an evaluation is held back, and counts once training follows it.
"""

import math
import os
import time
from itertools import islice
from typing import Any, NamedTuple

import torch

from profd import evidence
from profd.client import _native
from profd.integrations.patching import Guard
from profd.integrations.torch.feature import TorchFeature
from profd.integrations.torch.model import Arguments, Model

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MARK_PERIOD = 1.0  # s between marks of shapes, at least
_MAX_ITEMS = 256  # that are looked at in one list, tuple or dict, which bounds the cost of a call
_MAX_SHAPES_IN_MARK = 8
_TOKEN_TYPES = (torch.int64, torch.int32)  # those that an embedding takes

feature = TorchFeature("shapes of inputs")

_Input = tuple[str, tuple[int, ...], bool]  # its name or "", its shape, and whether it holds ids


class _Call(NamedTuple):
    model: Model
    inputs: list[_Input]


def _add_if_tensor(inputs: list[_Input], name: object, value: Any) -> None:
    if issubclass(type(value), torch.Tensor) and not value.is_nested:  # which has no one shape
        shape = value.shape
        if type(math.prod(shape)) is int:  # comparing a symbolic size would add a guard
            inputs.append((name if type(name) is str else "", shape, value.dtype in _TOKEN_TYPES))


def _add_argument(inputs: list[_Input], name: str, value: Any) -> None:
    """It uses the base types' methods, so that none of the program's code runs."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in list(islice(dict.items(value), _MAX_ITEMS)):
            _add_if_tensor(inputs, key, item)
    elif issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        for item in islice(base.__iter__(value), _MAX_ITEMS):
            _add_if_tensor(inputs, name, item)
    else:
        _add_if_tensor(inputs, name, value)


def _inputs_in(arguments: Arguments) -> list[_Input]:
    inputs: list[_Input] = []
    if not torch._C._get_tracing_state():  # torch.jit.trace would record the reading of a shape
        with Guard(torch._C.DisableTorchFunction()):  # the program must not see these calls
            for value in arguments[0]:
                _add_argument(inputs, "", value)
            for name, value in arguments[1].items():
                _add_argument(inputs, name, value)
    return inputs


def _samples_and_tokens(inputs: list[_Input]) -> tuple[int | None, int | None]:
    """Goes by `input_ids`, or else by the first tensor that is no scalar, labels or mask."""
    main = None
    for each in inputs:
        name, shape, _ = each
        if name == "input_ids" and shape:
            return shape[0], math.prod(shape)
        if not main and shape and "label" not in name and "mask" not in name:
            main = each
    if not main:
        return None, None
    _, shape, holds_ids = main
    return shape[0], math.prod(shape) if holds_ids and len(shape) == 2 else None


def _describe(inputs: list[_Input]) -> str:
    texts = [f"{name} {list(shape)}".lstrip() for name, shape, _ in inputs[:_MAX_SHAPES_IN_MARK]]
    if more := len(inputs) - len(texts):
        texts.append(f"and {more} more")
    return ", ".join(texts)


class _Counts:
    """The open step's sums, and what has been recorded of them."""

    def __init__(self) -> None:
        self.held: _Call | None = None
        self._step = 0  # the step count to which `_source` and `_sums` belong
        self._source: tuple[Model, bool] | None = None  # its first model, and whether that was held
        self._sums: dict[str, int] = {}  # by the counter's name
        self._recorded: dict[str, int] = {}
        self._marked: _Call | None = None
        self._marked_step = 0
        self._marked_at = -_MARK_PERIOD  # monotonic s

    def catch_up(self) -> None:
        """Starts afresh if a step has begun since the last call."""
        if self._step != (step := _native.step_count()):
            self._step = step
            self._source = self.held = None
            self._sums = {}

    def accepts(self, model: Model, was_held: bool) -> bool:
        """A GAN's generator sees each batch with gradients and without, so only one kind counts."""
        return self._source is None or self._source == (model, was_held)

    def add(self, call: _Call, was_held: bool) -> None:
        if not call.inputs:
            return
        self._source = call.model, was_held
        samples, tokens = _samples_and_tokens(call.inputs)
        self._add_to(evidence.INPUT_SIZE, sum([math.prod(shape) for _, shape, _ in call.inputs]))
        if samples is not None:
            self._add_to(evidence.INPUT_SAMPLES, samples)
        if tokens is not None:
            self._add_to(evidence.INPUT_TOKENS, tokens)
        if self._marked_step != self._step and call != self._marked:
            self._mark_if_due(call)

    def _add_to(self, counter: str, amount: int) -> None:
        total = self._sums[counter] = self._sums.get(counter, 0) + amount
        if total != self._recorded.get(counter):
            self._recorded[counter] = total
            _native.counter(counter, total)

    def _mark_if_due(self, call: _Call) -> None:
        now = time.monotonic()
        if now - self._marked_at >= _MARK_PERIOD:
            self._marked, self._marked_step, self._marked_at = call, self._step, now
            name, category = evidence.INPUT_SHAPES
            args = {"model": call.model.name, "shapes": _describe(call.inputs)}
            _native.mark(name, category=category, args=args)


_counts = _Counts()
os.register_at_fork(after_in_child=lambda: _Counts.__init__(_counts))


def count_call(model: Model, arguments: Arguments) -> None:
    """Counts the inputs of a call that is part of the step's work."""
    _counts.catch_up()
    if _counts.held:
        if _counts.held.model is model:  # it was acting or predicting, and only now learns
            drop_held_call()
        count_held_call()
    if _counts.accepts(model, was_held=False):
        _counts.add(_Call(model, _inputs_in(arguments)), was_held=False)


def hold_call(model: Model, arguments: Arguments) -> None:
    """Defers a call that may turn out to be evaluation. Of several in a row, the first is kept."""
    _counts.catch_up()
    if not _counts.held and _counts.accepts(model, was_held=True):
        _counts.held = _Call(model, _inputs_in(arguments))


def count_held_call() -> None:
    _counts.catch_up()
    if call := _counts.held:
        _counts.held = None
        _counts.add(call, was_held=True)


def drop_held_call() -> None:
    _counts.held = None
