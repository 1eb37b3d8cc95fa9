"""profd: the flight recorder for GPU hosts.

Every traced program imports this, so it loads only the recording calls. The rest of the public
API is imported at its first use.
"""

from profd.client import _native, tools, watch
from profd.client._native import (
    counter,
    end_range,
    mark,
    op,
    pause,
    pop_range,
    push_range,
    range,
    resume,
    start_range,
    step,
)
from profd.errors import Error

watch.start(_native.task_hints())
tools.mirror_to_attached()

TYPE_CHECKING = False  # spares every traced program the import of typing
if TYPE_CHECKING:
    from profd import aio, asgi
    from profd import torch as torch
    from profd.analysis.notebook import load
    from profd.api import dump, set_config, start, status, stop
    from profd.client.cuda import cuda_profiler_start, cuda_profiler_stop
    from profd.client.objects import Counter, Domain, Event, Frame, Marker, Task
else:
    _LAZY_NAMES = {
        "profd.analysis.notebook": ("load",),
        "profd.api": ("dump", "set_config", "start", "status", "stop"),
        "profd.client.cuda": ("cuda_profiler_start", "cuda_profiler_stop"),
        "profd.client.objects": ("Counter", "Domain", "Event", "Frame", "Marker", "Task"),
    }

    def __getattr__(name):
        from importlib import import_module

        if name in ("aio", "asgi", "torch"):
            return import_module(f"profd.{name}")
        for module, names in _LAZY_NAMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'profd' has no attribute {name!r}")

    def __dir__():
        return __all__


del TYPE_CHECKING, _native, tools, watch

# `torch` is left out, so that `from profd import *` does not shadow PyTorch.
__all__ = [
    "Counter",
    "Domain",
    "Error",
    "Event",
    "Frame",
    "Marker",
    "Task",
    "aio",
    "asgi",
    "counter",
    "cuda_profiler_start",
    "cuda_profiler_stop",
    "dump",
    "end_range",
    "load",
    "mark",
    "op",
    "pause",
    "pop_range",
    "push_range",
    "range",
    "resume",
    "set_config",
    "start",
    "start_range",
    "status",
    "step",
    "stop",
]
