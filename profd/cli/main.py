"""profctl's entry point: runs the command, and turns an Error into one line and an exit code."""

import argparse
import atexit
import difflib
import gc
import logging
import os
import shlex
import sys
from importlib import import_module

from profd.cli import ONE_BLAS_THREAD
from profd.cli.terminal import note
from profd.errors import Error, NoDaemonError

_MAX_SOCKETS_SUGGESTED = 5
_GC_THRESHOLD = 50_000  # new objects between collections; at the default, imports cause hundreds

# Each command's line in the overview.
COMMANDS = {
    "run": "Record a command and its children",
    "status": "Show the daemon, its clients and their open ranges, GPUs and losses",
    "top": "Watch GPUs, steps and ranges, live",
    "stacks": "Show where every thread of every client is now",
    "start": "Start recording, or record for a set time",
    "stop": "Stop recording, and finish the current files",
    "dump": "Finish the current files, and print their paths",
    "mark": "Record an instant",
    "config": "Show or change settings",
    "list": "List the jobs in the traces",
    "stats": "Add up the time by name, operator, scope, line of code, rank or step",
    "advise": "Say why a job was slow, hung or died",
    "diff": "Show what got slower or faster between two recordings",
    "sql": "Query the traces",
    "report": "Write one HTML page of findings, plots, layers and code",
    "view": "Open the traces in Perfetto",
    "export": "Join a job or a time window into one file",
    "locate": "Print the paths and flags that C, NVTX and Perl programs need",
    "doctor": "Check what works on this host, and how to fix the rest",
    "install-service": "Install and start the systemd units",
}


def _overview() -> str:
    commands = "\n".join(f"  {name:<17}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: profctl COMMAND [OPTIONS]\n\nControl profd, the flight recorder for GPU hosts, "
        f"and read its traces.\n\ncommands:\n{commands}\n\n"
        "example:\n  profctl run -- python train.py\n\n`profctl COMMAND --help` says more."
    )


def parser_of(name: str) -> argparse.ArgumentParser:
    """Imports a command's module, and returns its parser."""
    module = import_module(f"profd.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        prog=f"profctl {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.configure(parser)
    parser.set_defaults(run=module.run)
    return parser


def parse(name: str, words: list[str]) -> argparse.Namespace:
    parser = parser_of(name)
    return parser.parse_args(words) if name == "run" else parser.parse_intermixed_args(words)


def _point_to_private_daemons(command: str) -> None:
    from profd.launch.private_daemon import own_private_sockets

    for socket in own_private_sockets()[:_MAX_SOCKETS_SUGGESTED]:
        note(f"a `profctl run` of yours has its own; try: PROFD_SOCKET={socket} profctl {command}")


def _set_up_warnings() -> None:
    """Prints each warning only once, though a command may read a damaged file several times."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in seen
        seen.add(record.getMessage())
        return not is_repeat

    handler = logging.StreamHandler()
    handler.addFilter(is_new)
    logging.basicConfig(format="profctl: %(message)s", handlers=[handler])


def main() -> None:
    name, *words = sys.argv[1:] or [""]
    _set_up_warnings()
    if name != "run":
        os.environ |= ONE_BLAS_THREAD
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # so that Python does not search every module for garbage at exit
    try:
        if name in COMMANDS:
            arguments = parse(name, words)
            arguments.run(arguments)
        elif name in ("-h", "--help", "help"):
            print(_overview())
        elif name == "--version":
            print(import_module("importlib.metadata").version("profd"))
        elif name:
            near = difflib.get_close_matches(name, COMMANDS, n=2, cutoff=0.8)
            near = near or difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0)
            nearest = " or ".join(map(repr, near))
            note(f"unknown command {name!r}; did you mean {nearest}? See `profctl --help`")
            sys.exit(2)
        else:
            print(_overview(), file=sys.stderr)
            sys.exit(2)
        sys.stdout.flush()
    except Error as error:
        note(str(error))
        if isinstance(error, NoDaemonError):
            _point_to_private_daemons(shlex.join([name, *words]))
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


if __name__ == "__main__":
    main()
