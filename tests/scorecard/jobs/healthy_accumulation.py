"""Nothing is planted. Each update takes eight batches, and the gradients are clipped."""

import torch
from tiny import model, optimizer

for batch_number in range(1, 1801):
    (model(torch.randn(64, 256)).pow(2).mean() / 8).backward()
    if batch_number % 8 == 0:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
