"""Threads for a sampler to read. It evaluates each line of stdin.

There are five, 30 frames deep, unless the arguments give those two numbers.

In `busy(seconds)` one thread always has work, and the rest wake 20 times a second. A machine's
speed drifts by far more than a sampler costs, so `watch(seconds)` measures the slowdown itself: it
reads the clock in a loop, and adds up the gaps.
"""

import asyncio  # noqa: F401 (real programs have it loaded, and profd then watches for tasks)
import json
import re
import statistics
import sys
import threading
import time

import profd

RECORD = {"text": "profd " * 20, "numbers": list(range(50))}


def parse(text):
    return len(re.findall(r"\w+", json.loads(text)["text"]))


def one():
    return parse(json.dumps(RECORD)) + sum(x * x for x in range(50))


def work():
    return sum(one() for _ in range(20))


def nested(depth, function):
    return nested(depth - 1, function) if depth else function()


def helper():
    while is_busy.wait():
        work()
        time.sleep(0.05)


def busy(seconds):
    is_busy.set()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        work()
    is_busy.clear()


def taken(window=10**8, clock=time.monotonic_ns):
    """The percentage of `window` ns in which this thread did not run."""
    last = clock()
    gaps = 0
    end = last + window
    while last < end:
        now = clock()
        if now - last > 1500:  # in ns, and far more than one turn of this loop takes
            gaps += now - last
        last = now
    return gaps / window * 100


def watch(seconds):
    return statistics.median(taken() for _ in range(round(seconds * 10)))


def main():
    while True:
        print(eval(input()), flush=True)


is_busy = threading.Event()
profd.mark("start")
threads, depth = map(int, sys.argv[1:] or (5, 30))
for _ in range(threads - 1):
    threading.Thread(target=nested, args=(depth - 5, helper), daemon=True).start()
nested(depth - 5, main)
