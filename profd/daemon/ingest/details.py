"""Checks the args and flow keys of an event from either kind of client, and encodes them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from profd.events import NO_DETAILS, RESERVED_ARGS, Details, json_members, rename_args

_MAX_ARGS_BYTES = 32_768  # of one event's args, as JSON
_MAX_FLOW_KEYS = 256  # of one range, in each direction
_MAX_KEY_LENGTH = 256  # characters
_MAX_NESTING = 16  # levels of lists and objects, so that readers of the trace can parse them


def _is_too_deep(value: object, levels_left: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels_left or any(_is_too_deep(item, levels_left - 1) for item in items)


def make_details(args: dict[str, Any], flow_out: Sequence[str], flow_in: Sequence[str]) -> Details:
    """Encodes args and flow keys. Raises ValueError if they are past a limit, or not JSON."""
    if not (args or flow_out or flow_in):
        return NO_DETAILS
    args = rename_args(args, RESERVED_ARGS)
    try:
        members = json_members(args)
        if b"{" in members:
            # A nested MessagePack map may have both 0 and "0" as keys. Decoding keeps one.
            members = json_members(msgspec.json.decode(b"{%b}" % members[1:]))
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"args cannot be written as JSON: {error}") from None
    if len(members) > _MAX_ARGS_BYTES:
        raise ValueError(f"args take {len(members)} bytes; the limit is {_MAX_ARGS_BYTES}")
    may_be_too_deep = members.count(b"[") + members.count(b"{") >= _MAX_NESTING  # a cheap test
    if may_be_too_deep and _is_too_deep(args, _MAX_NESTING):
        raise ValueError(f"args are nested more than {_MAX_NESTING} deep")
    for name, keys in (("flow_out", flow_out), ("flow_in", flow_in)):
        if keys:
            if len(keys) > _MAX_FLOW_KEYS or max(map(len, keys)) > _MAX_KEY_LENGTH:
                raise ValueError(
                    f"{name} takes at most {_MAX_FLOW_KEYS} keys of {_MAX_KEY_LENGTH} characters"
                )
            members += json_members({name: keys})
    return Details(members, tuple(flow_out), tuple(flow_in))


def args_of(details: Details) -> dict[str, Any]:
    """Decodes the args that `make_details` encoded."""
    return msgspec.json.decode(b"{%b}" % details.args[1:], type=dict[str, Any])


def with_more_args(details: Details, args: dict[str, Any]) -> Details:
    """Adds args to those that a range began with. Raises ValueError."""
    own = {key: value for key, value in args_of(details).items() if key not in RESERVED_ARGS}
    return make_details(own | args, details.flow_out, details.flow_in)
