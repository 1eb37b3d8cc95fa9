"""After 6 s, exports take three of a pool's four threads, and requests queue for the last."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from serving import closed_loop, elapsed

pool = ThreadPoolExecutor(4)


def read_row():
    time.sleep(0.01)


def write_export():
    time.sleep(0.5)


async def exporter():
    await asyncio.sleep(6)
    while elapsed() < 12:
        await asyncio.get_running_loop().run_in_executor(pool, write_export)


async def handle():
    await asyncio.get_running_loop().run_in_executor(pool, read_row)
    await asyncio.sleep(0.02)


async def main():
    await asyncio.gather(closed_loop(handle, 8, 12), exporter(), exporter(), exporter())


asyncio.run(main())
