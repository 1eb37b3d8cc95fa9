"""Starts and stops an Nsight Systems capture: `nsys profile --capture-range=cudaProfilerApi`."""

import ctypes
import os


def _call_driver(function: str) -> None:
    """Calls a driver function, but only if CUDA is in use: initializing CUDA has side effects."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return
    context = ctypes.c_void_p()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context:
        getattr(driver, function)()


def cuda_profiler_start() -> None:
    """Begin the capture. It does nothing unless this thread is using CUDA."""
    _call_driver("cuProfilerStart")


def cuda_profiler_stop() -> None:
    """End the capture. It does nothing unless this thread is using CUDA."""
    _call_driver("cuProfilerStop")
