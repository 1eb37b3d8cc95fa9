"""Decodes the records that were copied from a ring into a batch of ranges, marks and counters.

The program can have written anything, so every field is checked.
"""

import time
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profd.daemon.ingest.details import make_details
from profd.daemon.ingest.shared_memory import _plain_args, layout
from profd.daemon.ingest.shared_memory.declarations import Declarations
from profd.daemon.ingest.shared_memory.layout import Detail
from profd.daemon.ingest.shared_memory.ring import Copied, CorruptRing, Ring
from profd.events import (
    DEFAULT_CATEGORIES,
    NO_DETAILS,
    RESERVED_ARGS,
    ROW,
    STACK_ARGS,
    Batch,
    Details,
    Ending,
    Kind,
    Label,
    Process,
    Rows,
    TrackKind,
    rename_args,
)
from profd.sources.stacks.interpreter import SHIMS
from profd.stacks import Frame, Stack

BAD_TIME = -1  # the start and end that `decode` gives an event whose own are impossible
_CLOCK_SLACK = 10**9  # ns by which an event may seem to be in the future
_MAX_ID = 2**53  # a reader that parses JSON numbers as doubles rounds ids from here on
_MAX_CACHED_DETAILS_BYTES = 256  # short details tend to repeat, and so are worth caching
_MAX_CACHED_DETAILS = 2048
_MAX_CACHED_LABELS = 4096  # for each ring, and again for all of them together
_LAST_TRACK = max(TrackKind).value
_KIND_BITS = 2  # a key of LabelTable is a label's offset, followed by this many bits of kind
_SPECIAL_ARGS = (*RESERVED_ARGS, "error")  # which may be renamed, or mean a failure
_decode_args = msgspec.json.Decoder(dict).decode


class _ParsedDetails(NamedTuple):
    details: Details = NO_DETAILS
    inline_label: bytes | None = None
    ending: Ending = Ending.FINISHED
    stack: int = 0  # the offset of its innermost frame, or 0
    frames: tuple[Frame, ...] = ()  # a stack that travels with the event, outermost first


def _parse_label(packed: bytes, kind: int) -> Label:
    color, *sizes = layout.LABEL.unpack_from(packed.ljust(layout.LABEL.size, b"\0"))
    texts = []
    at = layout.LABEL.size
    for size in sizes:
        texts.append(packed[at : at + size].decode(errors="replace"))
        at += size
    domain, category, op, name = texts
    return Label(
        name or "unnamed",
        category or DEFAULT_CATEGORIES[Kind(kind)],
        domain,
        None if color == layout.NO_COLOR else color & 0xFFFFFF,
        op,
    )


_parse_table_label = lru_cache(maxsize=_MAX_CACHED_LABELS)(_parse_label)


def _parse_details(text: bytes, reports_failures: bool) -> _ParsedDetails:
    """Parses one event's details, which may be cut short: a slot holds only their start."""
    label = None
    args = []
    ending = Ending.FINISHED
    stack = 0
    frames = []
    at = 0
    flows: dict[int, list[str]] = {Detail.FLOW_OUT: [], Detail.FLOW_IN: []}
    while any(header := layout.split_item(text[at : at + 4])):
        tag, size = header
        start = at + 4
        at = start + size
        if tag == Detail.LABEL:
            label = text[start : min(at, start + layout.MAX_LABEL_BYTES)]
        elif at > len(text):
            break
        elif tag == Detail.ARG:
            args.append(text[start:at])
        elif tag == Detail.UNFINISHED:
            ending = Ending.UNFINISHED
        elif tag == Detail.FAILED:
            ending = Ending.FAILED
        elif tag == Detail.STACK:
            stack = int.from_bytes(text[start : start + 4], "little")
        elif tag == Detail.FRAME:
            function, file, _ = text[start + 4 : at].decode(errors="replace").split("\0", 2)
            if (function, file) not in SHIMS:
                frames.append(
                    Frame(function, file, int.from_bytes(text[start : start + 4], "little"))
                )
        elif tag in flows:
            flows[tag].append(text[start:at].decode(errors="replace"))
    # An arg is a JSON key, a NUL and a JSON value. The C client does not check that it is UTF-8.
    members = b",".join(args).replace(b"\0", b":").decode(errors="replace")
    values = _decode_args(f"{{{members}}}") if args else {}
    if not reports_failures and ending == Ending.FINISHED and isinstance(values.get("error"), str):
        ending = Ending.FAILED  # this arg is such a client's only way to report an exception
    if stack or frames:
        values = rename_args(values, STACK_ARGS)
    details = make_details(values, flows[Detail.FLOW_OUT], flows[Detail.FLOW_IN])
    return _ParsedDetails(details, label, ending, stack, tuple(reversed(frames)))


_parse_repeated_details = lru_cache(maxsize=_MAX_CACHED_DETAILS)(_parse_details)


def _flag_bad_times(rows: Rows, still_open: bool) -> None:
    """A program gives some times itself, so a wrong one is no sign that its ring is corrupt."""
    start = rows["start"]
    end = start if still_open else np.where(rows["kind"] == Kind.RANGE.value, rows["end"], start)
    latest = time.monotonic_ns() + _CLOCK_SLACK
    if start.min() < 0 or (end < start).any() or end.max() > latest:
        is_bad = (start < 0) | (end < start) | (end > latest)
        rows["start"][is_bad] = rows["end"][is_bad] = BAD_TIME


def _check(rows: Rows) -> None:
    """Raises CorruptRing unless every event is one that a working client could have written."""
    kind, track = rows["kind"], rows["track"]
    last_track = track.max()
    has_bad_track = last_track > _LAST_TRACK or (
        last_track > TrackKind.OWN.value and (track[kind == Kind.RANGE] > TrackKind.OWN).any()
    )
    if kind.max() > Kind.COUNTER.value or has_bad_track:
        raise CorruptRing("an event is of no known kind")
    are_ids_valid = 0 < rows["id"].min() <= rows["id"].max() < _MAX_ID
    if not are_ids_valid or not (rows["tid"].view("i4") > 0).all():
        raise CorruptRing("an event's id or thread is impossible")
    if kind.any() and not np.isfinite(rows["end"][kind == Kind.COUNTER].view("f8")).all():
        raise CorruptRing("a counter is not a number")


def _renumber(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Does np.unique with return_inverse. For small keys it uses a table, and avoids the sort."""
    if len(keys) == 1:
        return keys, np.zeros(1, np.int64)
    if (size := int(keys.max()) + 1) > 16 * len(keys):
        return np.unique(keys, return_inverse=True)
    numbers = np.zeros(size, np.int64)
    numbers[keys] = 1
    distinct = np.flatnonzero(numbers)
    numbers[distinct] = np.arange(len(distinct))
    return distinct, numbers.take(keys)


class LabelTable(dict[int, tuple[Label, int]]):
    """A cache of one ring's labels, each with the offset of its call site's frame, or 0.

    The key includes the event's kind, because that decides a label's default category. The event
    loop and the recorder thread both use it; a race only parses a label twice.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.reports_failures = bool(ring[layout.Word.FEATURES] & layout.FEATURE_FAILED_DETAIL)

    def __missing__(self, key: int) -> tuple[Label, int]:
        offset, kind = divmod(key, 1 << _KIND_BITS)
        if offset == layout.LABEL_INLINE:
            return _parse_table_label(b"", kind), 0
        label = _parse_table_label(self._ring.label(offset), kind)
        if len(self) >= _MAX_CACHED_LABELS:
            self.clear()
        call_site = 0 if kind == Kind.COUNTER else self._ring.call_site(offset)
        found = self[key] = label, call_site
        return found


def decode(
    copied: Copied,
    process: Process,
    table: LabelTable,
    declarations: Declarations | None,
    still_open: bool = False,
) -> Batch:
    """Turns copied records into a batch, in place. Raises CorruptRing.

    Without `declarations` the batch has no stacks. `still_open` says that the records come from
    slots, and so have no end yet.
    """
    copied.records[:, 0] = 0  # the commit word becomes the row's `details` and `ending`
    rows: Rows = copied.records.view(ROW)[:, 0]
    if not len(rows):
        return Batch(process, rows, [], [NO_DETAILS])
    _check(rows)
    _flag_bad_times(rows, still_open)

    inline = rows["label"] == layout.LABEL_INLINE
    keys = rows["label"].astype(np.int64) << _KIND_BITS | rows["kind"]
    distinct, rows["label"] = _renumber(keys)
    entries = list(map(table.__getitem__, distinct.tolist()))
    labels = [label for label, _ in entries]
    sites = {index: frame for index, (_, frame) in enumerate(entries) if frame}
    call_sites = declarations.stacks(sites, int(rows["start"][0])) if declarations else {}

    batch = Batch(process, rows, labels, [NO_DETAILS], call_sites=call_sites)
    if copied.details.text:
        numbers = np.empty(len(rows), np.int32)
        batch.details.extend(
            map(Details, _plain_args.decode(*copied.details, _SPECIAL_ARGS, numbers))
        )
        if len(others := np.flatnonzero(numbers < 0)):
            texts = dict(zip(others.tolist(), copied.details.of(others), strict=True))
            numbers[others] = _add_details(batch, texts, inline, table, declarations, still_open)
        rows["details"] = numbers
    return batch


def _add_details(
    batch: Batch,
    texts: dict[int, bytes],
    inline: NDArray[np.bool_],
    table: LabelTable,
    declarations: Declarations | None,
    still_open: bool,
) -> list[int]:
    """Parses the details of some rows one by one. Returns their indices in `batch.details`."""
    rows, labels, first = batch.rows, batch.labels, len(batch.details)
    distinct: dict[Details, int] = {}
    numbers = []
    reports_failures = table.reports_failures
    for row, text in texts.items():
        parse = (
            _parse_repeated_details if len(text) <= _MAX_CACHED_DETAILS_BYTES else _parse_details
        )
        try:
            parsed, label, ending, stack, frames = parse(text, reports_failures)
        except (ValueError, RecursionError) as error:
            if not still_open:  # a slot can be caught in the middle of a change
                raise CorruptRing(f"an event's details are unreadable: {error}") from None
            parsed, label, ending, stack, frames = _ParsedDetails()
        if stack and declarations:
            try:
                parsed = replace(parsed, stack=declarations.stack(stack, int(rows["start"][row])))
            except CorruptRing:
                if not still_open:
                    raise
        if frames and declarations:
            add_source_code = declarations.source_code(int(rows["start"][row]))
            parsed = replace(parsed, stack=Stack(map(add_source_code, frames)))
        if ending and rows["kind"][row] == Kind.RANGE:
            rows["ending"][row] = ending
        is_empty = parsed == NO_DETAILS
        numbers.append(0 if is_empty else distinct.setdefault(parsed, first + len(distinct)))
        if label is not None and inline[row]:
            rows["label"][row] = len(labels)
            labels.append(_parse_label(label, rows["kind"][row]))
    batch.details.extend(distinct)
    return numbers
