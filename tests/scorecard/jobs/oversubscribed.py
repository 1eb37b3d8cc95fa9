"""PyTorch has 32 threads, as if the whole host were the job's, but the job has only two cores."""

import os
import time

import torch
from tiny import train_step

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(32)
deadline = time.monotonic() + 8
while time.monotonic() < deadline:
    train_step(torch.randn(512, 256))
