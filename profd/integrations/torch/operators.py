"""Implements profile_ops, which records single tensor operators.

It turns on PyTorch's own profiler in the mode that sends each operator to NVTX, where profd's NVTX
library (clients/nvtx) records it.
"""

import os
import threading

import torch

from profd.integrations.patching import OPS, Feature, declare_fact, is_on
from profd.integrations.torch import profiler


class _State:
    feature: Feature | None = None
    is_emitting = False  # on the main thread, and the autograd threads that work for it


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _why_unavailable() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without NVTX; a CUDA build has it"
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return "use `profctl run`, or set NVTX_INJECTION64_PATH=$(profctl locate nvtx)"
    return None


def _start() -> None:
    if reason := _why_unavailable():
        declare_fact(warning=f"profile_ops has no effect: {reason}")
    elif profiler.is_free():
        profiler.bindings._enable_profiler(profiler.config("NVTX"), set())
        _State.is_emitting = True


def _stop() -> None:
    if _State.is_emitting and _is_main_thread():
        _State.is_emitting = False
        profiler.bindings._disable_profiler()


def apply_setting() -> None:
    """Starts or stops PyTorch's profiler if profile_ops has changed. Only the main thread does."""
    is_wanted = is_on(OPS)
    if is_wanted != _State.is_emitting and _is_main_thread() and _State.feature:
        _State.feature.attempt(_start if is_wanted else _stop)


def install(feature: Feature) -> None:
    profiler.on_programs_start.append(_stop)
    _State.feature = feature
