"""Nothing is planted. torch.compile compiles once, and again when a short batch first comes."""

import time

import torch
from tiny import model, train_step

compiled = torch.compile(model, backend="aot_eager")
for _epoch in range(5):
    for batch in torch.randn(64 * 80 + 20, 256).split(64):
        train_step(batch, compiled)
        time.sleep(0.035)  # stands for the GPU
