"""Record an instant across the whole timeline.

example:
  profctl mark "checkpoint saved"
"""

import argparse
import os

from profd import control, identity, protocol
from profd.cli.terminal import note


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    name = os.fsencode(arguments.name).decode(errors="backslashreplace")
    with control.Daemon() as daemon:
        daemon.send(protocol.ProcessInfo(name="profctl", job=identity.job_of(os.environ)))
        daemon.send(protocol.Mark(name=name, scope="global"))
        if not daemon.ask(protocol.Status(), control.QUICK_TIMEOUT)["recording"]:
            note("the daemon is not recording, so the mark is not kept")
