"""What a server's stacks and requests look like, for building summaries and for diagnosis."""

import re
from functools import lru_cache

from profd.events import TrackKind
from profd.evidence import REQUEST, STREAMED
from profd.stacks import Frame, Stack
from profd.summaries.names import is_step_like

_LOOP_FILES = re.compile(r"/asyncio/(base_events|events|runners)\.py$|/integrations/event_loop/")
_RUNS_CALLBACKS = ("run_forever", "_run_once", "_run", "run")
# A stream lasts as long as its reader likes, and a health check does no work.
_UNTIMED = re.compile(
    rb'"%b":true|:"[^"{]*/_?(health(z|_?check)?|(live|ready)z?|(live|readi)ness|ping|metrics)/?"'
    % STREAMED.encode()
)
_MAX_CACHED_STACKS = 4096


def are_requests(name: str, track_kind: int) -> bool:
    """Whether the ranges of a main loop are a server's requests."""
    return not is_step_like(name) and (track_kind == TrackKind.TASK or REQUEST in name.lower())


def is_untimed(args: bytes) -> bool:
    """Whether a request with these args says nothing of how fast its server is."""
    return bool(_UNTIMED.search(args))


def _runs_callbacks(frame: Frame) -> bool:
    is_named_so = frame.function.rpartition(".")[2] in _RUNS_CALLBACKS
    return is_named_so and bool(_LOOP_FILES.search(frame.file))


@lru_cache(maxsize=_MAX_CACHED_STACKS)
def callback_in(stack: Stack) -> Stack | None:
    """Returns the frames that an event loop has called, or None if the loop is idle.

    A stack with no event loop is returned whole.
    """
    loops = [index for index, frame in enumerate(stack.frames) if _runs_callbacks(frame)]
    if not loops:
        return stack
    frames = stack.frames[loops[-1] + 1 :]
    lines = [each for each in frames if each.line is not None]
    is_heartbeat = any("/integrations/event_loop/" in each.file for each in lines)
    if not lines or is_heartbeat or lines[0].file_name == "selectors.py":
        return None
    return Stack(frames)
