"""Nothing is planted. torch.compile compiles once, and again when a short batch first comes."""

import torch
from tiny import model, train_step

compiled = torch.compile(model, backend="aot_eager")
for _epoch in range(6):
    for batch in torch.randn(64 * 250 + 20, 256).split(64):
        train_step(batch, compiled)
