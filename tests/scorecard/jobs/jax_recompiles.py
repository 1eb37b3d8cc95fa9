"""JAX compiles `train_step` 60 times, because each batch has a new size."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def train_step(weights, batch):
    return weights - 0.01 * jax.grad(lambda w: jnp.mean(jnp.tanh(batch @ w) ** 2))(weights)


weights = jnp.ones((64, 256))
for step in range(60):
    weights = train_step(weights, np.ones((512 + step, 64), "f4")).block_until_ready()
