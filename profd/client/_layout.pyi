"""The constants that C shares with Python, taken from the C headers, which explain each.

They come from clients/c/layout.h, clients/c/core.h (without the prefix PROFD_) and
native/task_hints.h.
"""

from typing import Final

PROFD_VERSION: Final[str]  # from meson.build

# `offsetof` and `sizeof` in bytes, by keys such as "slot.details" and "slot".
OFFSETS: Final[dict[str, int]]
SIZES: Final[dict[str, int]]

# The bit of each setting in the header's `settings`, by names such as "profile_layers".
SETTING_BITS: Final[dict[str, int]]
SETTINGS_KNOWN: Final[int]
LAYER_PERIOD_SHIFT: Final[int]
LAYER_PERIOD_AUTO: Final[int]
CAPTURE_STEP_BITS: Final[int]

# The index of each counter in the header's `lost`, by its name in profd.events.Loss.
LOSS_INDICES: Final[dict[str, int]]

# Values and bits of the shared memory's fields.
LAYOUT_MAGIC: Final[int]
LAYOUT_VERSION: Final[int]
FLAG_RECORDING: Final[int]
FLAG_RETIRED: Final[int]
FEATURE_FAILED_DETAIL: Final[int]
FEATURE_EXIT_STATUS: Final[int]
EXIT_STATUS_KNOWN: Final[int]
COMMIT_CONTINUATION: Final[int]
LABEL_INLINE: Final[int]
NO_COLOR: Final[int]
RGB_MASK: Final[int]

# Kinds of event and of track.
KIND_RANGE: Final[int]
KIND_MARK: Final[int]
KIND_COUNTER: Final[int]
TRACK_THREAD: Final[int]
TRACK_TASK: Final[int]
TRACK_OWN: Final[int]
TRACK_PROCESS: Final[int]
TRACK_GLOBAL: Final[int]

# The tags of details and declarations.
ITEM_TAG_SHIFT: Final[int]
DETAIL_LABEL: Final[int]
DETAIL_ARG: Final[int]
DETAIL_FLOW_OUT: Final[int]
DETAIL_FLOW_IN: Final[int]
DETAIL_UNFINISHED: Final[int]
DETAIL_STACK: Final[int]
DETAIL_FAILED: Final[int]
DETAIL_FRAME: Final[int]
DECLARE_INTERPRETER: Final[int]
DECLARE_SOURCE: Final[int]
DECLARE_FACT: Final[int]

# Limits.
THREAD_COUNT: Final[int]
SLOT_COUNT: Final[int]
MIN_RING_BYTES: Final[int]
MAX_RING_BYTES: Final[int]
MAX_LABEL_BYTES: Final[int]
MAX_FRAME_BYTES: Final[int]
MAX_RECORDS_PER_EVENT: Final[int]
MAX_NAME: Final[int]
MAX_GROUP: Final[int]
MAX_DETAILS: Final[int]
MAX_FLOW_KEY: Final[int]
MAX_FLOW_KEYS: Final[int]
MAX_DEPTH: Final[int]
MAX_OPERATOR_TYPES: Final[int]
MAX_OPERATOR_NUMBER: Final[int]
MAX_OPERATOR_SUFFIX: Final[int]

# The task hints that stack samplers read.
HINT_INDEX_SHIFT: Final[int]
HINT_TAG_SHIFT: Final[int]
HINT_TASK_BITS: Final[int]
HINTS_PER_TABLE: Final[int]
HINT_TABLES: Final[int]
