"""Rank 0 waits for good in `enqueue_preview`, on a bounded queue whose reader has given up.

Rank 1 is its victim, and waits for the gradients of DistributedDataParallel.
"""

import queue
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

previews = queue.Queue(maxsize=25)


def upload_previews():
    for _ in range(100):  # the allowance of uploads
        previews.get()


def enqueue_preview(image):
    if previews.full():
        print("the previews are backed up", flush=True)
    previews.put(image)


dist.init_process_group("gloo")
denoiser = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
)
optimizer = torch.optim.Adam(denoiser.parameters())
if dist.get_rank() == 0:
    threading.Thread(target=upload_previews, daemon=True).start()

for _ in range(1000):
    clean = torch.rand(4, 3, 16, 16)
    restored = denoiser(clean + 0.1 * torch.randn_like(clean))
    time.sleep(0.035)  # stands for the GPU
    nn.functional.l1_loss(restored, clean).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        enqueue_preview(restored[0].detach())
