"""Works and sleeps in turn on one core, beside a child that spins there until this ends."""

import os
import select
import time

import profd
from cpu_load import spin_for
from steering import wait


def work():
    spin_for(0.02)


def nap():
    time.sleep(0.02)


def report():
    """Prints this thread's running and runnable seconds so far."""
    with open("/proc/thread-self/schedstat") as file:
        running, runnable, _ = (int(word) / 1e9 for word in file.read().split())
    print(running, runnable, flush=True)


def before():
    wait()


def after():
    report()
    wait()


os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
parent = os.getpid()
if not os.fork():
    while os.getppid() == parent:
        pass
    os._exit(0)
profd.mark("connected")
before()
report()
end = time.monotonic() + 1.5
while not (time.monotonic() > end and select.select([0], [], [], 0)[0]):
    work()
    nap()
input()
after()
