"""The counters of PyTorch's GPU allocator, and a mark when any allocator fails."""

import torch

from profd.client import _native
from profd.torch import devices
from profd.torch.patching import MEMORY, is_on, was_told_before

_COUNTERS = {
    "allocated": ("allocated_bytes", "current"),
    "peak": ("allocated_bytes", "peak"),
    "reserved": ("reserved_bytes", "current"),
}
_values: dict[str, int] = {}
_marked_failures = 0  # on GPUs


def _mark(message: str) -> None:
    _native.mark("out of memory", category="memory", color="red", args={"message": message})


def measure() -> None:
    global _marked_failures
    indices, failures = devices.in_use(), 0
    for index in indices if is_on(MEMORY) else ():
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        failures += stats["num_ooms"]
        for word, (kind, statistic) in _COUNTERS.items():
            name, value = f"cuda{index}_{word}", stats[kind]["all"][statistic]
            if _values.get(name) != value:
                _values[name] = value
                _native.counter(name, value, category="memory")
    if failures > _marked_failures:
        _marked_failures = failures
        _mark("the allocator has failed since it was last asked, outside any layer")


def note_exception(error: BaseException) -> None:
    global _marked_failures
    is_on_gpu = type(error).__name__ == "OutOfMemoryError"
    message = error.args[0] if error.args and type(error.args[0]) is str else ""
    is_out_of_memory = is_on_gpu or "DefaultCPUAllocator: " in message
    if is_out_of_memory and is_on(MEMORY) and not was_told_before(error):
        _marked_failures += is_on_gpu
        _mark(message)
