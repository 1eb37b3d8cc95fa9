"""Nothing is planted. Two ranks train under DDP. Twice, rank 0 saves while rank 1 waits."""

import time

import torch
import torch.distributed as dist
from tiny import model, train_step

dist.init_process_group("gloo")
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in range(1, 61):
    train_step(forward=parallel)
    time.sleep(0.12)  # stands for the GPU
    if step % 25 == 0:
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "model.pt")
        dist.barrier()
dist.destroy_process_group()
