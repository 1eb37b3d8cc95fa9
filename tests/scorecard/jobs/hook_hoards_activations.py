"""A forward hook keeps a layer's output, 1.57 MB, in every training step: 440 MB in all.

The evaluations, after every 40th step, keep nothing.
"""

import collections
import time

import torch
from torch import nn

activations = collections.defaultdict(list)


def remember_output(layer, inputs, output):
    if layer.training:
        activations[type(layer).__name__].append(output.detach().clone())


classifier = nn.Sequential(
    nn.Conv2d(1, 24, 3, padding=1), nn.ReLU(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(384, 10)
)
classifier[1].register_forward_hook(remember_output)
optimizer = torch.optim.SGD(classifier.parameters(), lr=0.01, momentum=0.9)
images, digits = torch.rand(16, 1, 32, 32), torch.randint(10, (16,))

for step in range(1, 281):
    optimizer.zero_grad()
    nn.functional.cross_entropy(classifier(images), digits).backward()
    optimizer.step()
    time.sleep(0.04)  # stands for the GPU
    if step % 40 == 0:
        classifier.eval()
        with torch.no_grad():
            print("accuracy", (classifier(images).argmax(1) == digits).float().mean().item())
        classifier.train()
