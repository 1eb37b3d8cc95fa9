"""Every 2 s, 150 requests come at once, and queue for the CPU and for eight connections."""

import asyncio

from serving import compute, open_loop

import profd

connections = asyncio.Semaphore(8)


async def handle():
    async with profd.range("request"):
        compute(0.001)
        async with connections:
            await asyncio.sleep(0.03)


async def burst_after_burst():
    for _ in range(6):
        await asyncio.sleep(2)
        await asyncio.gather(*(handle() for _ in range(150)))


async def main():
    await asyncio.gather(open_loop(handle, lambda: 30, seconds=16), burst_after_burst())


asyncio.run(main())
