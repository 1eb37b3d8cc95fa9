"""After step 40, rank 0 alone calls `barrier` where rank 1 calls `all_reduce`, until a timeout."""

import datetime

import torch
import torch.distributed as dist
from tiny import model, train_step

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in range(100):
    train_step(forward=parallel)
    if dist.get_rank() == 0 and step == 40:
        dist.barrier()
