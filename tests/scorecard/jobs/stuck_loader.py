"""One of two workers waits for good in `read_record`, on a pipe that nobody writes to."""

import os
import time

import torch
from tiny import train_step


def read_record(index):
    if index == 900:
        print("opening a record on the archive", flush=True)
        reader, _writer = os.pipe()
        os.read(reader, 1024)
    return torch.randn(256)


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return read_record(index)


for batch in torch.utils.data.DataLoader(Records(), batch_size=16, num_workers=2):
    train_step(batch)
    time.sleep(0.02)  # stands for the GPU
