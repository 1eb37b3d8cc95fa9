"""After every 25th step, torch.save writes to storage of 2 MB/s: over half of the training."""

import io
import time

import torch
from tiny import model, train_step


class RemoteFile(io.RawIOBase):
    def write(self, data):
        time.sleep(len(data) / 2e6)
        return len(data)


saving_s = 0
for step in range(1, 311):
    train_step()
    time.sleep(0.02)  # stands for the GPU
    if step % 25 == 0:
        start = time.monotonic()
        torch.save(model.state_dict(), RemoteFile())
        saving_s += time.monotonic() - start
print("measured saving_s", saving_s)
