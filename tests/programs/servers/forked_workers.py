"""Loads web_app.py, and forks two uvicorn workers, each with one of the given sockets."""

import os
import socket
import sys

import uvicorn

config = uvicorn.Config("web_app:app", log_level="critical")
config.load()
for descriptor in map(int, sys.argv[1:]):
    if not os.fork():
        uvicorn.Server(config).run([socket.socket(fileno=descriptor)])
        os._exit(0)
os.wait()
