"""Builds an asyncio server's recording: its requests, their awaits, and its loop's stalls."""

import itertools

from profd.events import Details, Ending, Event, Kind, Label, TrackKind, json_members
from profd.evidence import AWAITING, LOOP_LAG, LOOP_STALL
from profd.stacks import Frame, Sample, Stack
from tests.support.built_job import WAITING, library, stack
from tests.support.recording import MS, SECOND, Range

_RUN_ONCE = library("BaseEventLoop._run_once", "asyncio/base_events.py")
_SAMPLE_PERIOD = 50 * MS
IDLE = stack(_RUN_ONCE, library("EpollSelector.select", "selectors.py"))
AT_A_LOCK = library("Lock.acquire", "asyncio/locks.py")


def callback(*frames):
    return stack(_RUN_ONCE, library("Handle._run", "asyncio/events.py"), "handle", *frames)


def awaiting(*frames):
    return Stack(stack("handle", *frames).frames[1:])


def holding_the_lock(*frames):
    """A stack one line further into `handle` than `awaiting`, and so inside the lock."""
    return Stack([Frame("handle", "/job/parts.py", 8), *stack(*frames).frames[1:]])


class BuiltServer:
    """One server process in a `BuiltJob`. Times are in seconds, and durations in ms."""

    def __init__(self, job):
        self._job, self._recording = job, job.recording
        self._built = job.start(name="server.py")
        self.process = self._built.process
        self._tasks = itertools.count(1)
        self._built.set(LOOP_LAG, 1)

    def _mark(self, label, at, args, stack=None):
        details, tid = Details(json_members(args), stack=stack), self.process.pid
        mark = Event(Kind.MARK, Label(*label), at, 0, TrackKind.THREAD, details, 1, tid)
        self._recording.events.append((self.process, mark))

    def request(self, at, ms, awaits=None, ending=Ending.FINISHED, **args):
        start, task = MS + int(at * SECOND), next(self._tasks)
        end = start + int(ms * MS)
        self._recording.ranges.append(
            Range(
                self.process,
                "request",
                start,
                end,
                "range",
                TrackKind.TASK,
                task=task,
                args=args,
                ending=ending,
            )
        )
        if ms > 100 or task % 4 == 0:
            self._mark(AWAITING, start + MS // 2, {"task": task}, awaits or awaiting("query"))
        self._built.now = max(self._built.now, end)

    def steady(self, since, until, rate=50, ms=20, **how):
        for number in range(int((until - since) * rate)):
            self.request(since + number / rate, ms * (1 + number % 7 / 100), **how)

    def sample(self, since, until, at, state=WAITING, tid=None, tasks=(0,)):
        times = range(int(since * SECOND) + _SAMPLE_PERIOD, int(until * SECOND) + 1, _SAMPLE_PERIOD)
        for time, task in zip(times, itertools.cycle(tasks)):
            sample = Sample(time, _SAMPLE_PERIOD, tid or self.process.pid, task, state, at)
            self._recording.samples.append((self.process, sample))

    def lag(self, since, ms):
        self._built.set(LOOP_LAG, ms, int(since * SECOND))

    def stall(self, at, ms, seen, state=WAITING, running_tasks=(0,), **args):
        self.sample(at, at + ms / 1000, seen, state, tasks=running_tasks)
        usual = {"duration_ms": ms, "callbacks": 5, "tasks": 9, "ended_ms_ago": 0.1}
        self._mark(LOOP_STALL, int(at * SECOND + ms * MS), usual | args)
        self._built.now = max(self._built.now, int(at * SECOND + ms * MS))
