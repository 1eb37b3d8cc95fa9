"""Install and start the systemd units for this copy of profd. Run it again after an upgrade.

examples:
  sudo /opt/profd/bin/profctl install-service
  profctl install-service --user
"""

import argparse

from profd import config, control, protocol
from profd.launch.service import Installer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--user", action="store_true", help="a service of your own, with no root")


def run(arguments: argparse.Namespace) -> None:
    socket = Installer(not arguments.user, print).install()
    with control.Daemon(socket) as daemon:
        status = daemon.ask(protocol.Status())
    print(f"profd is running at {socket}, and writes to {status['traces']['folder']}")
    if socket != config.defaults(not arguments.user).socket:
        print(f"Programs and profctl need PROFD_SOCKET={socket} to find it")
    if arguments.user:
        print("To keep it running after you log out: loginctl enable-linger")
    else:
        print("To let someone control it and read all traces: usermod -aG profd NAME")
