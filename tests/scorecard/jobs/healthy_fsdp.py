"""Nothing is planted. Two ranks train under FSDP2, and save one distributed checkpoint."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)))
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(40):
    time.sleep(0.18)  # stands for the GPU
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 25:
        checkpoint.save(model.state_dict(), checkpoint_id="sharded")
dist.destroy_process_group()
