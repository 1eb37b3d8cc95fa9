"""Each worker's private memory grows by some 180 MB, while its resident memory is flat.

Reading a string changes its reference count, so each forked worker copies the pages that it reads.
"""

import time

import torch
from tiny import train_step


class Paths(torch.utils.data.Dataset):
    def __init__(self):
        self.names = [f"{number:0900}.jpg" for number in range(400_000)]

    def __len__(self):
        return 200

    def __getitem__(self, index):
        names = self.names[index * 2000 : (index + 1) * 2000]
        return torch.full((256,), sum(map(len, names)) / 1e6)


for batch in torch.utils.data.DataLoader(Paths(), num_workers=2):
    train_step(batch)
    time.sleep(0.06)  # stands for the GPU
