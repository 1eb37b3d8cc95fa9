"""A rank that takes five steps a second, each with 200 layers and a collective, for ever."""

import itertools
import time

import profd

layers = [profd.range(f"block.{number}", category="operator") for number in range(200)]
for step in itertools.count():
    profd.step()
    with profd.range("forward"):
        for layer in layers:
            with layer:
                pass
    with profd.range("backward"):
        time.sleep(0.19)  # stands for the GPU
    with profd.range("all_reduce", category="communication", args={"sequence": step}):
        time.sleep(0.01)
