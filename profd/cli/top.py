"""Watch GPUs, clients, step rates, the hottest ranges and the oldest open ones. q ends it.

example:
  profctl top --job 4711
"""

import argparse
import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import textwrap
import time
import tty
from collections.abc import Iterator
from typing import Any

from profd import control, protocol
from profd.cli.status import GPU_HEADING, finding_lines, gpu_row
from profd.cli.terminal import table_lines, truncate
from profd.errors import Error
from profd.gpu_names import LAUNCH_TIME_NOTE
from profd.text import count, printable
from profd.units import about_duration, about_size

_PERIOD = 1.0  # seconds between updates
_HEIGHT_IN_A_PIPE = 60  # lines

_Json = dict[str, Any]
_Table = tuple[list[str], list[list[object]], range]  # heading, rows, and columns of figures


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="only this job's clients")


def _status(job: str | None) -> _Json:
    with control.Daemon() as daemon:
        status = daemon.ask(protocol.Status(activity=True), control.QUICK_TIMEOUT)
    status["clients"] = [each for each in status["clients"] if job in (None, each["job"])]
    findings = (each for each in status.get("findings", []) if each["active"])
    status["findings"] = [each for each in findings if job in (None, each["evidence"]["job"])]
    if any("activity" not in each for each in status["clients"]):
        raise Error(f"the daemon is profd {status['version']}, which has no live view: restart it")
    return status


def _client_row(client: _Json) -> list[object]:
    step, counters = client["activity"]["step_s"], client["counters"]
    return [
        client["pid"],
        client["rank"],
        f"{counters['cpu']:.0f}%" if "cpu" in counters else None,
        about_size(counters["rss"]) if "rss" in counters else None,
        step and f"{1 / step:.3g}",
        step and about_duration(step),
        client["job"],
        client["name"],
    ]


def _hottest_rows(clients: list[_Json]) -> list[list[object]]:
    found = [
        (each["total_s"] / window, each["count"] / window, each, client["pid"])
        for client in clients
        if (window := client["activity"]["window_s"])
        for each in client["activity"]["ranges"]
    ]
    return [
        [f"{busy:.0%}", f"{rate:,.1f}", about_duration(r["total_s"] / r["count"]), pid, r["name"]]
        for busy, rate, r, pid in sorted(found, key=lambda each: -each[0])
    ]


def _oldest_rows(clients: list[_Json]) -> list[list[object]]:
    found = [(r["age_s"], c["pid"], r["name"]) for c in clients for r in c["open_ranges"]]
    return [[about_duration(age), *rest] for age, *rest in sorted(found, reverse=True)]


def _screen(status: _Json, width: int | None, height: int) -> list[str]:
    clients = sorted(status["clients"], key=lambda client: not client["activity"]["step_s"])
    lost = sum(status["lost"].values())
    facts = [
        time.strftime("%H:%M:%S"),
        "recording" if status["recording"] else "not recording: `profctl start` starts it",
        count(len(clients), "client"),
        f"{lost:,} lost" if lost else "nothing lost",
        *([f"no GPUs: {status['gpu_problem']}"] if not status["gpus"] else []),
    ]
    heading = ["PID", "RANK", "CPU", "MEMORY", "STEPS/S", "STEP", "JOB", "CLIENT"]
    tables: list[_Table] = [
        (["FINDINGS"], [[line] for line in finding_lines(status)], range(0)),
        (GPU_HEADING, list(map(gpu_row, status["gpus"])), range(2, 6)),
        (heading, list(map(_client_row, clients)), range(6)),
        (["BUSY", "CALLS/S", "MEAN", "PID", "HOTTEST RANGES"], _hottest_rows(clients), range(4)),
        (["AGE", "PID", "OLDEST OPEN RANGES"], _oldest_rows(clients), range(2)),
    ]
    tables = [table for table in tables if table[1]]
    has_gpu_work = any(each["gpus"] and each["activity"]["ranges"] for each in clients)
    notes = ["", *textwrap.wrap(LAUNCH_TIME_NOTE, (width or 200) - 1)] if has_gpu_work else []
    # The short tables leave their share of the screen to the others.
    room = height - 1 - 2 * len(tables) - len(notes)
    shares = {}
    for done, index in enumerate(sorted(range(len(tables)), key=lambda n: len(tables[n][1]))):
        shares[index] = min(len(tables[index][1]), max(room // (len(tables) - done), 1))
        room -= shares[index]
    lines = [printable(", ".join(facts))]
    for index, (heading, rows, figures) in enumerate(tables):
        lines += ["", *table_lines(heading, rows[: shares[index]], width, figures)]
    return lines + notes


@contextlib.contextmanager
def _full_screen() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        print("\x1b[?1049h\x1b[?25l", end="")  # the alternate screen, with no cursor
        yield
    finally:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, settings)


def _watch(job: str | None) -> None:
    while True:
        width, height = shutil.get_terminal_size()
        try:
            lines = _screen(_status(job), width, height)
        except Error as error:  # it may be restarting
            lines = [printable(error)]
        text = "\x1b[K\n".join(truncate(line, width - 1) for line in lines[:height])
        print(f"\x1b[H{text}\x1b[J", end="", flush=True)
        is_typed = select.select([sys.stdin], [], [], _PERIOD)[0]
        if is_typed and os.read(sys.stdin.fileno(), 64).lower() in (b"q", b"\x1b", b""):
            return


def run(arguments: argparse.Namespace) -> None:
    _status(arguments.job)
    if sys.stdout.isatty() and sys.stdin.isatty():
        with contextlib.suppress(KeyboardInterrupt), _full_screen():
            _watch(arguments.job)
        return
    for _ in range(2):  # each request has the daemon collect activity for the next one
        time.sleep(_PERIOD)
        status = _status(arguments.job)
    print(*_screen(status, None, _HEIGHT_IN_A_PIPE), sep="\n")
