"""After every 12th step, torch.save writes through LZMA in `archive_state`: most of the job."""

import lzma
import time

import torch
from torch import nn


def archive_state():
    with lzma.open("latest.pt.xz", "wb") as file:
        torch.save({"model": ranker.state_dict(), "optimizer": optimizer.state_dict()}, file)


ranker = nn.Sequential(nn.EmbeddingBag(4000, 64), nn.LayerNorm(64), nn.Linear(64, 1))
optimizer = torch.optim.Adam(ranker.parameters())
saving_s = 0
for step in range(1, 145):
    clicks = torch.rand(128, 1).round()
    scores = ranker(torch.randint(4000, (128, 20)))
    nn.functional.binary_cross_entropy_with_logits(scores, clicks).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.015)  # stands for the GPU
    if step % 12 == 0:
        start = time.monotonic()
        archive_state()
        saving_s += time.monotonic() - start
print("measured saving_s", saving_s)
