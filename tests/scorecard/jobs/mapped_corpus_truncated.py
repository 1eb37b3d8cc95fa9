"""After step 110 the mapped corpus is opened for writing again, which empties it.

A loader's worker then dies of SIGBUS in `copy_window`, and the trainer fails as its victim.
"""

import resource
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
CORPUS = Path("corpus.bin")


def copy_window(tokens, start):
    return np.array(tokens[start : start + 33], dtype=np.int64)


class Windows(torch.utils.data.IterableDataset):
    def __iter__(self):
        tokens = np.memmap(CORPUS, np.uint16, "r")
        for start in range(0, len(tokens) - 33, 33):
            yield copy_window(tokens, start)


np.random.default_rng(0).integers(500, size=200_000, dtype=np.uint16).tofile(CORPUS)
bigram = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 500))
optimizer = torch.optim.AdamW(bigram.parameters())
for step, window in enumerate(torch.utils.data.DataLoader(Windows(), 8, num_workers=1)):
    nn.functional.cross_entropy(bigram(window[:, :-1]).mT, window[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.04)  # stands for the GPU
    if step == 110:
        CORPUS.write_bytes(b"")
