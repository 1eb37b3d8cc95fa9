"""At step 400 a curriculum moves from 32 tokens to 160, and steps take over twice as long."""

import torch
from torch import nn

layer = nn.TransformerEncoderLayer(96, nhead=4, dim_feedforward=256, dropout=0, batch_first=True)
model = nn.Sequential(nn.Embedding(500, 96), nn.TransformerEncoder(layer, 2), nn.Linear(96, 500))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(550):
    tokens = torch.randint(500, (10, 32 if step < 400 else 160))
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
