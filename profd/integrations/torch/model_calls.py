"""Passes each outermost call of a model to evaluation.py, and unless it evaluates, to inputs.py."""

import torch
from torch.nn import Module

from profd.client import _native
from profd.integrations.patching import API, is_on
from profd.integrations.torch import evaluation, inputs, names
from profd.integrations.torch.evaluation import Purpose
from profd.integrations.torch.model import Arguments, Model

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames


def _model_of(module: Module) -> Model:
    info = names.info_of(module)
    if not info.as_model:
        has_parameters = any(
            parameter is not None
            for _, submodule in names.named_modules(module)
            for parameter in submodule._parameters.values()
        )
        info.as_model = Model(info.type, has_parameters)
    return info.as_model


def _is_worth_noting() -> bool:
    """A call within backward only repeats one, for activation checkpointing."""
    return bool(_native.step_count()) and is_on(API) and torch._C._current_graph_task_id() == -1


def _note(model: Model, is_in_training_mode: bool, arguments: Arguments) -> None:
    purpose = evaluation.note_call(model, is_in_training_mode)
    if purpose is Purpose.EVALUATION:
        inputs.drop_held_call()
    elif purpose is Purpose.UNDECIDED:
        inputs.feature.attempt(inputs.hold_call, model, arguments)
    else:
        inputs.feature.attempt(inputs.count_call, model, arguments)


def _note_module(module: Module, arguments: Arguments) -> None:
    if _is_worth_noting():
        module = names.without_wrappers(module)
        model = _model_of(module)
        if model.has_parameters:
            _note(model, getattr(module, "training", True), arguments)


def _note_function(model: Model, arguments: Arguments) -> None:
    if _is_worth_noting():
        _note(model, True, arguments)


def note_module(module: Module, arguments: Arguments) -> None:
    evaluation.feature.attempt(_note_module, module, arguments)


def note_function(model: Model, arguments: Arguments) -> None:
    """For a compiled function, which may hold anything from a model's forward to a whole step."""
    evaluation.feature.attempt(_note_function, model, arguments)


def note_backward() -> None:
    evaluation.note_backward()
    inputs.feature.attempt(inputs.count_held_call)
