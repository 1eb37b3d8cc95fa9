"""Three times, a task with no ranges rebuilds an index for 2 s, and its eight peers wait."""

import asyncio

from serving import compute, elapsed


def rebuild_index():
    compute(2)


async def refresher():
    for _ in range(3):
        await asyncio.sleep(1.5)
        rebuild_index()


async def consumer():
    while elapsed() < 11:
        await asyncio.sleep(0.02)


async def main():
    await asyncio.gather(refresher(), *(consumer() for _ in range(8)))


asyncio.run(main())
