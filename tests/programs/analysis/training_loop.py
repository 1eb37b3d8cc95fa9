"""A loop of plain ranges, without profd.step. The argument names the class that does its work."""

import ctypes
import os
import signal
import sys
import threading
import time

import profd
from steering import wait


class Healthy:
    steps = 30

    def load(self, step):
        time.sleep(0.001)

    def layer(self, name):
        time.sleep(0.008)

    def sync(self):
        pass

    def log(self, step):
        pass


class WarmUp(Healthy):
    def load(self, step):
        time.sleep(0.001 if step else 1)


class UsesGpu(Healthy):
    steps = 60

    def __init__(self):
        profd.mark("connected")
        wait()


class SlowLoader(Healthy):
    def load(self, step):
        time.sleep(0.05)


class SlowSync(Healthy):
    def sync(self):
        time.sleep(0.05)


class SlowLayer(Healthy):
    def layer(self, name):
        time.sleep(0.06 if name == "c" else 0.002)


class SlowStep(Healthy):
    def log(self, step):
        if step == 17:
            time.sleep(3)  # saves a checkpoint


class Leak(Healthy):
    steps = 250  # 10 s, so that each quarter has a reading even if the daemon is a second late

    def __init__(self):
        self.kept = []

    def log(self, step):
        self.kept.append(b"x" * 2**20)


class UnmatchedPop(Healthy):
    steps = 2

    def log(self, step):
        profd.pop_range()


class FailsInStep9(Healthy):
    def log(self, step):
        if step == 9:
            print("failing", flush=True)
            self.fail()


class Deadlock(FailsInStep9):
    def fail(self):
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # never returns


class Raises(FailsInStep9):
    def fail(self):
        return {}["key"]


# These leave no traceback. Each waits for the test on the line where it dies, so that its last
# sample has that line.
class Killed(FailsInStep9):
    def fail(self):
        sys.stdin.readline() and os.kill(os.getpid(), signal.SIGKILL)


class Segfaults(FailsInStep9):
    def fail(self):
        sys.stdin.readline() and ctypes.string_at(0)


class ExitsAtOnce(FailsInStep9):
    def fail(self):
        sys.stdin.readline() and os._exit(3)


class Exits(FailsInStep9):
    def fail(self):
        sys.stdin.readline() and sys.exit(4)


job = globals()[sys.argv[1]]()
for step in range(job.steps):
    with profd.range(f"iteration {1000 + step}"):
        with profd.range("load batch"):
            job.load(step)
        for name in "abcde":
            with profd.range(name):
                job.layer(name)
        with profd.range("allreduce"):
            job.sync()
        with profd.range("log"):
            job.log(step)
