"""The layout of the memory that a program shares with the daemon, in the forms that Python reads.

    | header | description | threads | labels | slots | declarations | frames | ring ... |

clients/c/layout.h defines the layout and explains each field. Every value here comes from there,
through the extension profd.client._layout. docs/shared-memory.md gives the protocol.
"""

import struct
from enum import IntEnum

import numpy as np

from profd.client import _layout
from profd.client._layout import OFFSETS, SIZES
from profd.events import Loss

WORD_SIZE = 8  # bytes; the header and the ring are read as arrays of 64-bit words


def _word(field: str) -> int:
    return OFFSETS[f"header.{field}"] // WORD_SIZE


def _region(field: str) -> slice:
    start = OFFSETS[f"shared.{field}"]
    return slice(start, start + SIZES[f"shared.{field}"])


def _struct(name: str, *fields: str) -> struct.Struct:
    """Unpacks a C struct that consists of these unsigned integers, in this order."""
    codes = {2: "H", 4: "I"}
    return struct.Struct("=" + "".join(codes[SIZES[f"{name}.{field}"]] for field in fields))


# The header.

MAGIC = _layout.LAYOUT_MAGIC
VERSION = _layout.LAYOUT_VERSION
HEADER_SIZE = SIZES["shared.header"]


class Word(IntEnum):
    """The header's fields, as indices of 64-bit words."""

    # Written once by the program.
    MAGIC = _word("magic")
    VERSION = _word("version")
    CREATED = _word("created")
    CAPACITY = _word("capacity")
    PID = _word("pid")
    PID_NAMESPACE = _word("pid_namespace")
    DESCRIPTOR = _word("descriptor")
    ADDRESS = _word("address")
    FEATURES = _word("features")
    PARENT_PID = _word("parent_pid")

    # Written by the program as it runs.
    HEAD = _word("head")
    SLOTS_USED = _word("slots_used")
    LABELS_USED = _word("labels_used")
    DESCRIPTION_VERSION = _word("description_version")
    DECLARATIONS_USED = _word("declarations_used")
    FRAMES_USED = _word("frames_used")
    STEP = _word("step")
    PAUSED = _word("paused")
    EXIT_STATUS = _word("exit_status")
    LOST = _word("lost")  # the first of the counters in LOSSES

    # Written by the daemon.
    TAIL = _word("tail")
    FLAGS = _word("flags")
    ROTATION_BOUNDARY = _word("rotation_boundary")
    NONCE = _word("nonce")
    SETTINGS = _word("settings")
    CAPTURE = _word("capture")
    LOST_REPORTED = _word("lost_reported")  # the first, as for LOST


# The bit of Word.FEATURES which says that a range that failed has Detail.FAILED.
FEATURE_FAILED_DETAIL = _layout.FEATURE_FAILED_DETAIL
# The one which says that exit() sets Word.EXIT_STATUS, to a wait status plus EXIT_STATUS_KNOWN.
FEATURE_EXIT_STATUS = _layout.FEATURE_EXIT_STATUS
EXIT_STATUS_KNOWN = _layout.EXIT_STATUS_KNOWN

# The bits of Word.FLAGS.
RECORDING = _layout.FLAG_RECORDING
RETIRED = _layout.FLAG_RETIRED

# The bits of Word.SETTINGS: one for each setting, by name, and one that says the rest are valid.
SETTING_BITS = _layout.SETTING_BITS
SETTINGS_KNOWN = _layout.SETTINGS_KNOWN
# Above those bits is layer_period, as a number of steps or LAYER_PERIOD_AUTO.
LAYER_PERIOD_SHIFT = _layout.LAYER_PERIOD_SHIFT
LAYER_PERIOD_AUTO = _layout.LAYER_PERIOD_AUTO

# Word.CAPTURE has a number of steps in this many low bits, and the first of them above.
CAPTURE_STEP_BITS = _layout.CAPTURE_STEP_BITS

# The losses that a program counts, in the order of their counters.
LOSSES = tuple(
    Loss[name] for name in sorted(_layout.LOSS_INDICES, key=_layout.LOSS_INDICES.__getitem__)
)

# The description: two sequences of NUL-terminated strings.
COMMAND = _region("description.command")
ENVIRONMENT = _region("description.environment")

# The names of threads.
THREADS_AT = OFFSETS["shared.threads"]
THREAD_COUNT = _layout.THREAD_COUNT
THREAD = np.dtype([("tid", "u4"), ("name", f"S{SIZES['thread_entry.name']}")])

# The labels. Each is followed by its four texts, and preceded by a word that holds its call site.
LABELS_AT = OFFSETS["shared.labels"]
LABELS_SIZE = SIZES["shared.labels"]
LABEL = _struct("label", "color", "domain_size", "category_size", "op_size", "name_size")
MAX_LABEL_BYTES = _layout.MAX_LABEL_BYTES
LABEL_INLINE = _layout.LABEL_INLINE  # in place of an offset: the label is the event's first detail
NO_COLOR = _layout.NO_COLOR

# The declarations: a sequence of items, which split_item parses.
DECLARATIONS_AT = OFFSETS["shared.declarations"]
DECLARATIONS_SIZE = SIZES["shared.declarations"]

# The stack frames. Each is followed by its function's name and its file's path.
FRAMES_AT = OFFSETS["shared.frames"]
FRAMES_SIZE = SIZES["shared.frames"]
FRAME = _struct("frame", "function_size", "file_size", "line", "caller")
MAX_FRAME_BYTES = _layout.MAX_FRAME_BYTES

# The ring. A record is a commit word, then either an event or the next part of an event's details.
RING_AT = OFFSETS["shared.ring"]
MAX_RING_BYTES = _layout.MAX_RING_BYTES
RECORD_SIZE = SIZES["record"]
RECORD_WORDS = RECORD_SIZE // WORD_SIZE
CONTINUATION = np.uint64(_layout.COMMIT_CONTINUATION)  # in a commit word: the record holds details
MAX_RECORDS_PER_EVENT = _layout.MAX_RECORDS_PER_EVENT

# The slots, which hold the open ranges.
SLOTS_AT = OFFSETS["shared.slots"]
SLOT_COUNT = _layout.SLOT_COUNT
SLOT = np.dtype(
    [
        ("id", "u8"),
        ("record", "u8", RECORD_WORDS),  # the commit word and the event
        ("details_size", "u4"),
        ("hidden", "u4"),
        ("details", "u1", SIZES["slot.details"]),
    ]
)


class Detail(IntEnum):
    """The tags of an event's details. clients/c/core.h says what each holds."""

    LABEL = _layout.DETAIL_LABEL
    ARG = _layout.DETAIL_ARG
    FLOW_OUT = _layout.DETAIL_FLOW_OUT
    FLOW_IN = _layout.DETAIL_FLOW_IN
    UNFINISHED = _layout.DETAIL_UNFINISHED
    STACK = _layout.DETAIL_STACK
    FAILED = _layout.DETAIL_FAILED
    FRAME = _layout.DETAIL_FRAME


class Declaration(IntEnum):
    """The tags of declarations. clients/c/core.h says what each holds."""

    INTERPRETER = _layout.DECLARE_INTERPRETER
    SOURCE = _layout.DECLARE_SOURCE
    FACT = _layout.DECLARE_FACT


_ITEM_TAG_UNIT = 1 << _layout.ITEM_TAG_SHIFT


def split_item(header: bytes) -> tuple[int, int]:
    """Returns the tag and size from the four bytes that begin a detail or a declaration."""
    return divmod(int.from_bytes(header, "little"), _ITEM_TAG_UNIT)
