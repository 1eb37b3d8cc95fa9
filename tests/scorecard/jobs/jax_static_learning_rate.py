"""The learning rate is a static argument of `apply_momentum`, and starts to decay at step 200.

JAX then compiles that function again in each of 70 steps. No shape ever changes.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import profd


@jax.jit
@jax.grad
def gradients(layers, images):
    for layer in layers:
        images = jax.nn.silu(images @ layer)
    return jnp.mean((images - 1) ** 2)


@functools.partial(jax.jit, static_argnames="rate")
def apply_momentum(layers, velocity, grads, rate):
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g / (1 + jnp.linalg.norm(g)), velocity, grads)
    return jax.tree.map(lambda w, v: w - rate * v, layers, velocity), velocity


random = np.random.default_rng(0)
widths = [48, 96, 64, 32, 8]
layers = [jnp.asarray(random.normal(0, 0.1, widths[i : i + 2]), "float32") for i in range(4)]
velocity = jax.tree.map(jnp.zeros_like, layers)
for step in range(270):
    profd.step(samples=32)
    grads = gradients(layers, random.random((32, 48), "float32"))
    rate = 0.01 * 0.99 ** max(0, step - 199)
    layers, velocity = jax.block_until_ready(apply_momentum(layers, velocity, grads, rate=rate))
    time.sleep(0.025)  # stands for the GPU
