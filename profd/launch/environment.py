"""Builds the environment that makes a command and its children record under `profctl run`."""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

from profd import identity
from profd.client import _native
from profd.client.tools import OWN_NVTX_LIBRARY

# The installed package, even where a checkout's sources shadow it.
INSTALLED = Path(_native.__file__).parent.parent
CLIENT = INSTALLED / "client"  # also holds the C library, its header and the Perl module
NVTX_LIBRARY = CLIENT / OWN_NVTX_LIBRARY


def own_environment() -> dict[str, str]:
    """Returns the environment that this process was given. Python may have added LC_CTYPE since."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        given = Path("/proc/self/environ").read_bytes().split(b"\0")
        environment.pop("LC_CTYPE", None)
        for variable in given:
            if variable.startswith(b"LC_CTYPE="):
                environment["LC_CTYPE"] = os.fsdecode(variable.partition(b"=")[2])
    return environment


def choose_job(environment: Mapping[str, str]) -> str:
    """Returns the job id that the environment already has, or else a new one."""
    return identity.job_of(environment) or time.strftime("%m%d-%H%M%S-") + secrets.token_hex(2)


def variables_for(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the PROFD_ variables that give a program these settings."""
    return {f"PROFD_{name.upper()}": value for name, value in settings.items()}


def recording_environment(
    base: Mapping[str, str], socket: Path, job: str, torch: bool = False, asgi: bool = False
) -> dict[str, str]:
    """Returns `base` with what Python, Perl and NVTX programs need to record to `socket`.

    Python finds startup/sitecustomize.py through PYTHONPATH, and that reads the _PROFD_ variables.
    """
    startup = str(Path(__file__).with_name("startup"))
    others = base.get("PYTHONPATH", "").split(os.pathsep) if base.get("PYTHONPATH") else []
    return {
        **base,
        **({"_PROFD_TORCH": "1"} if torch else {}),
        **({"_PROFD_ASGI": "1"} if asgi else {}),
        "PROFD_SOCKET": str(socket.absolute()),
        "PROFD_JOB": job,
        "PYTHONPATH": os.pathsep.join([startup, *(entry for entry in others if entry != startup)]),
        "PERL5LIB": os.pathsep.join(filter(None, [base.get("PERL5LIB"), str(CLIENT / "perl")])),
        "_PROFD_LIBRARY": str(CLIENT / "libprofd.so.1"),
        "NVTX_INJECTION64_PATH": base.get("NVTX_INJECTION64_PATH") or str(NVTX_LIBRARY),
    }
