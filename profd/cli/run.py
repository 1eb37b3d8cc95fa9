"""Record a command and its children, under the running daemon or else a private one.

examples:
  profctl run --torch -- python train.py
  profctl run --asgi -- uvicorn app:app
  profctl run --set gpu_period=50ms -o '{job}-{host}.json.gz' -- torchrun train.py
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from profd import config, control, protocol
from profd.cli import ONE_BLAS_THREAD
from profd.cli.during_run import printing_notices
from profd.cli.terminal import note
from profd.client.tools import other_nvtx_tool
from profd.errors import Error, UnresponsiveDaemonError, UsageError
from profd.launch import child, signals
from profd.launch.environment import (
    choose_job,
    own_environment,
    recording_environment,
    variables_for,
)
from profd.launch.private_daemon import PrivateDaemon
from profd.units import about_duration


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "profctl run [--torch] [--asgi] [--set NAME=VALUE] [-o FILE] -- CMD..."
    parser.add_argument(
        "--torch", action="store_true", help="record PyTorch's layers, steps and communication too"
    )
    parser.add_argument(
        "--asgi", action="store_true", help="record each request of a uvicorn or Hypercorn server"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting; one that is not per program gets the command a private daemon",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also export the job; may hold {host} and {job}"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="CMD", help="the command and its arguments"
    )


def _split_settings(assignments: list[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """Splits --set into variables for the program, and settings for a private daemon."""
    given = {config.canonical_name(k): v for k, v in config.parse_assignments(assignments).items()}
    parsed = config.parse(
        {k: v for k, v in given.items() if k not in config.ENVIRONMENT_ONLY}, "--set"
    )
    for_daemon = {
        name: value for name, value in parsed.items() if not config.SETTINGS[name].per_program
    }
    for program in shlex.split(for_daemon.get("on_finding", ""))[:1]:
        if not shutil.which(program):
            raise UsageError(f"--set on_finding: {program} is not found, or is not executable")
    variables = variables_for({k: v for k, v in given.items() if k not in for_daemon})
    _, errors = config.read_environment(variables)
    if errors:
        raise UsageError(errors[0])
    _, warnings = config.read_environment(os.environ)
    for warning in warnings:
        note(f"ignoring {warning}")
    return variables, for_daemon


def _recording_daemon() -> tuple[Path | None, bool]:
    """Returns the socket of a daemon that is recording, if any, and whether it has a watcher."""
    try:
        with control.Daemon() as daemon:
            status = daemon.ask(protocol.Status(), control.PING_TIMEOUT)
    except Error:
        return None, False
    return daemon.path if status["recording"] else None, "findings" in status


def _output_path(template: str, job: str) -> Path:
    from profd.cli.export import check_output
    from profd.trace.folder import host_name

    named = template.replace("{host}", host_name()).replace("{job}", re.sub(r"[/\0]", "_", job))
    check_output(Path(named))
    return Path(named)


def _outcome(code: int, seconds: float) -> str:
    how = "finished" if code == 0 else f"exited with code {code}"
    if code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"{how} after {about_duration(seconds)}"


def _finish_recording(
    socket: Path,
    private: PrivateDaemon | None,
    job: str,
    code: int,
    began: int,
    output: Path | None,
) -> bool:
    """Finishes the trace, and sums it up. Returns whether that worked, and raises nothing."""
    try:
        if private and private.resume_if_stopped():
            note("the private daemon had been stopped, so samples and counters are missing there")
        signals.interrupt_on_request_to_end()
        try:
            os.environ |= ONE_BLAS_THREAD  # only now, so that the command does not inherit it
            from profd.cli import after_run  # it loads NumPy, which should not delay the command

            after_run.report(socket, private, job, code, began, output)
        finally:
            signals.ignore_requests_to_end()
        return True
    except UnresponsiveDaemonError as error:
        note(str(error))
        missing = f"the summary and {output} are" if output else "the summary is"
        if private:
            private.kill()
            note(f"the end of the trace is lost, and {missing} missing")
        else:
            note(f"the end of the trace is not written yet, and {missing} missing")
            note(f"once the daemon answers: profctl advise job:{shlex.quote(job)}")
    except Error as error:
        note(str(error))
    except KeyboardInterrupt:
        note(f"interrupted; for the summary: profctl advise job:{shlex.quote(job)}")
    return False


def run(arguments: argparse.Namespace) -> None:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError("give a command to run, as in: profctl run -- python train.py")
    variables, for_daemon = _split_settings(arguments.set)
    environment = own_environment() | variables
    job = choose_job(environment)
    if tool := other_nvtx_tool(environment.get("NVTX_INJECTION64_PATH")):
        note(f"NVTX ranges will go to {tool}, not to profd: NVTX_INJECTION64_PATH is set")
    output = _output_path(arguments.output, job) if arguments.output else None

    socket, has_watcher = (None, False) if for_daemon else _recording_daemon()
    private = None
    if not socket:
        try:
            private = PrivateDaemon(for_daemon)
        except UsageError:
            raise
        except (Error, OSError) as error:
            note(f"{error}; running the command without recording it")
            child.exit_like(child.run(command, environment))
        socket, has_watcher = private.socket, True

    with closing(private) if private else nullcontext():
        began = time.time_ns()
        began_monotonic = time.monotonic()
        environment = recording_environment(
            environment, socket, job, arguments.torch, arguments.asgi
        )
        with printing_notices(socket, job, began / 1e9, has_watcher, is_private=bool(private)):
            code = child.run(command, environment)
        note(f"job {job} {_outcome(code, time.monotonic() - began_monotonic)}")
        is_complete = _finish_recording(socket, private, job, code, began, output)
    if output and not is_complete and code == 0:
        code = 1  # the file that was asked for is missing
    child.exit_like(code)
