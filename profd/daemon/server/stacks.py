"""The reply to `stacks`: the stack and the open ranges of every thread, as they are now.

They are read from outside, so it works on a program that is hung or stopped.
"""

import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

import anyio

from profd.daemon.ingest.client import Client
from profd.daemon.observers.awaits import Await, AwaitsObserver
from profd.events import Batch, TrackKind
from profd.sources.stack_samples import one_for_each_process
from profd.sources.stacks.inspector import (
    CLOSED,
    Inspector,
    explain,
    explain_delay,
    is_blocked_in_kernel,
)
from profd.sources.stacks.program import Program
from profd.stacks import TORN, Frame

_MAX_READ_TIME = 30.0  # seconds for one process
_STALL_TIMEOUT = 3.0  # seconds for one thread, if the kernel is what holds up the read
_WATCH_PERIOD = 0.25  # seconds
_MAX_ATTEMPTS = 10  # to read a stack that keeps changing under the reader
_MAX_READERS = 4  # worker threads
_MAX_RANGES = 200  # of one thread: half are the outermost, and half the innermost

Thread = dict[str, Any]  # one entry of the reply


class _OpenRange(NamedTuple):
    start: int
    task: int  # 0 if it is on the thread's own track
    name: str


class StackReader:
    """Owned by the event loop. It reads each process on a worker thread."""

    def __init__(self, awaits: AwaitsObserver) -> None:
        self._awaits = awaits
        self._workers = anyio.CapacityLimiter(_MAX_READERS)
        self._abandoned: dict[int, _Reading] = {}  # by pid

    async def read(self, all_clients: list[Client]) -> list[Thread]:
        programs = set(one_for_each_process(client.program for client in all_clients))
        clients = [client for client in all_clients if client.program in programs]
        found: dict[Client, list[Thread]] = {}

        async def read_one(client: Client) -> None:
            threads, problem = await self._read_in_worker(client)
            same_process = [each for each in all_clients if each.process.pid == client.process.pid]
            awaits = self._awaits.of(client)
            found[client] = _with_ranges(client, threads, problem, same_process, awaits)

        async with anyio.create_task_group() as tasks:
            for client in clients:
                tasks.start_soon(read_one, client)
        return [thread for client in clients for thread in found[client]]

    async def _read_in_worker(self, client: Client) -> tuple[dict[int, Thread], str | None]:
        """Returns the threads by id, and why their stacks are missing, if they are.

        A read can hang on the lock of the process's memory. That process is then skipped until the
        read returns, so that it ties up one worker thread at most.
        """
        pid = client.program.pid
        async with self._workers:
            self._abandoned = {k: each for k, each in self._abandoned.items() if not each.is_over}
            if earlier := self._abandoned.get(pid):
                return {}, earlier.explain_delay()
            reading = _Reading(client.program)
            result = None
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(reading.cancel_when_stalled, tasks.cancel_scope)
                result = await anyio.to_thread.run_sync(reading.run, abandon_on_cancel=True)
                tasks.cancel_scope.cancel()
            if result is None:
                self._abandoned[pid] = reading
            return result or ({}, reading.explain_delay())


class _Reading:
    """Reads all the threads of one process, on a worker thread, while the event loop watches."""

    def __init__(self, program: Program) -> None:
        self.is_over = False
        self._program = program
        self._began = self._progress_at = time.monotonic()
        self._worker_tid = 0

    def run(self) -> tuple[dict[int, Thread], str | None]:
        self._worker_tid = threading.get_native_id()
        try:
            return self._read_threads(Inspector(self._program))
        finally:
            self.is_over = True

    async def cancel_when_stalled(self, scope: anyio.CancelScope) -> None:
        """A slow reading goes on, as on a busy host, unless it is blocked in the kernel."""
        while (silence := time.monotonic() - self._progress_at) < _MAX_READ_TIME:
            if silence > _STALL_TIMEOUT and is_blocked_in_kernel(self._worker_tid):
                break
            await anyio.sleep(_WATCH_PERIOD)
        scope.cancel()

    def explain_delay(self) -> str:
        return explain_delay(self._worker_tid, time.monotonic() - self._progress_at)

    def _read_threads(self, inspector: Inspector) -> tuple[dict[int, Thread], str | None]:
        problem = inspector.why_no_python()
        threads: dict[int, Thread] = {}
        try:
            states = inspector.python_threads() or {}
            tids = inspector.threads.all()
            for tid in tids:
                self._progress_at = time.monotonic()
                if self._progress_at - self._began > _MAX_READ_TIME:
                    problem = f"only {len(threads):,} of {len(tids):,} threads were read in time"
                    break
                frames, task = _untorn_frames(inspector, tid, states.get(tid))
                threads[inspector.shown_id(tid)] = {
                    "thread": inspector.thread_name(tid),
                    "state": inspector.threads.describe(tid).state,
                    "frames": [_frame(frame) for frame in frames],
                    "task": task,
                }
        except OSError as error:
            return {}, explain(error)
        return (threads, problem) if inspector.is_still_the_client() else ({}, CLOSED)


def _untorn_frames(inspector: Inspector, tid: int, state: int | None) -> tuple[list[Frame], int]:
    for _ in range(_MAX_ATTEMPTS):
        frames, task, _ = inspector.frames(tid, state)
        if TORN not in frames:
            break
    return frames, task


def _frame(frame: Frame) -> dict[str, Any]:
    return {"function": frame.function, "file": frame.file, "line": frame.line}


def _describe_awaits(
    ranges: list[_OpenRange], running: int, awaits: dict[int, Await], now: int
) -> list[dict[str, Any]]:
    """Returns where each suspended task waits, if that was seen during its innermost range."""
    began = {each.task: each.start for each in ranges if each.task not in (0, running)}
    return [
        {
            "task": task,
            "frames": list(map(_frame, seen.stack.frames)),
            "age_s": max(now - seen.at, 0) / 1e9,
        }
        for task, start in began.items()
        if (seen := awaits.get(task)) and seen.at >= start
    ]


def _with_ranges(
    client: Client,
    threads: dict[int, Thread],
    problem: str | None,
    same_process: list[Client],
    awaits: dict[int, Await],
) -> list[Thread]:
    """Returns a process's entries in the reply, with the main thread first."""
    process = client.process
    now = time.monotonic_ns()
    ranges = _ranges_by_thread([each.open_ranges() for each in same_process])
    described = []
    for tid in sorted({process.pid, *threads, *ranges}, key=lambda tid: (tid != process.pid, tid)):
        state = "ended" if threads and not problem else "unknown"
        thread = threads.get(tid, {"thread": None, "state": state, "frames": [], "task": 0})
        running = thread.pop("task")
        # The running task's ranges are the innermost, so they come last.
        own = sorted(ranges[tid], key=lambda each: (0 < each.task == running, each.start))
        shown = own[: _MAX_RANGES // 2] + own[_MAX_RANGES // 2 :][-_MAX_RANGES // 2 :]
        described.append(
            {
                **{key: getattr(process, key) for key in ("pid", "name", "job", "rank")},
                "tid": tid,
                **thread,
                "ranges": [each.name for each in shown],
                "range_ages_s": [max(now - each.start, 0) / 1e9 for each in shown],
                "range_tasks": [each.task for each in shown],
                "awaits": _describe_awaits(shown, running, awaits, now),
                "open_count": len(own),
                "problem": problem,
            }
        )
    return described


def _ranges_by_thread(batches: list[Batch]) -> defaultdict[int, list[_OpenRange]]:
    ranges = defaultdict(list)
    for batch in batches:
        rows = batch.rows[["tid", "start", "task", "track", "label"]]
        for tid, start, task, track, label in rows.tolist():
            shown_task = task if track == TrackKind.TASK else 0
            ranges[tid].append(_OpenRange(start, shown_task, batch.labels[label].name))
    return ranges
