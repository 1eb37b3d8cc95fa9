"""A server has some requests, and then none for over a minute."""

import asyncio

import uvloop
from serving import closed_loop


async def main():
    await closed_loop(lambda: asyncio.sleep(0.02), clients=4, seconds=2)
    await asyncio.sleep(65)


uvloop.new_event_loop().run_until_complete(main())
