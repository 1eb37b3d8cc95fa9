"""The shared memory, as clients/c/layout.h defines it. docs/shared-memory.md explains it."""

import struct
from enum import IntEnum

import numpy as np

from profd.events import Loss

MAGIC = int.from_bytes(b"profdshm", "little")
VERSION = 1


class Word(IntEnum):
    """The header, as indices of 64-bit words."""

    MAGIC = 0
    VERSION = 1
    CREATED = 2
    CAPACITY = 3
    PID = 4
    PID_NAMESPACE = 5
    DESCRIPTOR = 6
    HEAD = 8
    SLOTS_USED = 16
    LABELS_USED = 17
    DESCRIPTION_VERSION = 18
    LOST = 24
    TAIL = 32
    SWITCHES = 33
    CUT = 34
    LOST_REPORTED = 40


HEADER_SIZE = 384
RECORDING, RETIRED = 1, 2
LOSSES = (Loss.ring_full, Loss.too_many_open, Loss.bad_call, Loss.clipped)

COMMAND = slice(0x1000, 0x2000)
ENVIRONMENT = slice(0x2000, 0x4000)
THREADS_AT, THREAD_COUNT = 0x4000, 1024
LABELS_AT, LABELS_SIZE = 0x14000, 2 << 20
SLOTS_AT, SLOT_COUNT = 0x214000, 1 << 14
RING_AT = 0xA14000
LARGEST_RING = 1 << 30

THREAD = np.dtype([("tid", "u4"), ("name", "S60")])
LABEL = struct.Struct("=I4H")
LABEL_INLINE = NO_COLOR = 0xFFFFFFFF
LARGEST_LABEL = LABEL.size + 2 * 1024 + 2 * 128

RECORD_WORDS = 6  # a mark, then an event or 40 bytes of details
RECORD_SIZE = 8 * RECORD_WORDS
CONTINUATION = np.uint64(1 << 63)
MOST_RECORDS_PER_EVENT = 512

SLOT = np.dtype(
    [
        ("id", "u8"),
        ("record", "u8", RECORD_WORDS),
        ("details_size", "u4"),
        ("hidden", "u4"),
        ("details", "u1", 448),
    ]
)


class Detail(IntEnum):
    LABEL = 1
    ARG = 2
    FLOW_OUT = 3
    FLOW_IN = 4
    UNFINISHED = 5
