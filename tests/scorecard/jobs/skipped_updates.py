"""From step 100 of 400 the loss is NaN, so the gradient scaler skips every update."""

import torch
from tiny import model, optimizer

scaler = torch.amp.GradScaler("cpu")
for step in range(400):
    loss = model(torch.randn(64, 256)).pow(2).mean() * (float("nan") if step >= 100 else 1)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
