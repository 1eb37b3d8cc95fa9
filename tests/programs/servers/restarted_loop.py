"""Runs one loop twice, with a blocking call after each run, and then on a virtual clock."""

import asyncio
import time

import profd


async def request():
    async with profd.range("request"):
        await asyncio.sleep(0.3)


loop = asyncio.new_event_loop()
for _ in range(2):
    loop.run_until_complete(request())
    time.sleep(1.5)

now, rounds = loop.time(), 0


def jump(timeout):
    global now, rounds
    now, rounds = now + (timeout or 0), rounds + 1
    return []


loop.time, loop._selector.select = lambda: now, jump
loop.run_until_complete(asyncio.sleep(86400))
loop.close()
print(rounds)
