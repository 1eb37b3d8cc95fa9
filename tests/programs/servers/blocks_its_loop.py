"""Three times, one of four tasks blocks the loop. The arguments are the loop, and `ranges`."""

import asyncio
import contextlib
import sys
import time

span = contextlib.nullcontext
if "ranges" in sys.argv:
    from profd import range as span


def blocking_lookup():
    time.sleep(0.6)


async def client(number):
    for turn in range(16):
        async with span("request"):
            await asyncio.sleep(0.05)
            if number == 0 and turn in (6, 9, 12):
                blocking_lookup()


async def main():
    await asyncio.gather(*map(client, range(4)))


__import__(sys.argv[1]).run(main())
