"""Each evaluation, after every 20th step, keeps 20 MB. The training steps keep nothing."""

import time

import torch
from tiny import model, train_step

predictions = []


@torch.no_grad()
def evaluate():
    model.eval()
    for _ in range(5):
        predictions.append(model(torch.randn(250, 256)).repeat(16, 1))
    model.train()


for step in range(1, 331):
    train_step()
    time.sleep(0.025)  # stands for the GPU
    if step % 20 == 0:
        evaluate()
