"""FastAPI loads a model, and then serves bursts, streams, health checks and background tasks."""

import asyncio
import contextlib
import random
import time

from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse
from serving import serve


@contextlib.asynccontextmanager
async def lifespan(_):
    time.sleep(1.5)
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def health():
    return "ok"


@app.get("/predict")
async def predict():
    await asyncio.sleep(random.lognormvariate(-3.5, 0.6))


@app.get("/row")
def read_row():
    time.sleep(0.01)


@app.get("/signup")
async def sign_up(later: BackgroundTasks):
    later.add_task(asyncio.sleep, 2)


@app.get("/events")
async def events():
    async def each():
        for _ in range(10):
            yield b"event"
            await asyncio.sleep(0.15)

    return StreamingResponse(each())


paths = ["/events", "/signup", *["/health", "/predict", "/predict", "/row"] * 10]
serve(app, paths, clients=8, seconds=16, burst=120)
