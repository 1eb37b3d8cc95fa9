"""Each step keeps 2 MB, until the kernel kills the job at its cgroup's memory limit."""

import time

import torch
from tiny import train_step

replay_buffer = []
for _ in range(1000):  # bounded, should the limit not hold
    train_step()
    replay_buffer.append(torch.ones(500_000))
    time.sleep(0.03)  # stands for the GPU
