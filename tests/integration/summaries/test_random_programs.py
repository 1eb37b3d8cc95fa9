"""For random programs, rotations and windows, the summaries give what the events themselves do."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest

from profd.events import Ending, TrackKind
from profd.stacks import Frame, Sample, Stack, ThreadState
from tests.support.recording import Range, Recording, program, step, summary_of

SEEDS = [pytest.param(seed, marks=[] if seed < 10 else pytest.mark.slow) for seed in range(400)]
NAMES = "abcde"
END = 10**9  # of every recording
TICK = 1000  # ns; every event is at a multiple of this
STACKS = [Stack([Frame("main", "x.py", 1), Frame(name, "x.py", 2)]) for name in "fgh"]


def random_spans(draw, start, end, max_count):
    """Up to `max_count` spans that do not touch each other or these edges."""
    ticks = range(start + TICK, end, TICK)
    edges = sorted(draw.sample(ticks, min(2 * draw.randint(0, max_count), len(ticks) // 2 * 2)))
    return list(zip(edges[::2], edges[1::2], strict=True))


def random_ranges(draw, process, start, end, depth=3, parent=None, **where):
    """Yields trees of ranges on one track."""
    for span in random_spans(draw, start, end, 3 if depth else 0):
        ending = Ending.FAILED if draw.random() < 0.1 else Ending.FINISHED
        args = {"error": "ValueError"} if ending else {}
        each = Range(
            process, draw.choice(NAMES), *span, parent=parent, ending=ending, args=args, **where
        )
        yield each
        yield from random_ranges(draw, process, *span, depth - 1, each, **where)


def add_random_program(draw, recording, process):
    """It is in one range throughout, on a thread of its own."""
    ranges = recording.ranges
    ranges.append(Range(process, "whole", TICK, END + TICK * draw.choice([-1, 1]), tid=7))
    for number, span in enumerate(random_spans(draw, 0, END, 8)):
        ranges += step(process, number, *span), *random_ranges(draw, process, *span)
    ranges += random_ranges(draw, process, 0, END, tid=8)
    for task in range(1, draw.randint(1, 4)):
        ranges += random_ranges(draw, process, 0, END, track=TrackKind.TASK, tid=9, task=task)
    for _ in range(draw.randint(0, 5)):
        for span in random_spans(draw, 0, END, 1):
            ranges.append(Range(process, "overlapping", *span, track=TrackKind.OWN, tid=9))
    times = sorted(draw.sample(range(TICK, END - TICK, TICK), draw.choice([3, 300])))
    recording.readings += [(process, "queue", at, float(draw.randint(0, 50))) for at in times]


def add_random_samples(draw, recording, process, boundaries):
    """As the sampler does, it ends one at each rotation."""
    times = sorted({0, *boundaries, *draw.sample(range(2 * TICK, END, 2 * TICK), 30)})
    for before, at in itertools.pairwise(times):
        if (weight := (at - before - TICK) // TICK * TICK) > TICK:
            sample = Sample(
                at, weight, process.pid, 0, draw.choice(list(ThreadState)), draw.choice(STACKS)
            )
            recording.samples.append((process, sample))


def record_at_random(draw, root):
    recording = Recording(root)
    processes = [program(100 + rank, rank) for rank in range(draw.randint(1, 3))]
    for process in processes:
        add_random_program(draw, recording, process)
    # A range that ends just before a rotation may be in both traces.
    ended = [each for each in recording.ranges if each.end < END]
    racing = draw.sample(ended, min(len(ended), 2))
    boundaries = {each.end + 1 for each in racing} | {END}
    boundaries |= {draw.randrange(0, END, TICK) + TICK // 2 for _ in range(draw.randint(0, 4))}
    for process in processes:
        add_random_samples(draw, recording, process, boundaries)
    return recording.write(sorted(boundaries), racing), [0, *sorted(boundaries)]


def thin_out_at_random(draw, recording):
    """Compacts and deletes some files. Returns how many of the first traces are gone."""
    traces = recording.traces
    edges = sorted({0, len(traces), draw.randrange(len(traces)), draw.randrange(len(traces))})
    groups = [traces[first:last] for first, last in itertools.pairwise(edges)]
    compacted = [group for group in groups if draw.random() < 0.7 and recording.compact(group)]
    gone = groups[0] if len(groups) > 1 and groups[0] in compacted and draw.random() < 0.5 else []
    if gone:
        recording.delete(gone)
    for trace in traces[len(gone) :]:
        if draw.random() < 0.2:
            summary_of(trace).unlink()
    return len(gone)


class Expected:
    """The answers, computed straight from the events."""

    def __init__(self, recording, since, until):
        self._recording, self._since, self._until = recording, since, min(until, END)
        self.ranges = [r for r in recording.ranges if r.start <= self._until and r.end >= since]
        self._in_children = Counter()
        steps = [each for each in self.ranges if each.category == "step"]
        for each in self.ranges:
            holders = [each.parent]
            if not each.parent and not each.tid and each.category != "step":
                holders = [
                    s for s in steps if s.process == each.process and s.start < each.start < s.end
                ]
            for holder in holders:
                self._in_children[holder] += self._time_within(each.start, each.end)

    def _time_within(self, start, end):
        return max(min(end, self._until) - max(start, self._since), 0)

    def rows(self, key, ranges=None):
        groups = defaultdict(list)
        for each in self.ranges if ranges is None else ranges:
            groups[key(each)].append(each)
        return {name: self._row(group) for name, group in groups.items()}

    def _row(self, ranges):
        times = sorted(self._time_within(each.start, each.end) for each in ranges)
        own = sum(times) - sum(self._in_children[each] for each in ranges)
        exact = {"total": sum(times), "self": own, "min": times[0], "max": times[-1]}
        row = {f"{name}_ms": pytest.approx(ns / 1e6, abs=1e-9) for name, ns in exact.items()}
        for percent in 50, 90, 99:
            nearest_rank = times[math.ceil(len(times) * percent / 100) - 1]
            row[f"p{percent}_ms"] = pytest.approx(nearest_rank / 1e6, rel=0.01, abs=1e-6)
        return row | {"count": len(times)}

    def sampled_ms(self):
        times = Counter()
        for _, sample in self._recording.samples:
            times[sample.stack.frames[-1].function] += self._time_within(
                sample.at - sample.weight, sample.at
            )
        return {name: pytest.approx(ns / 1e6, abs=0.002) for name, ns in times.items() if ns}

    def counters(self):
        found = {}
        for process in {each[0] for each in self._recording.readings}:
            readings = [each[2:] for each in self._recording.readings if each[0] == process]
            ends = [at for at, _ in readings[1:]] + [END]
            held = [
                (self._time_within(at, end), value)
                for (at, value), end in zip(readings, ends, strict=True)
            ]
            if values := [value for time, value in held if time]:
                mean = sum(time * value for time, value in held) / sum(time for time, _ in held)
                found[process.pid] = {
                    "count": sum(self._since <= at <= self._until for at, _ in readings),
                    "min": min(values),
                    "max": max(values),
                    "last": values[-1],
                    "mean": pytest.approx(mean, abs=1e-3),
                }
        return found


def assert_same(rows, key, expected):
    wanted_keys = next(iter(expected.values()), ())
    assert {key(row): {each: row[each] for each in wanted_keys} for row in rows} == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_the_answers_are_those_of_the_events(tmp_path, seed, caplog):
    draw = random.Random(seed)
    recording, boundaries = record_at_random(draw, tmp_path)
    detail_from = boundaries[thin_out_at_random(draw, recording)]
    edges = sorted(draw.randrange(detail_from + TICK, END - TICK, TICK) | 1 for _ in range(2))
    for since, until in (None, None), draw.choice([edges, (edges[0], None), (None, edges[1])]):
        traces, expected = (
            recording.load(since, until),
            Expected(recording, since or 0, until or END),
        )
        assert_same(traces.stats(), lambda row: row["name"], expected.rows(lambda r: r.name))
        assert_same(
            traces.stats("scope"),
            lambda row: (*row["scope"], row["name"]),
            expected.rows(lambda each: each.scope),
        )
        assert_same(
            traces.stats("rank"),
            lambda row: (row["rank"], row["name"]),
            expected.rows(lambda each: (each.process.rank, each.name)),
        )
        steps = [each for each in expected.ranges if each.category == "step"]
        by_step = expected.rows(lambda each: f"step {each.args['step']}", steps)
        assert_same(traces.stats("step"), lambda row: row["name"], by_step)
        assert_same(traces.stats("counter"), lambda row: row["pid"], expected.counters())
        functions = [row for row in traces.stats("code") if row["category"] == "function"]
        assert {r["name"]: r["self_ms"] for r in functions if r["self_ms"]} == expected.sampled_ms()
    assert caplog.messages == []
