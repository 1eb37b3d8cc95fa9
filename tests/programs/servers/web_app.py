"""A FastAPI application with routes of every kind. With MIDDLEWARE set, it adds profd's itself."""

import asyncio
import contextlib
import os

from fastapi import APIRouter, BackgroundTasks, FastAPI, WebSocket
from fastapi.responses import StreamingResponse


@contextlib.asynccontextmanager
async def lifespan(app):
    app.state.has_started = True
    yield


app, router, mounted = FastAPI(lifespan=lifespan), APIRouter(prefix="/orders"), FastAPI()
released = asyncio.Event()


@app.get("/started")
async def started():
    return [app.state.has_started, os.getpid()]


@app.post("/users/{user}")
def user(user: str):
    return user


@router.get("/{order}")
async def order(order: str):
    return order


@mounted.get("/files/{name}")
async def file(name: str):
    return name


@app.get("/fail")
async def fail():
    raise KeyError("planned")


@app.get("/later")
async def later(tasks: BackgroundTasks):
    tasks.add_task(released.wait)


@app.get("/release")
async def release():
    released.set()


@app.get("/stream")
async def stream():
    async def parts():
        yield b"first\n"
        await released.wait()
        yield b"second\n"

    return StreamingResponse(parts())


@app.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())
    await socket.close()


app.include_router(router, prefix="/v1")
app.mount("/static", mounted)
app.mount("/tenants/{tenant}", mounted)
if os.environ.get("MIDDLEWARE"):
    import profd.asgi

    app.add_middleware(profd.asgi.Middleware)
