"""A server in which one route blocks the event loop for all. See docs/troubleshooting.md.

Run it with: profctl run -- python slow_server.py
"""

import asyncio
import time

import profd


async def handle(route):
    async with profd.range("request", args={"route": route}):
        await asyncio.sleep(0.05)
        if route == "/report":
            # This stands for a blocking call to a database.
            time.sleep(0.5)


async def main():
    requests = []
    for number in range(1, 201):
        route = "/report" if number % 40 == 20 else "/items"
        requests.append(asyncio.create_task(handle(route)))
        await asyncio.sleep(0.01)
    await asyncio.gather(*requests)


asyncio.run(main())
