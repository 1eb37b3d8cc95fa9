"""Numbers to text, a column at a time: several times faster than formatting each one.

A column's numbers are padded on the left with spaces, which JSON allows.
"""

import numpy as np
from numpy.typing import NDArray

Part = bytes | NDArray[np.bytes_]

_GROUP = 10_000
_ZERO_PADDED = [b"%04d" % number for number in range(_GROUP)]
_SPACE_PADDED = [b"%4d" % number for number in range(_GROUP)]
# Index by a group of four digits, plus _GROUP where no digit comes before it.
_LOWEST = np.array(_ZERO_PADDED + _SPACE_PADDED, "S4")
_HIGHER = np.array([*_ZERO_PADDED, b"    ", *_SPACE_PADDED[1:]], "S4")
_FRACTIONS = np.array([b".%03d" % number for number in range(1000)], "S4")


def integers(values: NDArray[np.int64]) -> list[Part]:
    """`values` must not be negative."""
    low, high = int(values.min()), int(values.max())
    parts: list[Part] = []
    table = _LOWEST
    while low != high:
        higher = values // _GROUP
        group = values - higher * _GROUP
        if low < _GROUP:
            group[higher == 0] += _GROUP
        parts.insert(0, table.take(group))
        values, table, low, high = higher, _HIGHER, low // _GROUP, high // _GROUP
    return [b"%d" % low, *parts] if low or not parts else parts


def microseconds(nanoseconds: NDArray[np.int64]) -> list[Part]:
    whole = nanoseconds // 1000
    return [*integers(whole), _FRACTIONS.take(nanoseconds - whole * 1000)]


def side_by_side(count: int, *parts: Part) -> list[bytes]:
    """Each row's parts, joined."""
    template = b"".join(part if isinstance(part, bytes) else b"0000" for part in parts)
    text = bytearray(template) * count
    offset = 0
    for part in parts:
        if isinstance(part, bytes):
            offset += len(part)
        else:
            np.ndarray(count, "u4", text, offset, (len(template),))[:] = part.view("u4")
            offset += 4
    rows: list[bytes] = np.frombuffer(text, f"S{len(template)}").tolist()
    return rows


def interleave(*columns: list[bytes]) -> bytes:
    pieces = [b""] * (len(columns) * len(columns[0]))
    for index, column in enumerate(columns):
        pieces[index :: len(columns)] = column
    return b"".join(pieces)


def look_up(table: list[bytes], indices: NDArray[np.uint32]) -> list[bytes]:
    if len(table) == 1:
        return table * len(indices)
    rows: list[bytes] = np.array(table, object).take(indices).tolist()
    return rows


def one_microseconds(nanoseconds: int) -> bytes:
    return b"%d.%03d" % divmod(nanoseconds, 1000)
