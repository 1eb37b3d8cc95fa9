"""`annealed_loss` is compiled for each new value of a string, until the limit of 8 is hit."""

import torch
from tiny import model, optimizer


@torch.compile(backend="aot_eager")
def annealed_loss(batch, stage):
    for _ in range(6):
        batch = model(batch)
    return batch.pow(2).mean() / int(stage.removeprefix("stage-"))


for step in range(60):
    annealed_loss(torch.randn(16, 256), f"stage-{step // 4 + 1}").backward()
    optimizer.step()
    optimizer.zero_grad()
