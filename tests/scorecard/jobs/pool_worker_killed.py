"""A pool's worker is killed in `tokenize`, and its parent waits in `Pool.map` for good."""

import multiprocessing
import os
import signal
import time


def tokenize(shard):
    time.sleep(0.3)
    if shard == 7:
        time.sleep(2)
        print("shard 7 is large", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(tokenize, range(12), 1)
