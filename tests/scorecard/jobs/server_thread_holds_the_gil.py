"""After 6 s a background thread begins to compute, and the event loop waits for the GIL."""

import asyncio
import threading
import time

from serving import closed_loop, elapsed


def count_words():
    time.sleep(6)
    while elapsed() < 12:
        sum(len(str(number)) for number in range(10_000))


async def handle():
    for _ in range(5):
        await asyncio.sleep(0.002)


threading.Thread(target=count_words).start()
asyncio.run(closed_loop(handle, clients=8, seconds=12))
