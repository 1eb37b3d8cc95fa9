"""A FastAPI route calls a blocking client for 0.3 s, from an async handler, under uvloop."""

import asyncio
import time

from fastapi import FastAPI
from serving import serve

app = FastAPI()


def fetch_profile(user):
    time.sleep(0.3)
    return {"user": user}


@app.get("/users/{user}")
async def get_user(user: int):
    return fetch_profile(user)


@app.get("/items")
async def list_items():
    await asyncio.sleep(0.01)
    return []


serve(app, ["/users/7", *["/items"] * 150], clients=8, seconds=10, loop="uvloop")
