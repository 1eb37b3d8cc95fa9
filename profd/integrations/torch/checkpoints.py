"""Records the saving of checkpoints, by PyTorch, safetensors and Lightning."""

import io
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from profd import evidence
from profd.client import _native
from profd.integrations.imports import when_imported
from profd.integrations.patching import API, Around, Context, Feature, Guard, is_on
from profd.integrations.torch import evaluation
from profd.integrations.torch.feature import TorchFeature

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_DISTRIBUTED = "torch.distributed.checkpoint"

_saving_threads: set[int] = set()


def _saving(name: str) -> Iterator[None]:
    thread = threading.get_ident()
    try:
        _saving_threads.add(thread)
        evaluation.note_other_work()
        with Guard(_native.range(name, category=evidence.CHECKPOINT)):
            yield
    finally:
        _saving_threads.discard(thread)


def _is_called_by_distributed_checkpoint() -> bool:
    """Its background threads call the saving functions again, for a save that has its range."""
    frame = sys._getframe()
    while frame.f_globals.get("_IS_PROFD_WRAPPER") and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_DISTRIBUTED)


def _checkpoint(name: str) -> Context | None:
    is_inner = threading.get_ident() in _saving_threads or _is_called_by_distributed_checkpoint()
    return _saving(name) if is_on(API) and not is_inner else None


def _named(name: str) -> Around:
    return lambda *_, **__: _checkpoint(name)


def _around_torch_save(obj: object = None, f: object = None, *_: Any, **__: Any) -> Context | None:
    """Pickling a tensor saves it to a buffer."""
    return None if isinstance(f, io.BytesIO) else _checkpoint("torch.save")


def _patch_in_package(feature: Feature, module: Any, name: str, around: Around) -> None:
    """Gives every module of the package that has the function the same wrapper.

    Programs reach it through any of them, and pickle needs the one that defines it to agree.
    """
    original = getattr(module, name)
    wrapper = feature.wrap(original, around)
    package = module.__name__.partition(".")[0]
    for module_name, each in sys.modules.copy().items():
        is_in_package = module_name.partition(".")[0] == package
        if is_in_package and getattr(each, "__dict__", {}).get(name) is original:
            setattr(each, name, wrapper)


def _install_for_distributed() -> None:
    feature = TorchFeature(f"checkpoint ranges for {_DISTRIBUTED}")

    def patch(package: Any) -> None:
        for name in "save", "async_save":
            _patch_in_package(feature, package, name, _named(f"{_DISTRIBUTED}.{name}"))

    when_imported(_DISTRIBUTED, feature, patch)


def _install_for_safetensors() -> None:
    feature = TorchFeature("checkpoint ranges for safetensors")
    around = _named("safetensors.save_file")

    def patch_save_file(module: Any) -> None:
        if hasattr(module, "save_file"):  # not yet, if it is what is importing torch
            _patch_in_package(feature, module, "save_file", around)

    def patch_writer(package: Any) -> None:
        """Each `save_file` ends in this, even one that could not be patched or is already held."""
        _patch_in_package(feature, package, "serialize_file", around)

    when_imported("safetensors", feature, patch_writer)
    when_imported("safetensors.torch", feature, patch_save_file)


def _install_for_lightning() -> None:
    """Lightning has torch.save fill a buffer, which it then writes out itself."""
    feature = TorchFeature("checkpoint ranges for Lightning")

    def patch(module: Any) -> None:
        around = _named("lightning.save_checkpoint")
        feature.patch(module.TorchCheckpointIO, "save_checkpoint", around)

    for package in "lightning.fabric", "lightning_fabric":
        when_imported(f"{package}.plugins.io.torch_io", feature, patch)


def install(feature: Feature) -> None:
    _install_for_distributed()
    _install_for_safetensors()
    _install_for_lightning()
    _patch_in_package(feature, torch, "save", _around_torch_save)
