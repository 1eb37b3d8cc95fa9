"""A small training pipeline: asyncio tasks load batches, and a thread trains on them.

One batch is slow to load. Find it in the trace:

    profctl run -o pipeline.json.gz -- python examples/pipeline.py
"""

import asyncio
import queue
import threading

import numpy as np

import profd

STEPS, LOADERS, ROWS, WIDTH = 12, 2, 1024, 384
SLOW_BATCH = 7
random = np.random.default_rng(0)


async def load(batches, numbers):
    for number in numbers:
        async with profd.range("load batch", args={"batch": number}, flow_out=number):
            async with profd.range("fetch", domain="storage"):
                await asyncio.sleep(1.2 if number == SLOW_BATCH else 0.08)
            with profd.range("decode"):
                inputs = random.standard_normal((ROWS, WIDTH), np.float32)
        batches[number].put(inputs)


def forward(weights, inputs):
    activations = [inputs]
    for block in (weights[:2], weights[2:]):
        with profd.op("block"):
            for weight in block:
                with profd.op("linear"):
                    activations.append(np.tanh(activations[-1] @ weight))
    return activations


@profd.range()
def backward(weights, activations):
    error = (activations[-1] - np.tanh(activations[0]) / 2) / ROWS
    loss = float(np.mean((error * ROWS) ** 2))
    for weight, inputs, outputs in reversed(
        [*zip(weights, activations, activations[1:], strict=False)]
    ):
        error = error * (1 - outputs**2)
        gradient, error = inputs.T @ error, error @ weight.T
        weight -= gradient / 2
    return loss


def train(batches):
    weights = [random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for _ in range(4)]
    for number, batch in enumerate(batches):
        profd.step()
        with profd.range("wait for data", color="red"):
            inputs = batch.get()
        with profd.range("forward", flow_in=number):
            activations = forward(weights, inputs)
        loss = backward(weights, activations)
        profd.counter("loss", loss)
        if number % 5 == 4:
            profd.mark("checkpoint")
    print(f"trained for {STEPS} steps; the loss is {loss:.4f}")


async def main():
    batches = [queue.Queue() for _ in range(STEPS)]
    trainer = threading.Thread(target=train, args=[batches], name="trainer")
    trainer.start()
    await asyncio.gather(*(load(batches, range(first, STEPS, LOADERS)) for first in range(LOADERS)))
    await asyncio.to_thread(trainer.join)


if __name__ == "__main__":
    asyncio.run(main())
