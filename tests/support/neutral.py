"""Takes this machine's paths and name out of a trace that is to be stored in tests/data."""

import socket
import sys

from tests.support.paths import CHECKOUT


def without_this_machine(text, working_folder):
    replacements = {
        str(working_folder): "/run",
        sys.prefix: "/venv",
        sys.base_prefix: "/usr",
        str(CHECKOUT): "/src",
        f'"{socket.gethostname()}"': '"node"',
        f'Host {socket.gethostname()}"': 'Host node"',
    }
    for own, neutral in replacements.items():
        text = text.replace(own, neutral)
    return text
