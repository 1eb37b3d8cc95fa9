"""Before the first step, `check_for_newer` waits out an 8 s timeout for each of five files.

The registry, a socket of the job's own, takes connections and never answers: 40 s in all.
"""

import http.client
import socket
import time

import torch
from torch import nn


def check_for_newer(address, name):
    connection = http.client.HTTPConnection(*address, timeout=8)
    try:
        connection.request("HEAD", f"/forecaster/{name}")
        connection.getresponse()
    except TimeoutError:
        print("using the cached", name, flush=True)
    finally:
        connection.close()


def from_pretrained(address):
    for name in ("config.json", "adapter.json", "index.json", "weights.bin", "scaler.json"):
        check_for_newer(address, name)
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


with socket.create_server(("127.0.0.1", 0)) as registry:
    forecaster = from_pretrained(registry.getsockname())
optimizer = torch.optim.AdamW(forecaster.parameters())
for _ in range(100):
    series = torch.randn(8, 25, 32)
    nn.functional.huber_loss(forecaster(series[:, :-1]), series[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.03)  # stands for the GPU
