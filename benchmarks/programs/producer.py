"""Records ranges at a steady rate, and prints how many and in how many seconds.

The arguments are the seconds, the ranges a second, and the kind of load. The ranges are three
levels deep, have 100 names, and come in bursts of 1,000. The innermost 97 are of that kind:

    bare      have no args
    layers    are as the PyTorch integration records them: operators, each with its type and
              its count of parameters
    integers  have an arg that is never the same twice
"""

import asyncio  # noqa: F401 (once it is loaded, each range also checks for a running task)
import sys
import time

import profd
from profd.client._native import named_op

SECONDS, RATE, KIND = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
NAMES = [f"layer{i}" for i in range(97)]
BARE = [profd.range(name) for name in NAMES]
LAYERS = [named_op(name, "Linear", {"parameters": 4096 * i}, None) for i, name in enumerate(NAMES)]


def innermost(first):
    if KIND == "integers":
        return (profd.range(name, args={"i": i}) for i, name in enumerate(NAMES, first))
    return {"bare": BARE, "layers": LAYERS}[KIND]


sent = 0
began = time.monotonic()
while (elapsed := time.monotonic() - began) < SECONDS:
    time.sleep(max(0, sent / RATE - elapsed))
    for _ in range(10):
        with profd.range("batch"):
            with profd.range("load"):
                pass
            with profd.range("forward"):
                for each in innermost(sent):
                    with each:
                        pass
        sent += 100
print(sent, time.monotonic() - began)
