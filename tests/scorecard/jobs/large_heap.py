"""Millions of live objects make each full garbage collection long, and one comes every 60 steps."""

import gc
import time

from tiny import train_step

gc.disable()  # only to load quickly
annotations = [[number] for number in range(6_000_000)]
gc.enable()

for step in range(1, 500):
    train_step()
    time.sleep(0.008)  # stands for the GPU
    if step % 60 == 0:
        gc.collect()
