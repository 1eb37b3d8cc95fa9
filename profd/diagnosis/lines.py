"""Picks the line of code to name: for one stack, or where bad stacks exceed good ones."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from profd.stacks import NOT_SAMPLED, TORN, Frame, Stack

_GENERATED = re.compile(r"torchinductor|/triton/cache/|/\.triton/|^<frozen |^<eval_with_key>")
# Functions of a library that only pass a call on.
_WRAPPER = re.compile(
    r"<locals>\.(\w*(wrap|decorat)\w*|inner\w*|_fn|new_func)$|_call_impl|_forward_unimplemented"
)
_MAX_SOURCE_LENGTH = 100  # characters of a line
_MIN_CALLEE_SHARE = 0.5  # of a caller's extra time, for one callee to be named instead
_NEW_FACTOR = 3  # a frame is new in the bad stacks if they have this many times as much of it


def _is_boilerplate(frame: Frame) -> bool:
    """Whether it is never worth naming: a wrapper, profd's own, or generated code."""
    if frame.is_in_integration or frame.file_name == "contextlib.py":
        return True
    is_wrapper = frame.is_in_library and _WRAPPER.search(frame.function)
    return bool(is_wrapper or _GENERATED.search(frame.file))


def is_own(frame: Frame) -> bool:
    """Whether it is a line of the user's, and not of an installed package."""
    return frame.line is not None and not (frame.is_in_library or _is_boilerplate(frame))


def is_workers_start(frame: Frame) -> bool:
    return frame.function.endswith("_bootstrap") and "/multiprocessing/" in frame.file


def lines_of(stack: Stack) -> list[Frame]:
    """Its Python frames that are worth naming, or if it has none, its innermost frame."""
    starts = (index for index, frame in enumerate(stack.frames) if is_workers_start(frame))
    frames = stack.frames[max(starts, default=0) :]  # a forked worker has its parent's too
    lines = [each for each in frames if each.line is not None and not _is_boilerplate(each)]
    return lines or list(stack.frames[-1:])


def at_line(frame: Frame) -> str:
    text = frame.text
    if len(text) > _MAX_SOURCE_LENGTH:
        text = text[:_MAX_SOURCE_LENGTH] + "…"
    return f"{frame}: {text}" if text else str(frame)


class Place(NamedTuple):
    """A line, with its callers."""

    frames: list[Frame]  # outermost first
    stack: Stack  # a whole stack that begins with them
    first_new: int = 0  # the outermost of `frames` that good stacks lack, if any
    is_new: bool = False  # good stacks have little or none of this line

    @classmethod
    def of(cls, stack: Stack) -> "Place":
        return cls(lines_of(stack), stack)

    @property
    def _own(self) -> int | None:
        return max((index for index, each in enumerate(self.frames) if is_own(each)), default=None)

    @property
    def lead(self) -> int:
        """The index of the frame to name.

        It is the user's innermost line, unless only a library's tells the bad stacks apart.
        """
        if (own := self._own) is None:
            return self.first_new or len(self.frames) - 1
        return self.first_new if self.first_new > own + 1 else own

    @property
    def function(self) -> str:
        return self.frames[self.lead].function

    def __str__(self) -> str:
        frames, own, lead, last = self.frames, self._own, self.lead, len(self.frames) - 1
        called = (frames[index] for index in sorted({lead + 1, last}) if lead < index <= last)
        text = at_line(frames[lead])
        text += "".join(f", in {each.function} ({each.file_name})" for each in called)
        return text if own in (lead, None) else f"{text}, under {at_line(frames[own or 0])}"


def evidence_of(stack: Stack | None) -> list[str] | None:
    return list(map(str, stack.frames)) if stack else None


@dataclass
class _Node:
    """In a tree of calls, whose levels are functions and their lines in turn."""

    depth: int  # the index of its frame
    bad: float = 0
    good: float = 0
    heaviest: tuple[float, Stack | None] = 0, None  # of the bad stacks
    parent: "_Node | None" = None
    children: dict[object, "_Node"] = field(default_factory=dict)

    @property
    def excess(self) -> float:
        return self.bad - self.good

    def path_of(self, stack: Stack) -> Iterator["_Node"]:
        """Yields the stack's nodes. Lines match by their text, which an edit elsewhere keeps."""
        node = self
        for depth, frame in enumerate(lines_of(stack)):
            text = frame.source.line(frame.line) if frame.source and frame.line else frame.line
            for key in frame.function, text:
                if key not in node.children:
                    node.children[key] = _Node(depth, parent=node)
                yield (node := node.children[key])


def dominant_line(
    bad: Mapping[Stack, float], good: Mapping[Stack, float] = {}
) -> tuple[Place, float] | None:
    """Returns the line with the most time in `bad` beyond `good`, or None if none has more.

    Also returns the extra time of that line's function.
    """
    root, nodes = _Node(-1), {}
    for stack, weight in good.items():
        for node in root.path_of(stack):
            node.good += weight
    for stack, weight in bad.items():
        if stack.frames[0] not in (NOT_SAMPLED, TORN):
            for node in root.path_of(stack):
                nodes[id(node)] = node
                node.bad += weight
                if weight > node.heaviest[0]:
                    node.heaviest = weight, stack
    if (max_excess := max((node.excess for node in nodes.values()), default=0)) <= 0:
        return None
    # The error of a sampled time grows with its root, so this picks the surest of the large ones.
    large = (node for node in nodes.values() if node.excess >= _MIN_CALLEE_SHARE * max_excess)
    node = surest = max(large, key=lambda each: each.excess / math.sqrt(each.bad + each.good))
    while node.children:
        child = max(node.children.values(), key=lambda each: each.excess)
        is_its_line = child.depth == node.depth
        if child.bad and (is_its_line or child.excess >= _MIN_CALLEE_SHARE * surest.excess):
            node = child
        else:
            break
    place = _place_of(node, is_compared=bool(good))
    function = next(each for each in root.path_of(place.stack) if each.depth == place.lead)
    return place, min(function.excess, surest.excess)


def _place_of(node: _Node, is_compared: bool) -> Place:
    stack, first_new = node.heaviest[1], 0
    assert stack
    is_new = is_compared and node.bad > _NEW_FACTOR * node.good
    caller: _Node | None = node
    while is_compared and caller and caller.bad > _NEW_FACTOR * caller.good:
        if caller.parent and caller.parent.depth < caller.depth:  # it is a function's node
            first_new = caller.depth
        caller = caller.parent
    return Place(lines_of(stack)[: node.depth + 1], stack, first_new, is_new)
