"""Shares PyTorch's profiler, of which there is one at a time, and lets the program's own use win.

profile_ops and captures of kernels both use it, through the calls that torch.profiler makes.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy

from profd.integrations.patching import Feature, Guard

bindings: Any = torch._C._autograd
# Each is called just before the program starts a profile, and must stop profd's.
on_programs_start: list[Callable[[], None]] = []


class State:
    is_programs = False  # the program is profiling, even if it only warms up or on another thread
    is_reserved = False  # a capture of kernels has prepared it
    lock = threading.RLock()  # held while profd starts or stops it, and while the program starts it


def is_free() -> bool:
    return not (State.is_programs or State.is_reserved or bindings._profiler_enabled())


def config(mode: str) -> Any:
    """`mode` is a member of ProfilerState."""
    types = torch._C._profiler
    options = [False] * 5  # input shapes, memory, stacks, FLOPs and modules
    state = getattr(types.ProfilerState, mode)
    return types.ProfilerConfig(state, *options, types._ExperimentalConfig())


def install(feature: Feature) -> None:
    def starting(*_: Any, **__: Any) -> None:
        with Guard(State.lock):
            State.is_programs = True
            for give_way in on_programs_start:
                give_way()

    def stopped(*_: Any, **__: Any) -> None:
        State.is_programs = False

    feature.patch(profiler, "_prepare_profiler", starting)
    feature.patch(profiler, "_enable_profiler", starting)
    feature.patch(profiler, "_disable_profiler", on_result=stopped)
    feature.patch(profiler_legacy, "_enable_profiler_legacy", starting)
    feature.patch(profiler_legacy, "_disable_profiler_legacy", on_result=stopped)
    os.register_at_fork(after_in_child=lambda: setattr(State, "lock", threading.RLock()))
