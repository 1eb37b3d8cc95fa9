"""After 6 s six times as many clients share four connections. No code gets slower."""

import asyncio

from serving import closed_loop

connections = asyncio.Semaphore(4)


async def query():
    async with connections:
        await asyncio.sleep(0.01)


async def more_clients():
    await asyncio.sleep(6)
    await closed_loop(query, clients=10, seconds=19)


async def main():
    await asyncio.gather(closed_loop(query, clients=2, seconds=19), more_clients())


asyncio.run(main())
