"""Serves an empty FastAPI route on the socket that it is given, and prints its pid."""

import os
import socket
import sys

import uvicorn
from fastapi import FastAPI

app = FastAPI()


@app.get("/items/{item}")
async def item(item: int):
    return None


print(os.getpid(), flush=True)
server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600))
server.run([socket.socket(fileno=int(sys.argv[1]))])
