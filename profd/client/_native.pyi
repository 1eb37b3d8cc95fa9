"""The Python binding of the recording core. It is built from native/."""

from asyncio import Task
from collections.abc import Awaitable, Callable, Mapping
from types import FrameType, TracebackType
from typing import Any, SupportsFloat, TypeAlias, TypedDict, TypeVar, final
from weakref import ref

from typing_extensions import Self, Unpack

_F = TypeVar("_F", bound=Callable[..., Any])
_Keys: TypeAlias = str | int | list[Any] | tuple[str | int, ...] | None

class _MarkOptions(TypedDict, total=False):
    domain: str | None
    category: str | None
    color: int | str | None
    args: Mapping[str, object] | None

class _RangeOptions(_MarkOptions, total=False):
    flow_out: _Keys
    flow_in: _Keys
    traceback: bool
    gpu: bool

@final
class range:
    def __new__(cls, name: str | None = None, **options: Unpack[_RangeOptions]) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    def __aenter__(self) -> Awaitable[Self]: ...
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> Awaitable[None]: ...
    def __call__(self, function: _F, /) -> _F: ...
    def set(self, **args: object) -> None: ...
    def _around_next(self) -> Self:
        """From now on, StopIteration does not count as this range's failure."""

    def _start(self) -> Self:
        """Like `__enter__`, but does not promise other profilers that the range will nest."""

    def _copy(self, default_name: str = ..., own_track: bool = ..., code: object = ..., /) -> Self:
        """Returns a copy that has not been entered. If `code` is given, it is the call site."""

def op(name: str | None = None, **options: Unpack[_RangeOptions]) -> range: ...
def push_range(name: str, **options: Unpack[_RangeOptions]) -> None: ...
def pop_range(domain: str | None = None) -> None: ...
def start_range(name: str, **options: Unpack[_RangeOptions]) -> int: ...
def end_range(handle: int) -> None: ...
def mark(name: str, **options: Unpack[_MarkOptions]) -> None: ...
def mark_in_scope(scope: str, name: str, /, **options: Unpack[_MarkOptions]) -> None: ...
def set_mirror(mirror: object, /) -> None: ...
def counter(
    name: str, value: SupportsFloat, *, domain: str | None = None, category: str | None = None
) -> None: ...
def step(
    *,
    samples: SupportsFloat | None = None,
    tokens: SupportsFloat | None = None,
    flops: SupportsFloat | None = None,
) -> None: ...
def pause() -> None: ...
def resume() -> None: ...
def task_hints() -> dict[str, int]:
    """Returns what a sampler needs to find a thread's running task. See native/task_hints.h."""

def hand_over() -> None:
    """Tries to connect to the daemon now, if this process has recorded or connected before."""

# The rest is for profd.integrations. Times are monotonic ns.

def settings() -> int:
    """The bits of the daemon's settings for this process, or 0 until a daemon has set them."""

def capture_request() -> int:
    """The daemon's request for kernels, or 0. clients/c/core.h says what its bits hold."""

def ring_use() -> float:
    """The share of the ring that the daemon has yet to read."""

def step_count() -> int:
    """How many steps have begun."""

def end_step(keep: bool, /) -> None:
    """Ends the open step without beginning another. It is recorded only if `keep` is true."""

def set_step_callback(callback: Callable[[], None], /) -> None:
    """Sets the one function to call after each step has begun."""

def named_op(
    name: str, type: str, args: Mapping[str, object] | None, code: object, domain: str = ..., /
) -> range:
    """As `op`, but `name` is unique already. If `code` is a code object, it is the call site."""

def backdate(handle: int, start: int, /) -> None:
    """Moves the start of an open range from `start_range` back to a time that has passed."""

def end_range_at(handle: int, args: Mapping[str, object], at: int, failed: bool = ..., /) -> None:
    """As `end_range`, but adds `args`, and ends it at a time that has passed (0 means now)."""

def name_track(tid: int, name: str, /) -> None:
    """Names a track that is drawn as a thread, such as a GPU stream's."""

def record_range(
    tid: int,
    start: int,
    end: int,
    depth: int,
    name: str,
    category: str,
    args: Mapping[str, object],
    flow_out: str | None,
    flow_in: str | None,
    failed: bool = ...,
    /,
) -> None:
    """Records a finished range on any thread or track. With a negative depth it need not nest."""

def count_lost_gpu_time() -> None:
    """Counts a range whose time on the GPU could not be read."""

def gc_callback(phase: str, info: dict[str, int], /) -> None:
    """Records garbage collections as ranges, once it is added to `gc.callbacks`."""

def tasks_to_look_at() -> list[ref[Task[Any]]]:
    """Of this thread's tasks that have a range open, the few that were seen longest ago."""

def mark_await(task: Task[Any], frames: list[FrameType], now: int, /) -> None:
    """Records where one of those waits, outermost frame first, unless a recent mark says so."""

def callback_count() -> int:
    """A number that grows by one with each callback that this thread's event loop runs."""
