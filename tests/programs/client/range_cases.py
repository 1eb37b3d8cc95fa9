"""Small uses of ranges, steps and counters on one thread. The argument names the case."""

import contextlib
import copy
import pickle
import sys
import time

import profd


def nested():
    before = time.monotonic_ns()
    with profd.range("outer", args={"before": before}) as outer:
        with profd.range("first"):
            entered = time.monotonic_ns()
            time.sleep(0.02)
            inside = time.monotonic_ns() - entered
        with profd.range("second"):
            profd.mark("here", args={"x": 1})
        outer.set(inside=inside)
    profd.counter("around", time.monotonic_ns() - before)


def wall_time():
    before = time.time_ns()
    with profd.range("x") as block:
        block.set(before=before, after=time.time_ns())


def styles():
    with profd.range("named", domain="llm", category="io", color="green"):
        pass
    with profd.range("number", color=0x268BD2):
        pass
    with profd.range("conv"):
        pass
    for _ in range(2):
        with profd.op("conv"):
            pass


def exception():
    class Mine(Exception):
        pass

    try:
        with profd.range("fails", args={"error": "replaced", "kept": 1}):
            raise Mine
    except Mine:
        profd.mark("caught")


def repeated_set():
    with profd.range("x", args={"first": True}) as block:
        for i in range(50_000):
            block.set(tokens=i, twice=2 * i)


def push_and_pop():
    profd.push_range("pushed")
    with profd.range("block"):
        profd.push_range("inner", color="red")
        profd.pop_range()
    profd.pop_range()


def out_of_order():
    def generator():
        with profd.range("suspended"):
            yield

    running = generator()
    with profd.range("outer"):
        next(running)
        with profd.range("consumer"):
            next(running, None)


def reused_object():
    shared = profd.range("shared", args={"a": 1})
    with shared, shared, pickle.loads(pickle.dumps(shared)), contextlib.ExitStack() as stack:
        stack.enter_context(copy.deepcopy(shared))


def steps():
    with profd.range("epoch"):
        for _ in range(3):
            profd.step()


def steps_with_work():
    import numpy

    profd.step(samples=32, tokens=numpy.int64(4096), flops=6 * 10**20)
    profd.step(7, epoch=1, samples=numpy.float32(0.5), tokens=None)
    profd.step(samples="8", tokens=numpy.ones(2), flops=float("nan"))
    profd.step(samples=-1, tokens=True, flops=10**400)


def counters():
    import numpy

    for value in (12, 12, 0.25, -3, numpy.float32(1.5), 10**30, 100.0):
        profd.counter("queue", value)
    profd.counter("queue", value=1, domain="other")


def pause():
    with profd.range("begun before"):
        profd.pause()
        with profd.op("conv"):
            profd.mark("hidden")
            profd.counter("hidden", 1)
        profd.push_range("hidden")
        profd.resume()
        profd.pop_range()
        with profd.op("conv"):
            pass
        profd.pause()


def gpu_without_torch():
    with profd.range("x", gpu=True):
        pass
    assert "torch" not in sys.modules


globals()[sys.argv[1]]()
