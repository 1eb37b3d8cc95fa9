"""The `profd` command: parses its flags, sets up the process, and runs the Service."""

import argparse
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path

import anyio

from profd import config
from profd.daemon.recording import heap
from profd.daemon.server.listener import listening, refuse_waiting
from profd.daemon.service import CONTROL_SIGNALS, Service
from profd.daemon.settings import Settings
from profd.daemon.systemd import LogFormat, Systemd
from profd.errors import Error, UsageError

log = logging.getLogger(__name__)

_MAX_DESCRIPTORS = 1 << 16
# The recorder thread can wait this many seconds for the GIL after each call to NumPy.
_GIL_SWITCH_INTERVAL = 0.0005


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="profd",
        description="Run the flight recorder in the foreground. Flags override PROFD_ variables, "
        "which override the settings file.",
        epilog="example: profd --dump-period 10s --output-dir ~/traces",
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="The settings file")
    parser.set_defaults(system=os.geteuid() == 0)
    who = parser.add_mutually_exclusive_group()
    who.add_argument(
        "--system",
        action="store_true",
        default=argparse.SUPPRESS,
        help="Serve every user (root's default)",
    )
    who.add_argument(
        "--user",
        action="store_false",
        dest="system",
        default=argparse.SUPPRESS,
        help="Serve only this user",
    )
    # For `profctl run`, which waits for a line on stdout, and stops it through stdin.
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    settings = parser.add_argument_group("settings")
    for name, setting in config.SETTINGS.items():
        flag = name.replace("_", "-")
        aliases = [
            f"--{old.replace('_', '-')}" for old, new in config.ALIASES.items() if new == name
        ]
        if setting.kind is config.BOOLEAN:
            settings.add_argument(
                f"--{flag}",
                *aliases,
                dest=name,
                nargs="?",
                const="true",
                metavar="BOOL",
                help=setting.meaning,
            )
            settings.add_argument(
                f"--no-{flag}",
                dest=name,
                action="store_const",
                const="false",
                help=argparse.SUPPRESS,
            )
        else:
            settings.add_argument(f"--{flag}", dest=name, metavar="VALUE", help=setting.meaning)
    return parser


def _config_sources(arguments: argparse.Namespace, unknown: list[str]) -> config.Sources:
    given = {n: v for n in config.SETTINGS if (v := getattr(arguments, n)) is not None}
    if unknown:
        word = unknown[0]
        config.parse({word.lstrip("-").partition("=")[0]: ""}, word)  # suggests a similar name
        raise UsageError(f"unexpected {word!r}; a flag is written like --dump-period 10s")
    file = arguments.config and arguments.config.expanduser().absolute()
    return config.Sources(arguments.system, file, config.parse(given))


def _raise_descriptor_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_DESCRIPTORS), hard_limit))


async def _run(
    settings: Settings, systemd: Systemd, listener: socket.socket, private: bool
) -> None:
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            service = Service(settings, systemd, listener, tasks, private)
        except Error as error:
            failure = error  # raising it here would wrap it in an ExceptionGroup
            tasks.cancel_scope.cancel()
        else:
            await service.run()
    if failure:
        raise failure


def _serve(sources: config.Sources, private: bool) -> None:
    systemd = Systemd()
    if systemd.listener:
        sources = replace(
            sources, flags={**sources.flags, "socket": Path(systemd.listener.getsockname())}
        )
    try:
        settings = Settings(sources)
    except Error as error:
        if systemd.listener:
            refuse_waiting(systemd.listener, f"the daemon cannot start: {error}")
        raise
    if file := sources.file():
        log.info("read settings from %s", file)
    else:
        log.info("using the default settings: there is no %s", config.default_file(sources.system))
    path = settings.current.socket
    with systemd.listener or listening(path, sources.system) as listener:
        anyio.run(_run, settings, systemd, listener, private, backend_options={"use_uvloop": True})
    if private:  # `profctl run` cannot remove the socket's folder if it was killed
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def main() -> None:
    arguments, unknown = _parser().parse_known_args()
    level = logging.WARNING if arguments.private else logging.INFO
    logging.basicConfig(level=level)
    logging.root.handlers[0].setFormatter(LogFormat())
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
    # Clients can connect before the service runs, so a signal to stop must wait until then. A
    # private daemon takes no signals at all: a scheduler sends the job's to every process.
    blocked = signal.valid_signals() - {signal.SIGCHLD} if arguments.private else CONTROL_SIGNALS
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    _raise_descriptor_limit()
    heap.keep_freed_memory()
    gc.freeze()  # the modules' objects, which every full collection would otherwise search
    try:
        _serve(_config_sources(arguments, unknown), arguments.private)
    except Error as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    logging.shutdown()
    os._exit(0)  # a normal exit would wait for any thread stuck reading a client's memory


if __name__ == "__main__":
    main()
