"""A third of the requests go to a route that awaits a backend for 1 s, behind a middleware."""

import asyncio

from fastapi import FastAPI
from serving import serve

app = FastAPI()


@app.middleware("http")
async def add_a_header(request, call_next):
    response = await call_next(request)
    response.headers["x-served-by"] = "here"
    return response


async def ask_ranker(term):
    await asyncio.sleep(1)
    return term


@app.get("/search/{term}")
async def search(term: str):
    return await ask_ranker(term)


@app.get("/items")
async def list_items():
    await asyncio.sleep(0.02)
    return []


serve(app, ["/search/cats", "/items", "/items"], clients=16, seconds=8, loop="asyncio")
