"""Writes small traces in torch.profiler's form. Times are µs."""

import itertools
import json
from contextlib import contextmanager

PID, AUTOGRAD_TID = 100, 101
EPOCH = 1_700_000_000_000_000


class TorchTrace:
    """A CPU with a clock, `now`, and a GPU whose streams run each kernel as soon as they can."""

    def __init__(self, rank=None):
        self.now, self.tid, self.events = 0, PID, []
        self._rank, self._tails, self._numbers = rank, {}, itertools.count(1)

    def add(self, category, name, start, length, pid=PID, tid=None, **args):
        where = {"pid": pid, "tid": self.tid if tid is None else tid, "ts": EPOCH + start}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "dur": length, "args": args} | where
        )

    @contextmanager
    def range(self, name, category="user_annotation"):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self.add(category, name, start, self.now - start)

    def work(self, name, length):
        with self.range(name):
            self.now += length

    def launch(self, kernel, length, op="aten::add", stream=7, after=0, category="kernel"):
        """It takes the CPU 10 µs. The kernel begins no earlier than `after`. Returns its end."""
        number = next(self._numbers)
        with self.range(op, "cpu_op"):
            self.add("cuda_runtime", "cudaLaunchKernel", self.now, 8, correlation=number)
            self.now += 8
        start = max(self.now, self._tails.get(stream, 0), after)
        self.add(
            category, kernel, start, length, 0, stream, correlation=number, device=0, stream=stream
        )
        self._tails[stream] = start + length
        return start + length

    def item(self):
        with self.range("aten::item", "cpu_op"):
            wait = max(self._tails[7] - self.now, 2)
            self.add("cuda_runtime", "cudaStreamSynchronize", self.now, wait, correlation=0)
            self.now += wait

    def layers(self, length, count=40):
        """Launches kernels of eight names, each by an operator of its own."""
        return [self.launch(f"k{n % 8}", length, f"aten::op{n % 8}") for n in range(count)][-1]

    def steps(self, step, count=4):
        for number in range(10, 10 + count):
            with self.range(f"ProfilerStep#{number}"):
                step(self)
        return self

    def save(self, path):
        peers = {} if self._rank is None else {"rank": self._rank, "world_size": 2}
        path.write_text(
            json.dumps({"distributedInfo": peers, "traceEvents": self.events}, indent=1)
        )
        return path
