"""Lightning waits for data, because both its workers wait for the network in `fetch_object`."""

import time

import torch
from tiny_lightning import Autoencoder, trainer


def fetch_object(key):
    time.sleep(0.012)
    return torch.full((384,), float(key % 2))


class Bucket(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * 90

    def __getitem__(self, index):
        return fetch_object(index).tanh()


loader = torch.utils.data.DataLoader(Bucket(), batch_size=16, num_workers=2)
trainer(max_epochs=1, limit_val_batches=0).fit(Autoencoder(), loader)
