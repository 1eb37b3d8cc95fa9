"""The load for serving.py. Each client keeps a connection, and every 3 s a burst of others come."""

import asyncio
import random
import sys
import time

port, clients, seconds, pause, burst = map(float, sys.argv[1:6])
paths = sys.argv[6:]
draw = random.Random(1)


async def client(until):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(port))
    while True:
        writer.write(f"GET {draw.choice(paths)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"content-length: " in head:
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        else:
            await reader.readuntil(b"0\r\n\r\n")
        if time.monotonic() > until:
            break
        await asyncio.sleep(draw.uniform(0, 2 * pause))
    writer.close()


async def bursts(until):
    while time.monotonic() + 3 < until:
        await asyncio.sleep(3)
        await asyncio.gather(*(client(0) for _ in range(int(burst))))


async def main():
    until = time.monotonic() + seconds
    await asyncio.gather(bursts(until), *(client(until) for _ in range(int(clients))))


asyncio.run(main())
