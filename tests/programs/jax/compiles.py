"""Makes JAX compile one function for three shapes, and fail to trace another."""

import contextlib

import jax
import numpy as np


@jax.jit
def inner(x):
    return x * 2


class Trainer:
    @staticmethod
    @jax.jit
    def step(x):
        return inner(x).sum()


@jax.jit
def untraceable(x):
    return bool(x)


with contextlib.suppress(TypeError):
    untraceable(1.0)
for size in 1, 2, 2, 3:
    print(Trainer.step(np.ones(size, "f4")))
