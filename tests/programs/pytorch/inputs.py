"""Gives models inputs of known shapes. The first argument picks the function to run."""

import sys
import warnings

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import profd
from torch_models import Net, sgd


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 8)

    def forward(self, input_ids, **others):
        return self.embedding(input_ids)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


def accumulates_with_a_frozen_encoder():
    encoder, head = Language(), Net()
    optimizer = sgd(head)
    for length in 5, 5, 7:
        for _ in range(2):
            with torch.no_grad():
                features = encoder(labels=ids(3), input_ids=ids(3, length))
            nn.MSELoss()(head(features), features).backward()
        optimizer.step()


def acts_and_then_learns():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        with torch.no_grad():
            model(torch.ones(1, 8))
        model(torch.ones(6, 8)).sum().backward()
        optimizer.step()


def odd_inputs_in_explicit_steps():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            print(function.__name__)
            return function(*args, **kwargs or {})

    model = Language()
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    others = {"a": nested, "b": [torch.ones(10), "text"], "c": {"d": torch.tensor(1.0)}}
    model(ids(9, 9))
    for tokens in ids(2, 3), ids(4, 3):
        profd.step()
        with Spy(), torch.no_grad():
            model(tokens, **others)


globals()[sys.argv[1]]()
