"""What the programs that run on the GPU simulator share."""

import contextlib
import contextvars
import os
import sys
import threading
import weakref

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
world_size = int(os.environ["SIMGPU_DEVICES"])


def work(milliseconds):
    """Queues a kernel that takes this long."""
    torch.cuda._sleep(int(milliseconds * 1e6))


@contextlib.contextmanager
def _outlasting_autograd():
    """Waits at its end until autograd's thread has freed the last backward pass.

    That takes the GIL, so PyTorch aborts if Python is finalizing by then, with or without profd.
    A pass holds a copy of the context variables, which shows when it is gone.
    """
    variable, is_freed = contextvars.ContextVar("held by each pass"), threading.Event()
    token = variable.set(set())
    weakref.finalize(variable.get(), is_freed.set)
    yield
    variable.reset(token)
    is_freed.wait(timeout=5)


def run_named_function(functions):
    """Calls the function that the first argument names, with a tensor and the other arguments.

    New tensors are on this rank's GPU. If there are several ranks, they are in an NCCL group.
    """
    torch.cuda.set_device(rank)
    torch.set_default_device("cuda")
    x = torch.ones(8)
    if world_size > 1:
        dist.init_process_group(
            "nccl",
            init_method=f"file://{os.getcwd()}/store",
            rank=rank,
            world_size=world_size,
            device_id=torch.device("cuda", rank),
        )
        dist.barrier()
    with _outlasting_autograd():
        functions[sys.argv[1]](x, *sys.argv[2:])
    if world_size > 1:
        torch.cuda.synchronize()
        dist.destroy_process_group()
