"""Builds a training job's recording on a clock of its own: ranges, samples, counters and exits."""

import random
from contextlib import contextmanager

import msgspec

from profd.events import (
    UNCAUGHT_EXCEPTION,
    Details,
    Ending,
    Event,
    Exit,
    Kind,
    Label,
    TrackKind,
    exit_event,
    json_members,
    mark_event,
)
from profd.stacks import Frame, Sample, Source, Stack, ThreadState
from tests.support.recording import MS, SECOND, Range, Recording, program, step

WAITING, RUNNING, RUNNABLE = ThreadState
_SAMPLE_PERIOD = 50 * MS
_LIBRARIES = "/venv/lib/python3.11/site-packages"
SOURCE = Source(
    "def main():\n"
    "    for batch in loader:\n"
    "        loss.backward()\n"
    "        time.sleep(1)  # in the loop\n"
    "    time.sleep(1)  # after it\n"
)


def library(function, file, line=1):
    return Frame(function, f"{_LIBRARIES}/{file}", line)


def stack(*frames, line=3):
    """Returns `main` at `line`, then `frames`. A string stands for a user's function."""
    inner = (Frame(each, "/job/parts.py", 7) if isinstance(each, str) else each for each in frames)
    return Stack([Frame("main", "/job/train.py", line, SOURCE), *inner])


IN_BACKWARD = stack(library("backward", "torch/autograd/__init__.py"))
IN_A_QUEUE = library("Connection.poll", "multiprocessing/connection.py")
IN_A_WORKER = library("BaseProcess._bootstrap", "multiprocessing/process.py")
FETCH = library("fetch", "torch/utils/data/_utils/fetch.py")


class BuiltProcess:
    """One thread of one process. Each method moves its clock on. Lengths are in ms."""

    def __init__(self, job, process):
        self.process, self.now, self.steps = process, MS, 0
        self._recording, self._draw = job.recording, random.Random(process.pid)
        self._next_sample = self.now + _SAMPLE_PERIOD
        self._parent = None
        self._times = dict.fromkeys(ThreadState, 0)  # since the counters were last set
        self._counted_at = self.now

    def begin_at(self, ns):
        self.now = self._counted_at = ns
        self._next_sample = ns + _SAMPLE_PERIOD

    def spend(self, ms, at=IN_BACKWARD, state=RUNNING):
        """Spends about `ms`, give or take 3%, with the stack `at`, and adds the samples."""
        length = int(ms * MS * self._draw.uniform(0.97, 1.03))
        self.now += length
        self._times[state] += length
        while self._next_sample <= self.now:
            sample = Sample(self._next_sample, _SAMPLE_PERIOD, self.process.pid, 0, state, at)
            self._recording.samples.append((self.process, sample))
            self._next_sample += int(_SAMPLE_PERIOD * self._draw.uniform(0.5, 1.5))
        if (elapsed := self.now - self._counted_at) >= SECOND:
            for name, each in ("cpu", RUNNING), ("run_queue_delay", RUNNABLE):
                self.set(name, round(100 * self._times[each] / elapsed), self._counted_at)
            self._times, self._counted_at = dict.fromkeys(ThreadState, 0), self.now

    def set(self, counter, value, at=None):
        self._recording.readings.append((self.process, counter, at or self.now, value))

    def mark(self, name, category, **args):
        self._recording.events.append(
            (self.process, mark_event(Label(name, category), self.now, args))
        )

    @contextmanager
    def range(self, name, category="range", track=TrackKind.THREAD, ending=Ending.FINISHED, **args):
        opened = Range(self.process, name, self.now, 0, category, track, args=args, ending=ending)
        opened.parent = outer = self._parent if track is TrackKind.THREAD else None
        self._parent = opened if track is TrackKind.THREAD else self._parent
        self.now += 1000
        yield opened
        opened.end, self.now = self.now, self.now + 1000
        self._parent = outer if track is TrackKind.THREAD else self._parent
        self._recording.ranges.append(opened)

    def work(self, name, category, ms, at=IN_BACKWARD, state=RUNNING):
        with self.range(name, category):
            self.spend(ms, at, state)

    @contextmanager
    def step(self, ending=Ending.FINISHED, **args):
        opened = step(self.process, self.steps, self.now, 0)
        opened.args |= args
        self.now += 1000
        yield self.steps
        opened.end, opened.ending, self.now = self.now, ending, self.now + 1000
        self.steps += 1
        self._recording.ranges.append(opened)

    def train(self, slower=1, layer_ms=4):
        """Does a normal step's work, which takes 40 ms by default."""
        with self.range("Net", "operator"):
            for number, ms in enumerate([4, layer_ms, 4, 4]):
                self.work(f"Net.{number}", "operator", ms * slower, stack(f"layer{number}"))
        self.work("backward", "backward", 20 * slower)
        self.work("SGD.step", "optimizer", 4 * slower, stack(library("step", "torch/optim/sgd.py")))

    def run(self, steps, before=lambda number: None, **how):
        """Takes steps. Each calls `before(number)`, and then `train(**how)`."""
        for _ in range(steps):
            with self.step() as number:
                before(number)
                self.train(**how)

    def wait(self, seconds, at):
        self.spend(1000 * seconds, at, WAITING)

    def raise_(self, error, message, at):
        details = Details(json_members({"error": error, "message": message}), stack=at)
        raised = Event(Kind.MARK, Label(*UNCAUGHT_EXCEPTION), self.now, details=details, id=1)
        self._recording.events.append((self.process, raised))
        self.exit(code=1)

    def exit(self, **how):
        self.mark("exited", "process", **how)
        how.pop("out_of_memory", None)
        self._recording.events.append((self.process, exit_event(Exit(**how), self.now)))


class BuiltJob:
    def __init__(self, root):
        self.recording = Recording(root)
        self._processes = []

    def start(self, rank=None, parent=None, name="train.py", **versions):
        process = msgspec.structs.replace(
            program(100 + len(self._processes), rank),
            name=name,
            parent=parent and parent.process.pid,
            versions=tuple(({"python": "3.11.7"} | versions).items()),
        )
        self._processes.append(BuiltProcess(self, process))
        return self._processes[-1]

    def load(self, only_summaries=False):
        """Writes the recording, as one trace for each minute, and loads it."""
        end = max(each.now for each in self._processes)
        self.recording.write([*range(60 * SECOND, end, 60 * SECOND), end + MS])
        if only_summaries:
            if len(self.recording.traces) > 1:
                self.recording.compact()
                self.recording.delete()
            else:
                self.recording.traces[0].unlink()
        return self.recording.load()

    def advise(self, only_summaries=False):
        return self.load(only_summaries).advise()
