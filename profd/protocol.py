"""The messages on the daemon's socket, and their two encodings. docs/frames.md is their manual.

A connection uses either message frames, each a length and then MessagePack, or lines of JSON.
Old clients must keep working: add fields only with defaults, and never change a field's type.
"""

import re
import struct
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

MAX_MESSAGE_BYTES = 1 << 20  # bounds what the daemon buffers for one connection
LENGTH = struct.Struct(">I")  # what a message frame begins with
# A message frame within the limit begins with a zero byte, so it never matches this.
_STARTS_AS_TEXT = re.compile(rb"[{\sa-z]")

Key = int | str
Timestamp = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Message(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """Anything that a client sends. Its tag is the value of its "type" field."""


class Event(Message, kw_only=True):
    """Something to record, from a client that does not use shared memory. It gets no reply."""

    ts: Timestamp | None = None
    tid: int | None = None
    task: Key | None = None


class NamedEvent(Event, kw_only=True):
    name: str
    domain: str | None = None
    category: str | None = None
    color: Key | None = None
    args: dict[str, Any] | None = None


class RangeStart(NamedEvent, kw_only=True, tag="range_start"):
    id: Key
    flow_out: Key | list[Key] | None = None
    flow_in: Key | list[Key] | None = None


class RangeStop(Event, kw_only=True, tag="range_stop"):
    id: Key
    args: dict[str, Any] | None = None


class Mark(NamedEvent, kw_only=True, tag="mark"):
    scope: Literal["thread", "process", "global"] = "thread"


class Counter(NamedEvent, kw_only=True, tag="counter"):
    value: float


class Step(Event, tag="step"):
    pass


class ProcessInfo(Event, tag="process"):
    name: str | None = None
    rank: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    job: Key | None = None


class Lost(Event, kw_only=True, tag="lost"):
    """The client has dropped this many events."""

    count: Annotated[int, msgspec.Meta(ge=1, le=2**32)]


class Attach(Message, tag="attach"):
    """Hands the daemon the sender's shared memory, whose descriptor comes with the message."""


class Wake(Message, tag="wake"):
    """Asks the daemon to read the sender's ring soon, because it is filling."""


class Request(Message):
    """A message that gets one reply, whose type is "ok" or "error"."""


class Start(Request, tag="start"):
    duration: float | str | None = None
    steps: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    pid: int | None = None
    job: Key | None = None
    kernels: bool = False


class Stop(Request, tag="stop"):
    pass


class Dump(Request, tag="dump"):
    pass


class Status(Request, tag="status"):
    activity: bool = False


class Stacks(Request, tag="stacks"):
    pid: int | None = None
    job: Key | None = None


class Configure(Request, tag="config"):
    settings: dict[str, Any] = {}
    pid: int | None = None
    job: Key | None = None


class ListTraces(Request, tag="list_traces"):
    """Finishes the caller's current files, and gives the paths of all that it may read."""


class ListFindings(Request, tag="list_findings"):
    """Gives the `findings` of `status` alone, which is far cheaper."""


class CommandExit(Request, tag="command_exit"):
    """Says how the command of `profctl run` ended: with a code, or minus a signal."""

    job: str
    code: Annotated[int, msgspec.Meta(ge=-255, le=255)]


class OpenTrace(Request, tag="open_trace"):
    """Has the daemon open a trace. The descriptor comes with the reply."""

    path: str


# Every message that the daemon accepts.
Inbound = (RangeStart | RangeStop | Mark | Counter | Step | ProcessInfo | Lost | Attach | Wake) | (
    (Start | Stop | Dump | Status | Stacks | Configure)
    | (ListTraces | ListFindings | OpenTrace | CommandExit)
)


class FramingError(Exception):
    """The boundaries between messages are lost, so the connection must be closed."""


def frame(message: object) -> bytes:
    """Encodes a message as a message frame."""
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class Codec:
    """The daemon's end of one connection, whose first byte chooses the encoding."""

    _msgpack_decoder = msgspec.msgpack.Decoder(Inbound)
    _json_decoder = msgspec.json.Decoder(Inbound)

    def __init__(self) -> None:
        self._pending = b""
        self._is_json: bool | None = None  # None until the first byte arrives

    def split(self, data: bytes) -> Iterator[bytes]:
        """Yields the body of each message that `data` completes. Raises FramingError.

        Empty `data` means the end of the stream.
        """
        if self._is_json is None and data:
            self._is_json = _STARTS_AS_TEXT.match(data) is not None
        if self._is_json:
            return self._split_lines(data or b"\n")
        if not data and self._pending:
            raise FramingError("the connection ended in the middle of a frame")
        return self._split_message_frames(data)

    def _split_lines(self, data: bytes) -> Iterator[bytes]:
        *lines, self._pending = (self._pending + data).split(b"\n")
        yield from filter(bytes.strip, lines)
        if len(self._pending) > MAX_MESSAGE_BYTES:
            raise FramingError(f"a line is longer than the limit of {MAX_MESSAGE_BYTES} bytes")

    def _split_message_frames(self, data: bytes) -> Iterator[bytes]:
        data = self._pending + data
        start = 0
        while len(data) - start >= LENGTH.size:
            (size,) = LENGTH.unpack_from(data, start)
            if size > MAX_MESSAGE_BYTES:
                raise FramingError(
                    f"a frame of {size} bytes is past the limit of {MAX_MESSAGE_BYTES}: send a "
                    "4-byte big-endian length and MessagePack, or JSON lines that begin with {"
                )
            end = start + LENGTH.size + size
            if end > len(data):
                break
            yield data[start + LENGTH.size : end]
            start = end
        self._pending = data[start:]

    def decode(self, body: bytes) -> Message:
        """Decodes a body from split(). Raises ValueError, after which the stream can go on."""
        decoder = self._json_decoder if self._is_json else self._msgpack_decoder
        try:
            message: Message = decoder.decode(body)
        except (msgspec.DecodeError, TypeError, OverflowError) as error:
            hint = ""
            if self._is_json and not isinstance(error, msgspec.ValidationError):
                hint = "; send one object a line, in UTF-8, with no lone surrogate"
            raise ValueError(f"{error}{hint}") from None
        except RecursionError:
            raise ValueError("the message is nested too deeply") from None
        return message

    def encode(self, reply: dict[str, Any]) -> bytes:
        """Encodes a reply in the encoding that the client uses."""
        return msgspec.json.encode(reply) + b"\n" if self._is_json else frame(reply)
