"""A DataLoader's worker reads through a null pointer."""

import ctypes
import resource

import torch

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Images(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield decode_image()


def decode_image():
    return ctypes.string_at(0)


try:
    list(torch.utils.data.DataLoader(Images(), num_workers=1))
except RuntimeError as error:
    print(error)
