"""A job that deadlocks, because one path does not release a lock. See docs/troubleshooting.md.

Run it with: profctl run -- timeout 10 python hung_job.py
"""

import threading
import time

import profd

cache_lock = threading.Lock()


def update_cache(step):
    cache_lock.acquire()
    if step == 10:
        return  # the bug: the lock is still held
    cache_lock.release()


for step in range(100):
    profd.step()
    with profd.range("forward"):
        time.sleep(0.02)
    with profd.range("update cache"):
        update_cache(step)
