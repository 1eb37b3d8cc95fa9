"""At step 30, rank 1 raises ValueError in `check_labels`. Rank 0 and torchrun end as a result."""

import time

import torch
import torch.distributed as dist
from tiny import model, train_step


def check_labels(labels):
    if labels.max() >= 10:
        raise ValueError("a label is out of range")


dist.init_process_group("gloo")
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in range(100):
    check_labels(torch.tensor([3, 255 if (dist.get_rank(), step) == (1, 30) else 7]))
    train_step(forward=parallel)
    time.sleep(0.05)  # stands for the GPU
