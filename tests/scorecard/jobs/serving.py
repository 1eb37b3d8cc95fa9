"""What the servers share: load for handlers in this process, and for a web server in another."""

import asyncio
import random
import socket
import subprocess
import sys
import threading
import time

import profd

_began = time.monotonic()


def elapsed():
    return time.monotonic() - _began


def compute(seconds):
    """Uses that much of a core, with the GIL."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(200))


async def closed_loop(handle, clients, seconds):
    """Each client sends its next request when it has an answer."""

    async def client():
        while elapsed() < seconds:
            async with profd.range("request"):
                await handle()

    await asyncio.gather(*(client() for _ in range(clients)))


async def open_loop(handle, rate, seconds, burst=lambda: 1):
    """Requests come at random, `rate()` times a second, and `burst()` at a time."""
    draw, tasks, due = random.Random(1), set(), elapsed()
    while (due := due + draw.expovariate(rate())) < seconds:
        await asyncio.sleep(due - elapsed())
        for _ in range(burst()):
            tasks.add(task := asyncio.create_task(handle()))
            task.add_done_callback(tasks.discard)
    await asyncio.gather(*tasks)


def serve(app, paths, clients, seconds, loop="auto", pause=0.02, burst=0):
    """Runs `app` under uvicorn, while another process requests paths at random."""
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    server = uvicorn.Server(uvicorn.Config(app, loop=loop, log_level="warning"))
    words = [listener.getsockname()[1], clients, seconds, pause, burst, *paths]
    # -I, so that the load is not recorded.
    load = subprocess.Popen(
        [sys.executable, "-I", __file__.replace("serving", "web_load"), *map(str, words)]
    )

    def stop_after_the_load():
        load.wait()
        server.should_exit = True

    threading.Thread(target=stop_after_the_load, daemon=True).start()
    with listener:
        server.run([listener])
    assert load.returncode == 0
