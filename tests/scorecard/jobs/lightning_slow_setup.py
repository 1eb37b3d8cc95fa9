"""Before the first step, a DataModule spends 35 s in `list_bucket`, one page at a time."""

import time

import lightning
from tiny_lightning import Autoencoder, batches, trainer


def list_bucket(page):
    time.sleep(0.25)
    return [f"shard-{page}-{number}.tar" for number in range(10)]


class Shards(lightning.LightningDataModule):
    def setup(self, stage):
        self.names = [name for page in range(140) for name in list_bucket(page)]

    def train_dataloader(self):
        return batches(40)


trainer(max_epochs=1, limit_val_batches=0).fit(Autoencoder(), datamodule=Shards())
