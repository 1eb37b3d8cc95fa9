"""Show the daemon's settings, or change them until it restarts.

examples:
  profctl config dump_period=10s compress=false
  profctl config --job 4711 profile_memory=false
"""

import argparse
import json

from profd import config, control, protocol


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("assignments", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--pid", type=int, help="the per-program settings of this client")
    parser.add_argument("--job", help="the per-program settings of this job's clients")


def run(arguments: argparse.Namespace) -> None:
    values = config.parse_assignments(arguments.assignments)
    changed = config.parse(values)
    request = protocol.Configure(settings=dict(values), pid=arguments.pid, job=arguments.job)
    with control.Daemon() as daemon:
        settings = daemon.ask(request)["settings"]
    for name in changed or settings:
        print(f"{name} = {json.dumps(settings[name], ensure_ascii=False)}")
