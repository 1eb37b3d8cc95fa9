"""Start recording.

With --duration or --steps, record that much, print its file, and leave recording as it was before.

examples:
  profctl start --duration 30s
  profctl start --steps 5 --job 4711
  profctl start --steps 5 --kernels
"""

import argparse
from typing import Any

from profd import control, protocol, units
from profd.cli.terminal import note
from profd.errors import Error, UsageError
from profd.text import count

_MAX_STEPS = 10**9
_NO_TIMEOUT = 1e9  # seconds; a socket refuses a timeout that is much longer
_LASTING_COST = (
    "The job will pause briefly, and if its launches limit it, it may stay 10 to 20% slower until "
    "it restarts, since PyTorch leaves CUPTI attached"
)


def configure(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--duration", metavar="D", help="such as 500ms, 30s or 5m")
    length.add_argument("--steps", type=int, metavar="N", help="whole steps, from the next")
    parser.add_argument(
        "--kernels",
        action="store_true",
        help="with --steps: also the GPU's kernels, of a job under --torch; can slow it for good",
    )
    parser.add_argument("--pid", type=int, help="count this client's steps")
    parser.add_argument("--job", help="count the steps of this job's clients")


def _record_steps(steps: int, pid: int | None, job: str | None) -> None:
    with control.Daemon() as daemon:
        note(f"waiting for {count(steps, 'step')}, from profd.step() or PyTorch's profile_api")
        reply = daemon.ask(protocol.Start(steps=steps, pid=pid, job=job), timeout=_NO_TIMEOUT)
    if "steps" not in reply:
        raise Error("this daemon is too old to count steps, and is now recording; restart it")
    print(*reply["paths"], sep="\n")
    if reply["steps"] < steps:
        raise Error(
            f"a client has only {count(reply['steps'], 'whole step')}: it or the recording ended, "
            "or it was too far behind another; --pid or --job chooses whose steps count"
        )


def _describe_capture(report: dict[str, Any]) -> str:
    who = report["name"] + ("" if report["rank"] is None else f" rank {report['rank']}")
    parts = []
    if report["steps"]:
        first, last = report["first_step"], report["first_step"] + report["steps"] - 1
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        parts.append(f"{report['kernels']:,} kernels and copies in {steps}")
    if report["paused_ms"]:
        parts.append(f"it paused for {units.about_duration(report['paused_ms'] / 1000)}")
    if report["lost"]:
        parts.append(f"{report['lost']:,} were lost")
    return f"{who} (pid {report['pid']}): {'; '.join(filter(None, [*parts, report['problem']]))}"


def _record_kernels(steps: int, pid: int | None, job: str | None) -> None:
    request = protocol.Start(steps=steps, pid=pid, job=job, kernels=True)
    with control.Daemon() as daemon:
        note(f"waiting for {count(steps, 'step')} with their kernels. {_LASTING_COST}")
        try:
            reply = daemon.ask(request, timeout=_NO_TIMEOUT)
        except KeyboardInterrupt:
            note("interrupted; the job stops capturing at its next step, and no file is printed")
            raise
    if "kernels" not in reply:
        raise Error("this daemon is too old to capture kernels; restart it")
    reports = sorted(reply["kernels"], key=lambda each: each["rank"] or 0)
    if has_kernels := any(each["kernels"] for each in reports):
        print(*reply["paths"], sep="\n", flush=True)
    for report in reports:
        note(_describe_capture(report))
    if not has_kernels:
        raise Error("no kernels were captured")
    if any(each["problem"] for each in reports):
        raise Error("the capture is incomplete")
    note("`profctl advise FILE`, and `profctl stats FILE --by gpu` or `--by kernel`, explain them")


def run(arguments: argparse.Namespace) -> None:
    if arguments.steps is not None:
        if not 1 <= arguments.steps <= _MAX_STEPS:
            raise UsageError(f"--steps {arguments.steps}: expected a number from 1")
        record = _record_kernels if arguments.kernels else _record_steps
        record(arguments.steps, arguments.pid, arguments.job)
        return
    if arguments.kernels:
        raise UsageError("--kernels captures whole steps; give --steps too, such as --steps 5")
    if (arguments.pid, arguments.job) != (None, None):
        raise UsageError("--pid and --job say whose steps to count; give --steps too")
    try:
        seconds = None if arguments.duration is None else units.parse_duration(arguments.duration)
    except ValueError as error:
        raise UsageError(f"--duration {arguments.duration!r}: {error}") from None
    with control.Daemon() as daemon:
        if seconds is None:
            daemon.ask(protocol.Start())
            note("recording")
            return
        note(f"recording for {units.format_duration(seconds)}")
        timeout = min(seconds + control.WRITING_TIMEOUT, _NO_TIMEOUT)
        print(*daemon.ask(protocol.Start(duration=seconds), timeout)["paths"], sep="\n")
