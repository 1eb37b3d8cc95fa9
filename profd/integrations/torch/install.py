"""Installs each feature, once. One that fails is left out, and `profctl status` says so."""

import gc
from functools import cache
from typing import Any

import torch

from profd.client import _hooks, _native
from profd.integrations.patching import Feature, declare_versions
from profd.integrations.torch import (
    backward,
    checkpoints,
    communication,
    compilation,
    data_loader,
    evaluation,
    graphs,
    kernel_capture,
    layers,
    memory,
    names,
    operators,
    profiler,
    rank,
    steps,
    synchronize,
)
from profd.integrations.torch.feature import TorchFeature


def _install_gc_callback(feature: Feature) -> None:
    gc.callbacks.append(_native.gc_callback)


def _declare_versions(feature: Feature) -> None:
    declare_versions(torch=torch.__version__, cuda=torch.version.cuda)


# By each feature's name in warnings.
_INSTALLERS = {
    "layer ranges": layers.install,
    "ranges of compiled functions": layers.install_for_compile,
    "backward ranges": backward.install,
    "steps and optimizer ranges": steps.install,
    "DataLoader ranges": data_loader.install,
    "CUDA synchronization ranges": synchronize.install,
    "ranges and steps of CUDA graphs": graphs.install,
    "rank from torch.distributed": rank.install,
    "garbage collection ranges": _install_gc_callback,
    "communication ranges": communication.install,
    "compilation ranges": compilation.install,
    "evaluation ranges": evaluation.install,
    "checkpoint ranges": checkpoints.install,
    "versions": _declare_versions,
    "sharing of torch.profiler": profiler.install,
    "captures of kernels": kernel_capture.install,
    "profile_ops": operators.install,
}


@cache
def _install_features() -> None:
    _hooks.connect()  # so that the daemon's settings are known by the first step
    # This is set here, and not in feature.py, because `gpu=True` alone records no memory marks.
    mark_failure = staticmethod(memory.mark_if_out_of_memory)
    TorchFeature.on_runtime_error = mark_failure  # type: ignore[method-assign]
    for name, install in _INSTALLERS.items():
        feature = TorchFeature(name)
        feature.attempt(install, feature)


def instrument(model: Any) -> None:
    """Implements `profd.torch.instrument`."""
    if _hooks.is_enabled():
        _install_features()
        if model is not None:
            TorchFeature("the names of that model").attempt(names.name_model, model)
