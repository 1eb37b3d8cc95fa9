"""After 6 s a cache expires, and each request then holds one lock across a 10 ms await."""

import asyncio

from serving import closed_loop, elapsed

lock = asyncio.Lock()


async def reload_token():
    await asyncio.sleep(0.01)


async def current_token():
    async with lock:
        if elapsed() > 6:
            await reload_token()


async def handle():
    await current_token()
    await asyncio.sleep(0.02)


asyncio.run(closed_loop(handle, clients=16, seconds=12))
