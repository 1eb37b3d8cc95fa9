"""The tables `collectives` and `channels`: how long a process spent in each numbered call.

All ranks leave a collective together, so these durations show who came last, with no need for the
hosts' clocks to agree. A message counts as a collective of two ranks.
"""

from typing import Any

import numpy as np

from profd.events import Batch, Ending
from profd.summaries.building.args import whole_number
from profd.summaries.names import COMMUNICATION
from profd.summaries.tables import (
    UNKNOWN,
    Table,
    TableSet,
    Window,
    reduce_runs,
    run_starts,
    runs,
    take,
)

MAX_CHANNELS = 1024  # of one process; those that were used last are kept
_MAX_ROWS = 1024  # of one channel in a trace's summary; past that, a row holds several calls
_CALL = np.dtype([(name, "i8") for name in ("channel", "sequence", "start", "total", "counts")])


def channel_of(name: str, args: dict[str, Any], rank: int | None) -> str:
    """What numbers a call: its group and, for a message, its two ranks and its tag."""
    group = str(args.get("group", ""))
    if "tag" not in args:
        return group
    ends = (rank, args.get("peer")) if name == "send" else (args.get("peer"), rank)
    return " ".join(map(str, (group, *ends, args["tag"])))


class CollectiveCalls:
    """The collectives and messages of one process in one trace."""

    def __init__(self, window: Window) -> None:
        self._window = window
        # By their name, group, peer and tag, since the process's rank may be learned later.
        self._channels: dict[tuple[str, ...], int] = {}
        self._calls = bytearray()

    def add(self, batch: Batch, args: list[dict[str, Any]]) -> int:
        """Takes calls with their args. Returns how many bytes it has grown by."""
        since, until = self._window
        calls = []
        fields = batch.rows[["label", "start", "end", "ending"]].tolist()
        for (index, start, stop, ending), own in zip(fields, args, strict=True):
            sequence = whole_number(own.get("sequence"))
            if sequence == UNKNOWN or start > until:
                continue
            label = batch.labels[index]
            key: tuple[str, ...] = (str(own.get("group", "")),)
            if "tag" in own:
                key += label.name, str(own.get("peer")), str(own["tag"])
            is_whole = ending == Ending.FINISHED and since <= start and stop <= until
            is_timed = label.category == COMMUNICATION and own.get("timed") != "launch"
            channel = self._channels.setdefault(key, len(self._channels))
            calls.append((channel, sequence, start, stop - start, is_whole and is_timed))
        self._calls += np.array(calls, _CALL).tobytes()
        return len(calls) * _CALL.itemsize

    def write(self, tables: TableSet, pid: int, rank: int | None) -> None:
        if not self._calls:
            return
        calls = np.frombuffer(self._calls, _CALL)
        calls = calls[np.lexsort((calls["sequence"], calls["channel"]))]
        keys = list(self._channels)
        parts = [calls[run] for run in runs(calls["channel"])]
        for part in sorted(parts, key=lambda each: int(each["start"][-1]))[-MAX_CHANNELS:]:
            channel, *message = keys[part["channel"][0]]
            if message:
                name, peer, tag = message
                if rank is None or peer == "None":
                    continue
                channel = channel_of(name, {"group": channel, "peer": peer, "tag": tag}, rank)
            tables.add_rows("channels", [(pid, channel, part["sequence"][-1], part["start"][-1])])
            if len(timed := part[part["counts"] != 0]):
                ones = np.ones(len(timed), np.int64)
                table = {name: timed[name] for name in ("sequence", "start", "total")}
                table = into_blocks(table | {"width": ones, "calls": ones}, _MAX_ROWS)
                tables.add(
                    "collectives", len(table["calls"]), process=pid, channel=channel, **table
                )


def into_blocks(table: Table, max_rows: int) -> Table:
    """Adds up one channel's calls in blocks of consecutive numbers, until they fit `max_rows`.

    A block's width is a power of two, so that other ranks' blocks line up with it.
    """
    table = take(table, np.argsort(table["sequence"], kind="stable"))
    width = int(table["width"].max())
    while len(starts := run_starts(table["sequence"] // width)) > max_rows:
        width *= 2
    table = reduce_runs(table, starts, sums=["calls", "total"], maxima=["start"])
    table["sequence"] -= table["sequence"] % width
    table["width"][:] = width
    return table
