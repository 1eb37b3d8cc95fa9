"""Nothing is planted. Each batch has a random length, so steps differ several times over."""

import random

import torch
from torch import nn

random.seed(0)
layer = nn.TransformerEncoderLayer(64, nhead=2, dim_feedforward=256, dropout=0, batch_first=True)
model = nn.Sequential(nn.Embedding(300, 64), nn.TransformerEncoder(layer, 3), nn.Linear(64, 300))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(280):
    length = min(int(random.lognormvariate(4, 0.6)) + 8, 256)
    tokens = torch.randint(300, (8, length))
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
