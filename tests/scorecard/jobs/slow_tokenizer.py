"""The trainer waits for data nearly all the time, because its one worker is in `tokenize`."""

import torch
from tiny import train_step


def tokenize(text):
    code = 0
    for letter in text:
        code = (code * 31 + ord(letter)) % 50021


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 64 * 80

    def __getitem__(self, index):
        tokenize("lorem ipsum " * 1000)
        return torch.randn(256)


for batch in torch.utils.data.DataLoader(Texts(), batch_size=64, num_workers=1):
    train_step(batch)
