"""Whether another profiler is attached, by the variables through which each gets in."""

import os

from profd.client import _native

OWN_NVTX_LIBRARY = "libprofd-nvtx.so"


def other_nvtx_tool(path: str | None) -> str | None:
    return path if path and os.path.basename(os.path.realpath(path)) != OWN_NVTX_LIBRARY else None


def mirror_to_attached() -> None:
    """Not to profd's own NVTX library, which would record each range a second time."""
    nsight = other_nvtx_tool(os.environ.get("NVTX_INJECTION64_PATH")) is not None
    vtune = bool(os.environ.get("INTEL_LIBITTNOTIFY64"))
    if nsight or vtune:
        from profd.client.mirror import Mirror

        _native.set_mirror(Mirror(nsight, vtune))
