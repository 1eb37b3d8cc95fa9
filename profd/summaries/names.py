"""The name of a range, and what it says of the range: a step, a wait, or work on a GPU.

docs/advice.md lists the names that are recognized.
"""

import re
from enum import IntFlag, auto
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from profd.events import STEP
from profd.evidence import CHECKPOINT, COMPILE, EVALUATION, REQUEST
from profd.gpu_names import (
    CUDA_CALLS,
    GPU_TIME,
    ON_A_STREAM,
    PROFILER_STEP,
    WAIT_FOR_COMMUNICATION,
    WAIT_FOR_CPU,
    Work,
)
from profd.summaries.tables import UNKNOWN, Integers

STEPS = "step"  # the name of the loop that ranges of the category `step` make up
COMMUNICATION = "communication"  # a category

_STEP_LIKE = re.compile(
    r"((train(ing)?|profiler)[ _]?)?(step|iter|iteration|batch)(?=[\W_\d]*$)", re.I
)
_DATA = re.compile(
    r"((wait(ing)?|get|load(ing)?|fetch|read)[ _]?)?(for[ _])?(next[ _]?)?"
    r"(?<=.)(data|batch|input|sample)(e?s)?|data([ _]?(load\w*|wait|fetch))?|.*dataloader.*",
    re.I,
)
_COLLECTIVE = re.compile(
    r".*(all_?(reduce|gather|to_?all)|reduce_?scatter).*|barrier|broadcast|(nccl|gloo:).*", re.I
)
_EVALUATION = re.compile(
    r"(run[ _])?(eval|evaluate|evaluation|validate|validation)([ _](loop|epoch|step))?", re.I
)
_CHECKPOINT = re.compile(r"(sav(e|ing)[ _])?(checkpoint(ing)?|ckpt)|save[ _](model|state)", re.I)
_IDLE = re.compile(r"(wait(ing)?|idle|poll|listen|sleep)(?![a-z])", re.I)
_DECORATION = "# "  # users of torch.profiler write names such as "## forward ##"
_MAX_CACHED_NAMES = 8192


class Name(NamedTuple):
    name: str
    category: str
    domain: str = ""
    op: str = ""

    @property
    def work(self) -> Work:
        return Work.of(self.category)

    def __str__(self) -> str:
        return f"{self.domain}: {self.name}" if self.domain else self.name


Scope = tuple[Name, ...]  # a name within the ranges around it, from the outermost inwards
OTHER_NAMES = Name("(other names)", "")


@lru_cache(maxsize=_MAX_CACHED_NAMES)
def name_id(name: Name) -> int:
    """A hash, so that the rows of different summaries add up with no renumbering."""
    digest = blake2b("\0".join(name).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def scope_ids(parents: Integers, name_ids: Integers) -> Integers:
    """The same for scopes: a hash of each one's parent and name."""
    mixed = (parents.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) ^ name_ids.view(np.uint64)
    ids: Integers = (mixed ^ (mixed >> np.uint64(29))).view(np.int64)
    return ids


def is_step_like(name: str) -> bool:
    return bool(_STEP_LIKE.match(name))


def loop_name(name: Name) -> str:
    """The name without a step's number, as in `step 12` and `ProfilerStep#3`."""
    match = _STEP_LIKE.match(name.name)
    return STEPS if name.category == "step" else match[0] if match else name.name


def unnumbered(scope: Scope) -> Scope:
    """Gives torch.profiler's numbered steps one name, so that their scopes add up."""
    return tuple(
        Name(*STEP) if each.category == "step" and each.name.startswith(PROFILER_STEP) else each
        for each in scope
    )


def step_number_in(name: str) -> int:
    match = is_step_like(name) and re.fullmatch(r"[^0-9]*([0-9]{1,15})", name)
    return int(match[1]) if match else UNKNOWN


def is_idle(name: Name) -> bool:
    """Whether it says that it waits, and not for the job's own data or ranks."""
    return bool(_IDLE.match(name.name)) and not is_data(name) and not is_communication(name)


def is_data(name: Name) -> bool:
    return name.category == "data" or (
        name.work is not Work.GPU and bool(_DATA.fullmatch(name.name.strip(_DECORATION)))
    )


def is_communication(name: Name) -> bool:
    is_named_so = name.work is not Work.GPU and bool(_COLLECTIVE.fullmatch(name.name))
    return name.category == COMMUNICATION or name.work is Work.LAUNCH or is_named_so


class Role(IntFlag):
    """What the builder needs to know of a name, as bits, so that it can test a whole column."""

    STEP = auto()
    NAMED_STEP = auto()
    DATA = auto()
    SAYS_WAIT = auto()
    IDLE = auto()
    COMMUNICATION = auto()
    NUMBERED_CALL = auto()  # its args may give its place in a sequence of collectives
    NCCL_LAUNCH = auto()  # as the PyTorch integration records one, or NCCL itself through NVTX
    FORWARD = auto()
    BACKWARD = auto()  # a whole backward pass
    LAYER_BACKWARD = auto()
    OPTIMIZER = auto()
    GC = auto()
    COMPILE = auto()
    EVALUATION = auto()
    CHECKPOINT = auto()
    TORCH_PROFILER_OP = auto()
    ON_GPU = auto()  # timed by CUDA events
    GPU_STEP = auto()
    GPU_BACKWARD = auto()
    GPU_DRY = auto()
    GPU_WAIT_FOR_RANKS = auto()
    REQUEST = auto()
    ON_A_STREAM = auto()  # a kernel, a copy or the like, as the GPU itself recorded it
    CUDA_CALL = auto()

    NOT_TRAINING = COMPILE | EVALUATION | CHECKPOINT


_ROLES_ON_GPU = {
    "step": Role.GPU_STEP,
    "backward": Role.GPU_BACKWARD,
    WAIT_FOR_CPU: Role.GPU_DRY,
    WAIT_FOR_COMMUNICATION: Role.GPU_WAIT_FOR_RANKS,
}


@lru_cache(maxsize=_MAX_CACHED_NAMES)
def roles_of(name: Name) -> int:
    if name.category in ON_A_STREAM:
        return int(Role.ON_A_STREAM)
    if name.category in CUDA_CALLS:
        return int(Role.CUDA_CALL)
    if name.category == GPU_TIME:
        return int(Role.ON_GPU | _ROLES_ON_GPU.get(name.name, 0))
    is_layer_backward = name.op.endswith(".backward")
    is_launch = name.work is Work.LAUNCH
    words = re.sub(r"[_.]", " ", name.name.lower().strip(_DECORATION))
    is_optimizer = name.category == "optimizer" or name.name.startswith("Optimizer.step#")
    is_forward = name.category in ("operator", "compiled") or words == "forward"
    tests = (
        (Role.STEP, name.category == "step"),
        (Role.NAMED_STEP, is_step_like(name.name)),
        (Role.DATA, is_data(name)),
        (Role.SAYS_WAIT, "wait" in name.name),
        (Role.IDLE, is_idle(name)),
        (Role.COMMUNICATION, is_communication(name)),
        (Role.NUMBERED_CALL, name.category == COMMUNICATION or is_launch),
        (Role.NCCL_LAUNCH, name.domain == "NCCL" or is_launch),
        (Role.FORWARD, is_forward and not is_layer_backward),
        (Role.BACKWARD, words == "backward"),
        (Role.LAYER_BACKWARD, is_layer_backward),
        (Role.OPTIMIZER, is_optimizer or words in ("optimizer", "optimizer step")),
        (Role.GC, name.category == "gc"),
        (Role.COMPILE, name.category == COMPILE),
        (Role.EVALUATION, name.category == EVALUATION or bool(_EVALUATION.fullmatch(name.name))),
        (Role.CHECKPOINT, name.category == CHECKPOINT or bool(_CHECKPOINT.fullmatch(name.name))),
        (Role.TORCH_PROFILER_OP, name.category == "cpu_op"),
        (Role.REQUEST, name.name == REQUEST),
    )
    return sum(role for role, applies in tests if applies)
