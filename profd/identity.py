"""What a process is called, and which job and rank it is, from its command and environment.

clients/c/describe.c lists the variables that a program hands over.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
    "JOB_COMPLETION_INDEX",
)
JOB_VARIABLES = (
    "PROFD_JOB",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
)

# What controllers add to a pod's name: a role and an index, an index, or random letters.
_POD_SUFFIX = re.compile(
    r"-(?:master|worker|launcher|chief|node)(?:-\d+)*$"
    r"|(?:-\d+|-[b-df-hj-np-tv-z24-9]{6,10})?-[b-df-hj-np-tv-z24-9]{5}$"
    r"|-\d+$"
)
_INTERPRETER = re.compile(r"(python|perl)[\d.]*")


def rank_of(environment: Mapping[str, str]) -> int | None:
    values = (environment.get(name, "").strip() for name in RANK_VARIABLES)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,9}", value)), None)


def job_of(environment: Mapping[str, str]) -> str | None:
    for name in JOB_VARIABLES:
        if environment.get(name, "") not in ("", "none"):  # torchrun's word for no id
            return environment[name]
    if "KUBERNETES_SERVICE_HOST" in environment:
        return _POD_SUFFIX.sub("", environment.get("HOSTNAME", "")) or None
    return None


def name_of(command: Sequence[str]) -> str:
    """The program's name; for an interpreter, that of its script or module."""
    program = PurePath(command[0]).name if command else ""
    if not _INTERPRETER.fullmatch(program):
        return program or "unknown"
    arguments = iter(command[1:])
    for argument in arguments:
        if argument in ("-c", "-e"):
            is_worker = "from multiprocessing" in next(arguments, "")
            return "multiprocessing" if is_worker else program
        if argument == "-m":
            return next(arguments, program)
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif not argument.startswith("-"):
            return PurePath(argument).name
    return program
