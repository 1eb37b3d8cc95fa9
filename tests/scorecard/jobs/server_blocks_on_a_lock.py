"""A request waits, on the event loop's thread, for a threading lock that is never released."""

import asyncio
import threading

import uvloop
from serving import closed_loop, elapsed

lock = threading.Lock()


def update_registry():
    lock.acquire()


async def handle():
    await asyncio.sleep(0.02)
    if elapsed() > 2:
        print("stuck", flush=True)
        update_registry()


uvloop.run(closed_loop(handle, clients=4, seconds=1000))
