"""Nothing is planted. JAX compiles its step twice, since each epoch's last batch is short."""

import time

import jax
import jax.numpy as jnp
import numpy as np


def loss(layers, batch):
    for weights in layers:
        batch = jnp.tanh(batch @ weights)
    return jnp.mean(batch**2)


@jax.jit
def descend(layers, batch):
    return jax.tree.map(lambda w, g: w - 0.01 * g, layers, jax.grad(loss)(layers, batch))


layers = [jax.random.normal(jax.random.key(seed), (128, 128)) for seed in range(3)]
data = np.ones((5000, 128), "f4")
for _epoch in range(4):
    for start in range(0, len(data), 64):
        layers = jax.block_until_ready(descend(layers, data[start : start + 64]))
        time.sleep(0.025)  # stands for the GPU
