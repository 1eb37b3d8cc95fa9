"""Nothing is planted. A cache grows to 200 MB in the first of four epochs, and then stays so."""

import functools
import time

import torch
from tiny import train_step


@functools.cache
def shard(number):
    return torch.full((2000, 256), number / 100)


for _epoch in range(4):
    for number in range(100):
        train_step(shard(number)[:64])
        time.sleep(0.022)  # stands for the GPU
