"""Stop recording, finish the current files, and print their paths.

example:
  profctl stop
"""

import argparse

from profd import control, protocol
from profd.cli.terminal import note


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    with control.Daemon() as daemon:
        for path in daemon.ask(protocol.Stop())["paths"]:
            print(path)
    note("stopped recording")
