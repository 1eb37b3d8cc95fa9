"""How a trace tells work on a GPU from work on the CPU.

The PyTorch integration writes these names, and the analysis reads them. They are in stored traces,
so they never change. Traced programs import this module, so it imports little.
"""

from enum import Enum, auto

GPU_TIME = "gpu_time"  # the category of every range on a stream's track
LAUNCH = "launch"  # the category of the CPU's part in a call that a GPU carries out

# These categories are torch.profiler's, and a capture of kernels uses them too.
KERNEL = "kernel"
COPY = "gpu_memcpy"
SET = "gpu_memset"
GPU_RECORDS = (KERNEL, COPY, SET)  # what keeps a GPU busy
GPU_ANNOTATION = "gpu_user_annotation"  # around the records that a range launched
GPU_WAIT = "cuda_sync"
ON_A_STREAM = (*GPU_RECORDS, GPU_ANNOTATION, GPU_WAIT)
CUDA_CALL = "cuda_runtime"  # on the CPU; AMD's calls have it too
CUDA_CALLS = (CUDA_CALL, "cuda_driver")
PROFILER_STEP = "ProfilerStep#"  # with a number, the name of one of torch.profiler's steps

# A capture draws its kernels and calls on tracks that have these thread ids, and the next ones.
FIRST_STREAM_TID = 910_000_000
FIRST_CALLS_TID = 920_000_000

WAIT_FOR_CPU = "wait for CPU"  # the name of a range in which the stream's queue was empty
WAIT_FOR_COMMUNICATION = "wait for communication"  # and of one in which it waited for other ranks

# For every table and page that shows layers of a process that used a GPU.
LAUNCH_TIME_NOTE = (
    "On a GPU, a layer's time is the CPU's, spent launching kernels or waiting for room in the "
    "queue. The GPU's own is marked (on the GPU)."
)


class Work(Enum):
    """Whose time a range measures."""

    CPU = auto()
    GPU = auto()
    LAUNCH = auto()  # the CPU's, to queue a call that has a range of its own for the GPU's time

    @staticmethod
    def of(category: str) -> "Work":
        return _WORK_BY_CATEGORY.get(category, Work.CPU)


_WORK_BY_CATEGORY = {LAUNCH: Work.LAUNCH} | dict.fromkeys((GPU_TIME, *ON_A_STREAM), Work.GPU)
_SUFFIXES = {Work.CPU: "", Work.GPU: " (on the GPU)", Work.LAUNCH: " (launch)"}


def title_of(name: str, category: str) -> str:
    """The name to show. One call can leave ranges for the CPU and the GPU under one name."""
    return name + _SUFFIXES[Work.of(category)]
