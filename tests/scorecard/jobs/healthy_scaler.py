"""Nothing is planted. The gradient scaler starts too high, and skips the first few updates."""

import time

import torch
from tiny import model, optimizer

scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
for _ in range(250):
    loss = model(torch.randn(64, 256)).pow(2).mean().half().float()  # its gradient can overflow
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    time.sleep(0.02)  # stands for the GPU
assert 2.0**12 < scaler.get_scale() < 2.0**22, "a few updates, and no more, were to be skipped"
