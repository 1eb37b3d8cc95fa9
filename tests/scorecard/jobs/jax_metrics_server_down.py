"""From step 260 of a JAX loop, every report is tried again and again: steps take ten times longer.

The job marks its own steps.
"""

import time

import jax
import jax.numpy as jnp

import profd


@jax.jit
def update(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch @ w - 1) ** 2))(weights)
    return weights - 0.001 * gradient, loss


def report_with_retries(loss, is_server_up):
    for attempt in range(4):
        if is_server_up:
            return
        time.sleep(0.013 * 2**attempt)


weights, batch = jnp.zeros((128, 128)), jnp.ones((64, 128))
for step in range(290):
    profd.step(samples=64)
    weights, loss = update(weights, batch)
    time.sleep(0.02)  # stands for the GPU
    report_with_retries(float(loss), is_server_up=step < 260)
