"""`profctl start --steps --kernels`: asks a job's ranks for the kernels of the same steps.

Each program marks where those steps begin, and where it has written their kernels to its ring. The
files are rotated at those marks. profd/integrations/torch/kernel_capture.py is the other side.
"""

from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec

from profd.daemon.ingest.client import Client
from profd.daemon.recording.recorder import Capture, Recorder
from profd.daemon.recording.runner import RecorderRunner
from profd.daemon.recording.step_capture import wait_until_held_or_done
from profd.errors import Error
from profd.evidence import CAPTURING_KERNELS, KERNELS_CAPTURED

MAX_STEPS = 100  # in one capture
_RATE_PERIOD = 0.1  # seconds over which steps are counted, to see how far ahead to start
_MAX_SCANS = 200  # for a client's open step, since one scan can miss a brief one
_MIN_NOTICE = 2  # steps: the open one, and one in which the profiler warms up
_MAX_SPREAD = 100  # steps; processes that are further apart do not count the same steps
_END_TIMEOUT = 30.0  # seconds to wait for the other ranks, since stopping a profiler can be slow


class _Report(msgspec.Struct):
    """The args of a program's mark KERNELS_CAPTURED."""

    first_step: int | None = None
    steps: int = 0
    kernels: int = 0
    lost: int = 0
    paused_ms: float = 0
    problem: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


def able_to_capture(clients: list[Client]) -> list[Client]:
    """Of clients that take steps, returns those to ask. Raises Error if that is not one job."""
    if not (able := [client for client in clients if client.captures_kernels]):
        raise Error(
            f"{clients[0].process.title} (pid {clients[0].process.pid}) cannot capture kernels; "
            "start it with `profctl run --torch`, from this version of profd"
        )
    if len({(client.owner, client.process.job) for client in able}) > 1:
        raise Error("several jobs are taking steps; choose one with --job or --pid")
    return able


async def _step_numbers(clients: list[Client]) -> dict[Client, int]:
    """Returns the number of each client's open step, leaving out clients that have none."""
    numbers: dict[Client, int] = {}
    for _ in range(_MAX_SCANS):
        found = ((client, client.step_number()) for client in clients if client not in numbers)
        numbers |= {client: number for client, number in found if number is not None}
        if len(numbers) == len(clients):
            break
        await anyio.sleep(0.001)
    return numbers


async def _request_kernels(clients: list[Client], steps: int) -> list[Client]:
    """Asks the clients for the kernels of the same steps. Returns those that could be asked.

    The first step is far enough ahead that every client sees the request before it begins.
    """
    before = await _step_numbers(clients)
    await anyio.sleep(_RATE_PERIOD)
    now = await _step_numbers(list(before))
    firsts = {each: 2 * number - before[each] + _MIN_NOTICE for each, number in now.items()}
    latest = max(firsts.values(), default=0)
    for client, first in firsts.items():
        client.ask_for_kernels(latest if latest - first <= _MAX_SPREAD else first, steps)
    return list(firsts)


async def record_kernels(
    runner: RecorderRunner, recorder: Recorder, capture: Capture, clients: list[Client], steps: int
) -> tuple[list[Path], int]:
    """Records whole steps with their kernels into files of their own.

    Returns the files, and the number of steps that every client captured. The caller must withdraw
    the request afterwards.
    """

    def hold_at_start() -> None:
        for client in clients:
            client.capture_report = None
            client.hold_at((CAPTURING_KERNELS, KERNELS_CAPTURED))

    def rotate_and_hold_at_end(asked: list[Client]) -> list[Client]:
        """Starts new files, and returns the clients that have not refused.

        A client that has yet to reach its first mark is no longer held there.
        """
        recorder.take_files(capture)
        capturing = [client for client in asked if client.capture_report is None]
        recorder.hold_after(clients, None)
        for client in capturing:
            client.hold_at((KERNELS_CAPTURED,))
        return capturing

    await runner.call(hold_at_start)
    asked = await _request_kernels(clients, steps)
    await wait_until_held_or_done(runner, asked)
    capturing = await runner.call(rotate_and_hold_at_end, asked)
    await wait_until_held_or_done(runner, capturing, _END_TIMEOUT)
    paths = await runner.call(recorder.take_files, capture)
    return paths, min(_report_of(client).steps for client in clients)


def _report_of(client: Client) -> _Report:
    if client.capture_report is None:
        why = "it ended first" if client.ended_at else "it had not finished when the capture ended"
        return _Report(problem=f"{why}, so its kernels are not here")
    try:
        return msgspec.convert(client.capture_report, _Report)
    except msgspec.ValidationError as error:
        return _Report(problem=f"its report is unreadable: {error}")


def describe(client: Client) -> dict[str, Any]:
    """Returns a client's entry in the reply's `kernels`."""
    process = client.process
    about = {"pid": process.pid, "name": process.name, "rank": process.rank}
    return about | msgspec.structs.asdict(_report_of(client))
