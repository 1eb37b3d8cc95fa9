"""Takes steps, and at a line on stdin hangs, slows down or dies. At the next line it recovers."""

import select
import sys
import time

import profd

fault = sys.argv[1]


def has_new_line():
    return bool(select.select([sys.stdin], [], [], 0)[0] and sys.stdin.readline())


def wait_for_storage():
    sys.stdin.readline()


def upload_metrics():
    time.sleep(0.1)


is_slow = False
for step in range(10**6):
    profd.step()
    with profd.range("work"):
        time.sleep(0.02)
        if step == 60:
            print("warm", flush=True)
        if has_new_line():
            if fault == "hang":
                wait_for_storage()
            if fault == "die":
                raise ValueError("no such shard")
            is_slow = fault == "slow" and not is_slow
        if is_slow:
            upload_metrics()
