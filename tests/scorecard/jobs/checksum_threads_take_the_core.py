"""The job has one core. After 6 s it starts 12 threads that verify shards, until its end 8 s later.

They hash without the GIL, so the training thread is ready to run but mostly has no core.
"""

import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
torch.set_num_threads(1)
SHARD = os.urandom(16_000_000)
finished = threading.Event()


def verify_shards():
    while not finished.is_set():
        hashlib.sha512(SHARD).digest()


def train_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        encoder(frames).var().backward()
        optimizer.step()
        optimizer.zero_grad()


encoder = nn.Sequential(nn.Conv1d(40, 96, 5), nn.SiLU(), nn.Conv1d(96, 96, 5))
optimizer = torch.optim.SGD(encoder.parameters(), lr=1e-4)
frames = torch.randn(8, 40, 400)
train_for(6)
with ThreadPoolExecutor(12) as pool:
    for _ in range(12):
        pool.submit(verify_shards)
    try:
        train_for(8)
    finally:
        finished.set()
