"""profd: the flight recorder for GPU hosts."""

from profd.client import _native, watch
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

TYPE_CHECKING = False  # spares every traced program the import of typing
if TYPE_CHECKING:
    from profd import aio
    from profd.api import dump, set_config, start, status, stop
else:

    def __getattr__(name):
        from importlib import import_module

        if name == "aio":
            return import_module("profd.aio")
        if name in __all__:
            return getattr(import_module("profd.api"), name)
        raise AttributeError(f"module 'profd' has no attribute {name!r}")

    def __dir__():
        return __all__


del TYPE_CHECKING, _native, watch

__all__ = [
    "Error",
    "aio",
    "counter",
    "dump",
    "end_range",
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
