"""One set of cases holds the C core and the daemon's frame pairing to the same naming rule."""

import pytest

from tests.support.frames import send_lines
from tests.support.traces import Trace

# A word begins an operator, or with @ a plain range. ")" ends the innermost, and "|" is a step.
CASES = {
    "two blocks": (
        "block conv ) conv ) ) block conv ) conv ) )",
        ["block", "block.conv", "block.conv#1", "block#1", "block#1.conv", "block#1.conv#1"],
    ),
    "each pass of a parent": (
        "@pass conv ) conv ) ) @pass conv ) conv ) )",
        ["pass", "conv", "conv#1"] * 2,
    ),
    "a plain range breaks the prefix": ("a @plain b ) ) b ) )", ["a", "plain", "b", "a.b"]),
    "plain ranges keep their names": ("@x ) @x ) x )", ["x", "x", "x"]),
    "types count apart": ("a ) b ) a ) b )", ["a", "b", "a#1", "b#1"]),
    "steps restart roots": ("a ) a ) | a ) a )", ["a", "a#1", "a", "a#1"]),
    "steps restart an epoch": ("@epoch a ) | a ) a ) )", ["epoch", "a", "a", "a#1"]),
    "steps leave operators alone": ("a b ) | b ) )", ["a", "a.b", "a.b#1"]),
    "many": ("a ) " * 10_002, ["a", *(f"a#{n}" for n in range(1, 10_000)), "a#many", "a#many"]),
    "long names stay unique": (
        f"{'é' * 600} ) {'é' * 600} )",
        ["é" * 509, "é" * 509 + "#1"],
    ),
    "many types": (
        " ".join(f"t{n} )" for n in range(20_000)) + " a ) a )",
        [*(f"t{n}" for n in range(20_000)), "a", "a#1"],
    ),
}


def through_python(host, words):
    host.python(f"""
        for word in {words!r}.split():
            if word == ")": profd.pop_range()
            elif word == "|": profd.step()
            else: profd.push_range(word.lstrip("@"), category=None if "@" in word else "operator")
    """).finish()


def through_frames(host, words):
    frames, stack = [], []
    for number, word in enumerate(words.split()):
        if word == ")":
            frames.append({"type": "range_stop", "id": stack.pop()})
        elif word == "|":
            frames.append({"type": "step"})
        else:
            category = None if "@" in word else "operator"
            frames.append(
                {
                    "type": "range_start",
                    "id": number,
                    "name": word.lstrip("@"),
                    "category": category,
                }
            )
            stack.append(number)
    assert send_lines(host.socket, frames) == []


@pytest.mark.parametrize("client", [through_python, through_frames])
@pytest.mark.parametrize("case", CASES)
def test_names(host, daemon, client, case):
    words, expected = CASES[case]
    client(host, words)
    ranges = [each for each in Trace(*daemon.dump()).ranges() if each["name"] != "step"]
    assert [each["name"] for each in ranges] == expected
    types = [word[:512] for word in words.split() if word[0] not in "@)|"]
    assert [each["args"]["op"] for each in ranges if each["cat"] == "operator"] == types
    assert len({each["args"]["id"] for each in ranges}) == len(ranges)


def test_each_lane_counts_its_own_roots(record):
    trace = record("""
        def twice():
            for _ in range(2):
                with profd.op("conv"): pass
        async def task(): twice()
        twice()
        thread = threading.Thread(target=twice); thread.start(); thread.join()
        asyncio.run(task())
    """)
    assert trace.names() == ["conv", "conv#1"] * 3
