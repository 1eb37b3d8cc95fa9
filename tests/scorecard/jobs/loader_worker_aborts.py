"""A loader's worker aborts in `decode_jpeg`, and the trainer raises an error as a result."""

import os
import time

import torch
from tiny import train_step


def decode_jpeg(index):
    if index == 700:
        os.abort()  # as a native library does on a corrupt file
    return torch.randn(256)


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return decode_jpeg(index)


for batch in torch.utils.data.DataLoader(Photos(), batch_size=8, num_workers=2):
    train_step(batch)
    time.sleep(0.02)  # stands for the GPU
