"""Whether another profiler is attached, by the variables through which each gets in."""

import os

from profd.client import _native

OWN_NVTX_LIBRARY = "libprofd-nvtx.so"


def mirror_to_attached() -> None:
    """Not to profd's own NVTX library, which would record each range a second time."""
    nvtx_tool = os.path.basename(os.environ.get("NVTX_INJECTION64_PATH", ""))
    nsight = nvtx_tool not in ("", OWN_NVTX_LIBRARY)
    vtune = bool(os.environ.get("INTEL_LIBITTNOTIFY64"))
    if nsight or vtune:
        from profd.client.mirror import Mirror

        _native.set_mirror(Mirror(nsight, vtune))
