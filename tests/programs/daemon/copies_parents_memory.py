"""Forks a child that writes to 64 MiB of its parent's memory, and then spins on one core."""

import os
import threading

import profd
from cpu_load import spin_until_told
from steering import wait

memory = bytearray(b"x") * 2**26
if os.fork():
    os.wait()
else:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    profd.mark("connected")
    wait(os.getpid())
    memory[::4096] = bytes(len(memory) // 4096)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    spin_until_told()
