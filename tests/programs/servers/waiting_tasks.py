"""Three tasks wait in open ranges: two at an event, and one for a task that waits at a queue."""

import asyncio

import profd


async def read_reply():
    await asyncio.Queue().get()


async def request():
    async with profd.range("request"):
        await asyncio.Event().wait()


async def proxy():
    async with profd.range("proxy"):
        await asyncio.gather(read_reply())


async def main():
    await asyncio.gather(request(), request(), proxy())


asyncio.run(main())
