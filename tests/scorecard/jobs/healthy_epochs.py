"""Nothing is planted. Two workers keep well ahead, and start anew in each of three epochs."""

import time

import torch
from tiny import train_step

loader = torch.utils.data.DataLoader(torch.randn(1280, 256), 32, shuffle=True, num_workers=2)
for _epoch in range(3):
    for batch in loader:
        train_step(batch)
        time.sleep(0.1)  # stands for the GPU
