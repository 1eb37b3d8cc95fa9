"""From step 200, `rewrite_journal` writes out every row so far in each step: a gradual slowdown.

Lightning's steps go from about 30 ms to several times that.
"""

import csv
import time

import lightning
import torch
from torch import nn


def rewrite_journal(rows):
    with open("journal.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, 5)
        self.rows = []

    def training_step(self, batch):
        features, tags = batch
        time.sleep(0.025)  # stands for the GPU
        scores = self.head(self.recurrent(features)[0][:, -1])
        losses = nn.functional.cross_entropy(scores, tags, reduction="none")
        return {"loss": losses.mean(), "each": losses.tolist(), "scores": scores.tolist()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx >= 200:
            for loss, scores in zip(outputs["each"], outputs["scores"], strict=True):
                self.rows.append((batch_idx, loss, *scores))
            rewrite_journal(self.rows)

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=1e-3)


data = [(torch.randn(96, 4, 16), torch.randint(5, (96,)))] * 330
lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
    Tagger(), torch.utils.data.DataLoader(data, batch_size=None)
)
