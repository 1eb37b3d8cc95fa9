"""Compiles a model for one shape after another, until it passes the limit of recompilations."""

import logging

import torch
from torch import nn

logging.disable()
torch._dynamo.config.cache_size_limit = 3
model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="aot_eager", dynamic=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in 2, 3, 3, 4, 5, 6:
    model(torch.ones(rows, 2)).sum().backward()
    optimizer.step()
