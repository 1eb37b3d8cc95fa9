"""Events in memory. Clients and sources produce batches of them, and the trace encoder takes those.

A batch holds its events as NumPy rows, so that the daemon handles a million a second without a
Python object for each. Times are ns of CLOCK_MONOTONIC.
"""

import signal
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from profd.stacks import Sample, Stack, ThreadState

# The host and each GPU appear in a trace as processes. Linux gives out no pid this large.
HOST_PID = 5_000_000
FIRST_GPU_PID = HOST_PID + 1


class Kind(IntEnum):
    RANGE = 0
    MARK = 1
    COUNTER = 2
    SAMPLE = 3
    EXIT = 4  # its process has ended. This goes in a file's manifest, and is not drawn


class TrackKind(IntEnum):
    """What an event is drawn on. The ranges of one thread, or of one task, always nest."""

    THREAD = 0
    TASK = 1  # an asyncio task
    OWN = 2  # a track for one range alone, since it may overlap others
    PROCESS = 3  # only for marks and counters
    GLOBAL = 4  # only for marks


class Ending(IntEnum):
    """Why a range stops where it does."""

    FINISHED = 0
    CONTINUES = 1  # a fragment of a range, or a counter's value repeated from an earlier file
    UNFINISHED = 2  # the range's process, thread or connection ended first
    FAILED = 3  # an exception ended the range


class Loss(Enum):
    """Each way of losing data. Users see the name, and the value as its explanation."""

    ring_full = "the program outran the daemon, or the daemon was away; raise PROFD_RING_SIZE"
    too_many_open = "the program had more ranges open at once than profd keeps"
    bad_call = (
        "a call made no sense, such as a pop with no push, or had a value that profd cannot use"
    )
    clipped = "a name, args, a stack or source were past their limit, and were cut or left out"
    gpu_time_unread = (
        "the GPU had not finished a timed range when the program ended, or was too far behind"
    )
    bad_frame = "a client sent a message that was wrong; its error reply says why"
    queue_full = "a client sent frames faster than they could be written"
    not_sent = "a client dropped frames rather than wait, as the daemon was away or slow"
    corrupt_ring = "a program overwrote its shared memory, and was cut off"
    ring_gone = "a program ended while the daemon was away, and its last events went with it"
    samples_full = "stacks were sampled faster than they could be written; lower sample_rate"
    bad_time = "an event's time was in the future, or its end came before its start"
    too_old = "events reached the daemon more than a week late"
    buffer_full = "older events made room for new ones; raise buffer_size"
    disk_full = "there was no room in output_dir; free some, or lower max_total_size"
    write_failed = "output_dir could not be written; the daemon's log says why"


class Process(msgspec.Struct, frozen=True, omit_defaults=True):
    """A process as a trace shows it: a program, or the stand-in for the host or a GPU."""

    pid: int
    name: str
    host: str
    command: str = ""
    job: str | None = None
    rank: int | None = None
    started: int | None = None  # in clock ticks after boot; tells apart processes with one pid
    uuid: str | None = None  # set if this is a GPU
    gpus: tuple[str, ...] = ()  # the UUIDs of the GPUs that a program uses
    parent: int | None = None  # the pid of its nearest ancestor that was recorded too
    versions: tuple[tuple[str, str], ...] = ()  # such as ("torch", "2.13.0"); a GPU has `driver`
    is_foreign: bool = False  # another tool recorded it, for a part of its life

    @property
    def title(self) -> str:
        return self.name if self.rank is None else f"{self.name} rank {self.rank}"

    @property
    def is_program(self) -> bool:
        return self.pid < HOST_PID or self.command != ""


def host_process(host: str) -> Process:
    return Process(HOST_PID, f"Host {host}", host)


class Vanished(Enum):
    """Why no daemon saw a process end."""

    REBOOT = "reboot"
    DAEMON_KILLED = "daemon_killed"  # while it was recording the process
    DAEMON_AWAY = "daemon_away"  # it had stopped, perhaps cleanly


# A process that ends by one of these signals was told to stop, and did not fail by itself.
ASKED_TO_END = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGPIPE)
# One that ends by one of these crashed.
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


class Exit(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a process ended. With no field set, nothing suggests that it ended badly."""

    code: int | None = None
    signal: int | None = None
    error: str | None = None  # the type of its uncaught exception
    is_abrupt: bool = False  # its status is not known, but it did not end in the usual way
    vanished: Vanished | None = None


class Label(NamedTuple):
    """What the events of one name have in common."""

    name: str
    category: str
    domain: str = ""
    color: int | None = None
    op: str = ""  # an operator's type
    unit: str = "value"  # a counter's


class Details(msgspec.Struct, frozen=True, gc=False):
    """What only some events have. A batch's events share equal details, as a rule."""

    args: bytes = b""  # members of a JSON object, each after a comma
    flow_out: tuple[str, ...] = ()
    flow_in: tuple[str, ...] = ()
    stack: Stack | None = None
    exit: Exit | None = None
    job: str | None = None  # if set, `exit` is that of this job's command under `profctl run`


NO_DETAILS = Details()
# The args that profd writes itself. A user's arg with one of these names is renamed.
RESERVED_ARGS = frozenset(
    {"id", "op", "color", "domain", "category"}
    | {"earlier", "continues", "unfinished", "flow_out", "flow_in"}
)
STACK_ARGS = frozenset(["stack_id", "traceback"])  # reserved only in an event that has a stack
STEP = "step", "step"  # the name and category of a step
UNCAUGHT_EXCEPTION = "uncaught exception", "exception"  # the name and category of that mark
WAITING = Label("waiting", "sample")  # a sample of a thread that was not ready to run
RUNNING = Label("running", "sample")
RUNNABLE = Label("runnable", "sample")  # it was ready to run, but had no core
SAMPLE_LABELS = WAITING, RUNNING, RUNNABLE  # by ThreadState
DEFAULT_CATEGORIES = {Kind.RANGE: "range", Kind.MARK: "mark", Kind.COUNTER: "counter"}

# One event of a batch. From `start` on it has the layout of a ring's record, so that a copy of the
# ring becomes rows without being copied again.
ROW = np.dtype(
    [
        ("details", "u4"),  # an index into Batch.details
        ("ending", "u4"),  # an Ending
        ("start", "i8"),
        ("end", "i8"),  # for a counter, the bits of its double; for a sample, its weight
        ("id", "i8"),
        ("label", "u4"),  # an index into Batch.labels
        ("tid", "u4"),
        ("task", "u4"),  # 0 outside an asyncio task
        ("kind", "u1"),  # a Kind
        ("track", "u1"),  # a TrackKind
        ("depth", "u2"),  # how many ranges were open around it
    ]
)
Rows = NDArray[np.void]
LINE_BYTES = 130  # about what a range takes in a trace, without its label and args


@dataclass(frozen=True)
class Batch:
    """Events of one process, with ranges in the order in which they ended. Indexing picks rows."""

    process: Process
    rows: Rows
    labels: list[Label]
    details: list[Details]
    threads: dict[int, str] = field(default_factory=dict)  # names, by thread id
    rotation_boundary: int = 0  # a range's time before this is in an earlier file
    lost: dict[str, int] = field(default_factory=dict)  # by cause, as its marks report it
    call_sites: dict[int, Stack] = field(default_factory=dict)  # by index into `labels`
    on_written: Callable[[float], None] | None = None  # gets the CPU seconds that writing it took

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | NDArray[Any]) -> "Batch":
        return replace(self, rows=self.rows[selection])

    def ends(self) -> NDArray[np.int64]:
        """When each event ended. For all but ranges, that is when it happened."""
        return np.where(self.rows["kind"], self.rows["start"], self.rows["end"])  # RANGE is 0

    def sizes(self) -> NDArray[np.int64]:
        """About how many bytes each event takes in a trace."""
        texts = [len(x.name) + len(x.category) + len(x.domain) + len(x.op) for x in self.labels]
        sizes: NDArray[np.int64] = np.array(texts, np.int64).take(self.rows["label"]) + LINE_BYTES
        sizes <<= self.rows["track"] != TrackKind.THREAD.value  # it takes two lines
        if len(self.details) > 1:
            extra = [
                len(x.args) + (16 * len(x.stack.frames) if x.stack else 0) for x in self.details
            ]
            sizes += np.fromiter(extra, np.int64, len(extra)).take(self.rows["details"])
        return sizes

    def samples(self) -> list[Sample]:
        """The samples in a batch that `batch_of_samples` made."""
        rows = self.rows[["start", "end", "tid", "task", "label", "details"]].tolist()
        states = {label: ThreadState(number) for number, label in enumerate(SAMPLE_LABELS)}
        return [
            Sample(at, weight, tid, task, states[self.labels[label]], stack)
            for at, weight, tid, task, label, details in rows
            if (stack := self.details[details].stack)
        ]

    def innermost_first(self) -> "Batch":
        """Sorts by end. Of ranges that end together, the innermost comes first."""
        return self[np.lexsort((self.rows["id"], -self.rows["start"], self.ends()))]

    def ended(self, at: int, ending: Ending) -> "Batch":
        """Returns the ranges that had begun by `at`, as if they had ended then."""
        begun = self[(self.rows["start"] <= at) & (self.rows["kind"] == Kind.RANGE)]
        begun.rows["end"] = at
        begun.rows["ending"] = ending
        return begun.innermost_first()


class Event(msgspec.Struct, gc=False):
    """One event as an object, for code that makes them one at a time. See ROW for the fields."""

    kind: Kind
    label: Label
    start: int
    end: int = 0
    track: TrackKind = TrackKind.PROCESS
    details: Details = NO_DETAILS
    id: int = 0
    tid: int = 0
    task: int = 0
    depth: int = 0


def counter_event(label: Label, at: int, value: float) -> Event:
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return Event(Kind.COUNTER, label, at, bits)


def mark_event(label: Label, at: int, args: dict[str, Any]) -> Event:
    return Event(Kind.MARK, label, at, details=Details(json_members(args)))


def exit_event(exit: Exit, at: int, job: str | None = None) -> Event:
    return Event(Kind.EXIT, Label("exit", "process"), at, details=Details(exit=exit, job=job))


def json_members(values: dict[str, Any]) -> bytes:
    """Encodes a dict as members of a JSON object, each after a comma, to be put in a line."""
    return b"," + msgspec.json.encode(values)[1:-1] if values else b""


def rename_args(args: dict[str, Any], reserved: frozenset[str]) -> dict[str, Any]:
    """Adds an underscore to each name that is reserved, so that `id` becomes `id_`."""
    if reserved.isdisjoint(args):
        return args
    return {f"{key}_" if key in reserved else key: value for key, value in args.items()}


def batch_of(process: Process, events: list[Event]) -> Batch:
    labels: dict[Label, int] = {}
    details = {NO_DETAILS: 0}
    rows = [
        (
            *(details.setdefault(e.details, len(details)), Ending.FINISHED, e.start, e.end, e.id),
            *(labels.setdefault(e.label, len(labels)), e.tid, e.task, e.kind, e.track, e.depth),
        )
        for e in events
    ]
    return Batch(process, np.array(rows, ROW), list(labels), list(details))


def batch_of_samples(process: Process, samples: list[Sample], threads: dict[int, str]) -> Batch:
    rows = np.zeros(len(samples), ROW)
    numbers: dict[Stack, int] = {}
    if samples:
        *columns, stacks = zip(*sorted(samples, key=lambda sample: sample.at), strict=True)
        rows["start"], rows["end"], rows["tid"], rows["task"], rows["label"] = columns
        rows["details"] = [numbers.setdefault(stack, len(numbers) + 1) for stack in stacks]
        rows["kind"], rows["track"] = Kind.SAMPLE, TrackKind.OWN
    details = [NO_DETAILS, *(Details(stack=stack) for stack in numbers)]
    return Batch(process, rows, list(SAMPLE_LABELS), details, threads)
