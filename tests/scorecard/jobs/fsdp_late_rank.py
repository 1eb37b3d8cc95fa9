"""Under FSDP2, rank 1 spends 50 ms of each step in `write_debug_dump`, and rank 0 waits for it."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


def write_debug_dump():
    time.sleep(0.05)


dist.init_process_group("gloo")
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)))
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(60):
    time.sleep(0.05)  # stands for the GPU
    if dist.get_rank() == 1:
        write_debug_dump()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
