"""Start recording.

With --duration, record that much, print its file, and leave recording as it was before.

example:
  profctl start --duration 30s
"""

import argparse

from profd import control, protocol, units
from profd.cli.terminal import note
from profd.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--duration", metavar="D", help="such as 500ms, 30s or 5m")


def run(arguments: argparse.Namespace) -> None:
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
        timeout = min(seconds + control.WRITING_TIMEOUT, 1e9)
        print(*daemon.ask(protocol.Start(duration=seconds), timeout)["paths"], sep="\n")
