"""`profctl stats` and `advise` on ten million ranges, as a real daemon wrote them."""

import json
from functools import partial

from benchmarks.paths import command_of
from benchmarks.report import show
from benchmarks.usage import cost_of
from tests.support.host import BIN

_SECONDS = 20
_RATE = 500_000  # ranges a second, which the daemon must hold without loss
_RUNS = 5  # of `stats`, whose median counts


def measure(host):
    daemon = host.daemon(max_total_size="100GB")
    host.spawn(*command_of("producer", _SECONDS, _RATE, "bare")).finish()
    daemon.stop()
    stats = partial(cost_of, host, BIN / "profctl", "stats", "--format=json")
    seconds, _, megabytes, output = sorted(stats() for _ in range(_RUNS))[_RUNS // 2]
    ranges = sum(row["count"] for row in json.loads(output))
    assert ranges >= 10**7
    show(f"stats on {ranges:,} ranges in {len(host.files())} files", seconds, "s")
    show("  peak memory", megabytes, "MB", at_most=1000)
    peer = cost_of(host, *command_of("plain_totals", *host.files()))
    show("  totals alone, by orjson and a loop", peer.seconds, "s")
    show("    peak memory", peer.megabytes, "MB")
    show("  profd is faster by", peer.seconds / seconds, "x", at_least=40)
    advise = cost_of(host, BIN / "profctl", "advise")
    show("advise on the same", advise.seconds, "s")
    show("  peak memory", advise.megabytes, "MB")

    for summary in host.summaries():
        summary.unlink()
    first, second = stats(), stats()
    assert first.output == second.output == output
    show("stats with no summaries, as of copied traces", first.seconds, "s")
    show("  peak memory", first.megabytes, "MB", at_most=1000)
    show("  again, from the cache", second.seconds, "s")
