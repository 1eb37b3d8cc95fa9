"""After 6 s each request also validates a schema for 6 ms, while the load stays the same."""

import asyncio
import time

from serving import elapsed, open_loop

import profd


def validate_schema():
    until = time.thread_time() + 0.006
    while time.thread_time() < until:
        sorted(range(100))


async def handle():
    async with profd.range("request"):
        await asyncio.sleep(0.005)
        if elapsed() > 6:
            validate_schema()


asyncio.run(open_loop(handle, lambda: 100, seconds=12))
