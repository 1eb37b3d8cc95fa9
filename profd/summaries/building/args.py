"""Reads the few args that a summary needs. A program may have put anything in them."""

import contextlib
from typing import Any

import msgspec

from profd.events import RESERVED_ARGS
from profd.summaries.tables import UNKNOWN

_MAX_NUMBER = 2**53
_MAX_AMOUNT = 1e100  # so that no sum overflows
# A trace adds these to an event's own args, and a summary is the same with or without them.
_ADDED_BY_TRACE = RESERVED_ARGS | {"call_site", "stack_id", "traceback"}
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def parse_args(members: bytes) -> dict[str, Any]:
    """Decodes `Details.args`."""
    try:
        return _decode(b"{%b}" % members[1:])
    except (ValueError, RecursionError):  # a number too large for a float, in another tool's trace
        return {}


def own_args_as_json(members: bytes) -> str:
    args = {key: value for key, value in parse_args(members).items() if key not in _ADDED_BY_TRACE}
    return msgspec.json.encode(args).decode()


def whole_number(value: Any) -> int:
    """Returns an arg as a count or an index, or UNKNOWN if it is not one."""
    if type(value) is not int:
        with contextlib.suppress(TypeError, ValueError):
            value = int(value)
    return value if type(value) is int and 0 <= value < _MAX_NUMBER else UNKNOWN


def amount(value: Any) -> float:
    """Returns an arg as an amount of work, or 0 if it is not one."""
    return float(value) if type(value) in (int, float) and 0 < value < _MAX_AMOUNT else 0.0
