"""Runs a model under some `layer_period`. The arguments say how, and how often."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steering import wait
from torch_models import Block, Net, sgd, train


def trains(steps):
    torch.manual_seed(0)
    print(train(Net(), steps).item())


def serves(calls):
    model = Net().eval()
    for _ in range(calls):
        with torch.no_grad():
            model(torch.ones(1, 8))


def evaluates(calls):
    model = Net()
    optimizer = sgd(model)
    train(model, 15, optimizer)
    model.eval()
    with torch.no_grad():
        for _ in range(calls):
            model(torch.ones(1, 8))
    train(model.train(), 2, optimizer)


def checkpoints(steps):
    class Checkpointed(Net):
        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    train(Checkpointed(), steps)


def differentiates_within(steps):
    class Forces(Net):
        def forward(self, x):
            energy = super().forward(x.requires_grad_())
            return torch.autograd.grad(energy.sum(), x, create_graph=True)[0]

    train(Forces(), steps)


def raises_in_a_layer(steps):
    model = Net()
    optimizer = sgd(model)
    for _ in range(steps):
        try:
            model(torch.ones(1, 3))
        except RuntimeError:
            train(model, 1, optimizer)


def slow_then_quick(steps):
    """Its layers are a tiny part of the slow steps, and most of the quick ones."""
    model = nn.Sequential(nn.Linear(8, 8), *(nn.Identity() for _ in range(10)))
    optimizer = sgd(model)
    for number in range(steps):
        time.sleep(0.25 if number < 14 else 0)
        train(model, 1, optimizer)


def trains_until_stopped(_):
    model = Net()
    optimizer = sgd(model)
    train(model, 20, optimizer)
    print("waiting", flush=True)
    while not Path("stop").exists():
        train(model, 1, optimizer)
        time.sleep(0.002)
    train(model, 200, optimizer)


def partly_compiled(steps):
    """Prints how many frames dynamo has compiled, each time that it has taken its steps."""
    model = Net()
    model.layers[0] = torch.compile(model.layers[0], backend="aot_eager")
    model.layers.append(Block())
    model.layers[2].compile(backend="aot_eager")
    optimizer = sgd(model)
    while True:
        train(model, steps, optimizer)
        wait(json.dumps(torch._dynamo.utils.counters["frames"]["total"]))


globals()[sys.argv[1]](int(sys.argv[2]))
