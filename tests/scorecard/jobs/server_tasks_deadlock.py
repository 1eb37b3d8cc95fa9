"""Two requests take two asyncio locks in opposite orders, while the others go on."""

import asyncio

from serving import closed_loop

import profd

accounts, ledger = asyncio.Lock(), asyncio.Lock()


async def transfer(first, second):
    async with first:
        await asyncio.sleep(0.1)
        async with second:
            pass


async def request(first, second):
    await asyncio.sleep(1)
    async with profd.range("request"):
        print("stuck", flush=True)
        await transfer(first, second)


async def main():
    others = closed_loop(lambda: asyncio.sleep(0.05), clients=4, seconds=1000)
    await asyncio.gather(others, request(accounts, ledger), request(ledger, accounts))


asyncio.run(main())
