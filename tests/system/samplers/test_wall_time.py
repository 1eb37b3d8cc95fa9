"""A thread's samples add up to its wall time, as running, runnable and waiting."""

from collections import Counter, namedtuple
from contextlib import closing

import pytest

from tests.support.host import Host
from tests.support.sampling import Collector, inside, sampling_daemon
from tests.support.traces import Trace

pytestmark = pytest.mark.xdist_group("wall_time")

# What may still be owed to later samples in one state, plus one period of eBPF's.
MAX_ERROR_SECONDS = 0.26

Run = namedtuple("Run", "samples export running runnable")


@pytest.fixture(scope="module")
def run(sampler):
    """The samples of a program that shares its core, and what the kernel told it of its time."""

    def has_enough(samples):
        wanted = {("work", "running"): 3, ("work", "runnable"): 3, ("nap", "waiting"): 5}
        return all(sum(map(inside(*key), samples)) >= count for key, count in wanted.items())

    with closing(Host()) as host:
        collector = Collector(sampling_daemon(host, sampler, rate=19))
        program = host.start("samplers/shares_a_core")
        program.reached()
        collector.wait_for(1, inside("before", "waiting"))
        before = list(map(float, program.advance().split()))
        collector.wait_until(has_enough)
        after = list(map(float, program.advance().split()))
        collector.wait_for(1, inside("after", "waiting"))
        export = Trace(host.export())
        host.kill_processes()
        samples = sorted(export.samples(), key=lambda sample: sample.at)
        yield Run(samples, export, after[0] - before[0], after[1] - before[1])


def seconds_by_state(samples):
    seconds = Counter()
    for sample in samples:
        seconds[sample.args["state"]] += sample.args["weight"] / 1e6
    return seconds


def test_the_weights_add_up_to_the_time_that_they_span(run):
    span = (run.samples[-1].at - run.samples[0].at) / 1e6
    total = seconds_by_state(run.samples[1:]).total()
    assert total == pytest.approx(span, abs=MAX_ERROR_SECONDS)


def test_running_and_runnable_time_agree_with_the_kernel(run):
    seconds = seconds_by_state(run.samples)
    assert seconds["running"] == pytest.approx(run.running, abs=MAX_ERROR_SECONDS)
    assert seconds["runnable"] == pytest.approx(run.runnable, abs=MAX_ERROR_SECONDS)


def test_the_last_sample_is_where_the_thread_still_is(run):
    assert "after" in run.samples[-1].functions


def test_perfetto_keeps_every_slice(run):
    (rows,) = run.export.query("select name from slice where category = 'sample'")
    assert len(rows) == sum(each.get("cat") == "sample" for each in run.export.events)
    assert any(row["name"].startswith("runnable at ") for row in rows)
