"""The model that the jobs train, and the matrix products that they time."""

import os
import time
from typing import NamedTuple

import torch
from torch import nn

FEATURES = 64


class Size(NamedTuple):
    rows: int
    width: int
    blocks: int


# 20 TFLOP a step: some 40 ms of an H100, which a CPU launches in a few.
LARGE = Size(rows=16384, width=2048, blocks=6)
# Its kernels take microseconds, so the CPU sets the pace.
SMALL = Size(rows=256, width=256, blocks=2)
# The same, with as many layers as a real model: 148 calls of modules.
DEEP = Size(rows=256, width=256, blocks=24)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.activation, self.dropout = nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.dropout(self.down(self.activation(self.up(self.norm(x)))))


class Autoencoder(nn.Module):
    """Returns its loss. It has no attention, whose kernels vary by GPU and from run to run."""

    def __init__(self, size):
        super().__init__()
        self.encode, self.decode = nn.Linear(FEATURES, size.width), nn.Linear(size.width, FEATURES)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.blocks)))

    def forward(self, x):
        return (self.decode(self.blocks(self.encode(x))) - x).float().square().mean()


def make_model(size):
    with torch.device("cuda"):
        return Autoencoder(size).bfloat16()


def make_batch(size, device="cuda"):
    return torch.randn(size.rows, FEATURES, dtype=torch.bfloat16, device=device)


def make_optimizer(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, **options)


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def be_deterministic():
    """Call it before any use of CUDA."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)


def synchronized_time():
    torch.cuda.synchronize()
    return time.monotonic()


class Products:
    """Launches matrix products, each of which takes an H100 about 1.5 ms."""

    def __init__(self):
        self._matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
        self._result = self._matrix @ self._matrix
        torch.cuda.synchronize()

    def launch(self, count):
        for _ in range(count):
            torch.mm(self._matrix, self._matrix, out=self._result)


def gpu_uuid():
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"
