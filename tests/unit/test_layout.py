"""Pins version 2 of the shared memory. Released clients write these values, so they cannot move."""

import pytest

from profd import events
from profd.client import _layout
from profd.daemon.ingest.shared_memory import layout

# The offset and size of each field, in bytes.
FIELDS = {
    "shared": {
        "header": (0, 384),
        "description.command": (0x1000, 4096),
        "description.environment": (0x2000, 8192),
        "threads": (0x4000, 1024 * 64),
        "labels": (0x14000, 2 << 20),
        "slots": (0x214000, 16384 * 512),
        "declarations": (0xA14000, 12 << 20),
        "frames": (0x1614000, 4 << 20),
        "ring": (0x1A14000, 0),
    },
    "header": {
        "magic": (0, 8),
        "version": (8, 8),
        "created": (16, 8),
        "capacity": (24, 8),
        "pid": (32, 8),
        "pid_namespace": (40, 8),
        "descriptor": (48, 8),
        "address": (56, 8),
        "head": (64, 8),
        "slots_used": (128, 8),
        "labels_used": (136, 8),
        "description_version": (144, 8),
        "declarations_used": (152, 8),
        "frames_used": (160, 8),
        "step": (168, 8),
        "features": (176, 8),
        "exit_status": (184, 8),
        "lost": (192, 64),
        "tail": (256, 8),
        "flags": (264, 8),
        "rotation_boundary": (272, 8),
        "nonce": (280, 8),
        "paused": (288, 8),
        "settings": (296, 8),
        "parent_pid": (304, 8),
        "capture": (312, 8),
        "lost_reported": (320, 64),
    },
    "thread_entry": {"tid": (0, 4), "name": (4, 60)},
    "label": {
        "color": (0, 4),
        "domain_size": (4, 2),
        "category_size": (6, 2),
        "op_size": (8, 2),
        "name_size": (10, 2),
    },
    "frame": {"function_size": (0, 2), "file_size": (2, 2), "line": (4, 4), "caller": (8, 4)},
    "event": {
        "start": (0, 8),
        "end": (8, 8),
        "id": (16, 8),
        "label": (24, 4),
        "tid": (28, 4),
        "task": (32, 4),
        "kind": (36, 1),
        "track": (37, 1),
        "depth": (38, 2),
    },
    "record": {"event": (8, 40), "details": (8, 40)},
    "slot": {
        "id": (0, 8),
        "commit": (8, 8),
        "event": (16, 40),
        "details_size": (56, 4),
        "hidden": (60, 4),
        "details": (64, 448),
    },
}

CONSTANTS = {
    "LAYOUT_MAGIC": int.from_bytes(b"profdshm", "little"),
    "LAYOUT_VERSION": 2,
    "FLAG_RECORDING": 1,
    "FLAG_RETIRED": 2,
    "FEATURE_FAILED_DETAIL": 1,
    "COMMIT_CONTINUATION": 1 << 63,
    "LABEL_INLINE": 0xFFFFFFFF,
    "NO_COLOR": 0xFFFFFFFF,
    "ITEM_TAG_SHIFT": 24,
    "KIND_RANGE": 0,
    "KIND_MARK": 1,
    "KIND_COUNTER": 2,
    "TRACK_THREAD": 0,
    "TRACK_TASK": 1,
    "TRACK_OWN": 2,
    "TRACK_PROCESS": 3,
    "TRACK_GLOBAL": 4,
    "THREAD_COUNT": 1024,
    "SLOT_COUNT": 16384,
    "MAX_RING_BYTES": 1 << 30,
    "MAX_LABEL_BYTES": 2316,
    "MAX_FRAME_BYTES": 780,
    "MAX_RECORDS_PER_EVENT": 512,
    "HINT_INDEX_SHIFT": 6,
    "HINT_TAG_SHIFT": 22,
    "HINT_TASK_BITS": 32,
    "HINTS_PER_TABLE": 65536,
}


def values_of(enum):
    return {member.name: member.value for member in enum}


@pytest.mark.parametrize("struct", FIELDS)
def test_fields_have_their_released_offsets_and_sizes(struct):
    found = {
        key.removeprefix(f"{struct}."): (offset, _layout.SIZES[key])
        for key, offset in _layout.OFFSETS.items()
        if key.startswith(f"{struct}.")
    }
    assert found == FIELDS[struct]


def test_constants_have_their_released_values():
    assert {name: getattr(_layout, name) for name in CONSTANTS} == CONSTANTS


def test_details_have_their_released_tags():
    assert values_of(layout.Detail) == {
        "LABEL": 1,
        "ARG": 2,
        "FLOW_OUT": 3,
        "FLOW_IN": 4,
        "UNFINISHED": 5,
        "STACK": 6,
        "FAILED": 7,
        "FRAME": 8,
    }


def test_declarations_have_their_released_tags():
    assert values_of(layout.Declaration) == {"INTERPRETER": 1, "SOURCE": 2, "FACT": 3}


def test_settings_have_their_released_bits():
    assert layout.SETTINGS_KNOWN == 1
    assert layout.SETTING_BITS == {
        "profile_layers": 2,
        "profile_ops": 4,
        "profile_memory": 8,
        "profile_api": 16,
        "profile_communication": 32,
    }


def test_loss_counters_have_their_released_order():
    names = ["ring_full", "too_many_open", "bad_call", "clipped", "gpu_time_unread"]
    assert [loss.name for loss in layout.LOSSES] == names
    assert [_layout.LOSS_INDICES[name] for name in names] == [0, 1, 2, 3, 4]


def test_the_daemon_has_an_index_for_each_header_field():
    offsets = sorted(offset for offset, _ in FIELDS["header"].values())
    assert sorted(8 * word for word in layout.Word) == offsets


def test_the_daemon_unpacks_whole_structs():
    assert layout.THREAD.itemsize == _layout.SIZES["thread_entry"] == 64
    assert layout.LABEL.size == _layout.SIZES["label"] == 12
    assert layout.FRAME.size == _layout.SIZES["frame"] == 12
    assert layout.RECORD_WORDS * 8 == _layout.SIZES["record"] == 48
    assert layout.SLOT.itemsize == _layout.SIZES["slot"] == 512


def test_the_slot_dtype_matches_the_c_struct():
    offsets = {name: field[1] for name, field in layout.SLOT.fields.items()}
    assert offsets == {"id": 0, "record": 8, "details_size": 56, "hidden": 60, "details": 64}


def test_a_row_holds_an_event_where_a_record_does():
    assert events.ROW.itemsize == layout.RECORD_SIZE
    for name, (offset, size) in FIELDS["event"].items():
        dtype, row_offset = events.ROW.fields[name]
        assert (row_offset, dtype.itemsize) == (8 + offset, size), name


def test_batches_number_kinds_and_tracks_as_the_ring_does():
    for name in ("RANGE", "MARK", "COUNTER"):
        assert events.Kind[name] == CONSTANTS[f"KIND_{name}"]
    for name in ("THREAD", "TASK", "OWN", "PROCESS", "GLOBAL"):
        assert events.TrackKind[name] == CONSTANTS[f"TRACK_{name}"]


def test_an_item_header_splits_into_tag_and_size():
    assert layout.split_item(b"\x03\x02\x01\x06") == (6, 0x010203)
