"""Nothing is planted. Two workers keep well ahead, and are started anew for each of four epochs."""

import time

import torch
from tiny import train_step

loader = torch.utils.data.DataLoader(torch.randn(1600, 256), 32, shuffle=True, num_workers=2)
for _epoch in range(4):
    for batch in loader:
        train_step(batch)
        time.sleep(0.04)  # stands for the GPU
