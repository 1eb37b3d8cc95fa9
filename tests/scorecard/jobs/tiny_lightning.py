"""The model, data and settings of the jobs that use Lightning."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(384, 384), nn.Tanh()) for _ in range(5))
        )

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def validation_step(self, batch):
        self.log("validation_loss", nn.functional.mse_loss(self.layers(batch), batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def batches(count):
    """A loader of ready batches, which costs next to nothing."""
    return DataLoader([torch.randn(256, 384)] * count, batch_size=None)


def trainer(**settings):
    return lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **settings)
