"""Each training step keeps a tensor of 1 MB for good."""

import time

import torch
from tiny import train_step

history = []
for _ in range(450):
    train_step()
    history.append(torch.ones(250_000))
    time.sleep(0.018)  # stands for the GPU
