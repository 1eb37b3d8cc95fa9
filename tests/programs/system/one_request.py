"""Serves one request with uvicorn, and imports nothing of profd."""

import asyncio
import socket
import urllib.request

import uvicorn


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off"))
    serving = asyncio.create_task(server.serve([listener]))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    await asyncio.to_thread(direct.open, f"http://127.0.0.1:{listener.getsockname()[1]}/")
    server.should_exit = True
    await serving


asyncio.run(main())
