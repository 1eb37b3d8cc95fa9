"""The C decoder of plain args agrees with the parser that handles all others."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profd.daemon.ingest.shared_memory import _plain_args, records
from profd.daemon.ingest.shared_memory.layout import Detail
from profd.daemon.ingest.shared_memory.ring import RawDetails
from profd.events import Ending


def item(body, tag=Detail.ARG):
    return (tag << 24 | len(body)).to_bytes(4, "little") + body


def args(**values):
    return b"".join(item(f'"{key}"\0{json.dumps(value)}'.encode()) for key, value in values.items())


def decode(*texts):
    """Returns each one's members, or None if it is not plain."""
    numbers = np.empty(len(texts), np.int32)
    members = _plain_args.decode(*RawDetails.join(list(texts)), records._SPECIAL_ARGS, numbers)
    return [None if number < 0 else [b"", *members][number] for number in numbers]


def test_the_usual_args_are_plain():
    texts = args(parameters=1024), b"", args(i=-7, loss=0.25, ok=True, at=None, route="/a b")
    assert decode(*(text.ljust(-(-len(text) // 40) * 40, b"\0") for text in texts)) == [
        b',"parameters":1024',
        b"",
        b',"i":-7,"loss":0.25,"ok":true,"at":null,"route":"/a b"',
    ]


def test_each_row_gets_its_own_args_however_many_share_a_place_in_the_cache():
    numbers = [*range(5000), *range(0, 5000, 7)]
    texts = (args(i=number).ljust(40, b"\0") for number in numbers)
    assert decode(*texts) == [b',"i":%d' % number for number in numbers]


@pytest.mark.parametrize(
    "text",
    [
        args(id=1),
        args(error="ValueError"),
        args(a=1) + args(a=2),
        args(a=[1]),
        args(a='"'),
        args(a=10**400),
        args(a=1) + item(b"", Detail.FAILED),
        args(a=1)[:-1],
        *(item(b'"a"\0' + value) for value in (b"", b"01", b"1.", b"-", b"1}", b'"', b'"\xff"')),
    ],
)
def test_these_are_left_to_the_parser(text):
    assert decode(text) == [None]


KEYS = st.sampled_from([b'"a"', b'"b"', b'""', b'"id"', b'"error"', b'"a', b'"\\""'])
VALUES = st.text('0123456789.-e"\\ anultrfs,}\0é', max_size=6).map(str.encode)
ITEMS = st.builds(lambda key, value: item(key + b"\0" + value), KEYS, VALUES) | st.binary(
    max_size=9
)


@given(st.lists(ITEMS, max_size=3).map(b"".join))
def test_whatever_it_accepts_the_parser_reads_alike(text):
    if members := decode(text)[0]:
        parsed = records._parse_details(text, reports_failures=False)
        assert json.loads(b"{%b}" % members[1:]) == json.loads(b"{%b}" % parsed.details.args[1:])
        assert parsed[1:] == (None, Ending.FINISHED, 0, ())
