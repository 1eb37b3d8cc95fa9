"""The offset between the clocks, when the thread that reads them is interrupted."""

import itertools
from types import SimpleNamespace

import pytest

from profd import wall_clock

OFFSET = 1_800_000_000 * 10**9


@pytest.mark.parametrize("interrupted_read", range(15))
def test_an_interruption_does_not_change_the_offset(monkeypatch, interrupted_read):
    reads = itertools.count()

    def monotonic_ns():
        read = next(reads)
        return 50 * read + 4_000_000 * (read >= interrupted_read)

    clocks = SimpleNamespace(monotonic_ns=monotonic_ns, time_ns=lambda: monotonic_ns() + OFFSET)
    monkeypatch.setattr(wall_clock, "time", clocks)
    assert wall_clock.offset_ns() == OFFSET
