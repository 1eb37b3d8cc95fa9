"""Exporting samples: `--format folded`, `--format speedscope`, and a window of time."""

import gzip
import json
from collections import Counter
from contextlib import closing

import pytest

from tests.support.analysis import call_export, call_profctl
from tests.support.host import Host, SharesOneHost
from tests.support.paths import PROGRAMS, line_of
from tests.support.sampling import Collector, inside, start_unmodified
from tests.support.traces import Trace

pytestmark = pytest.mark.xdist_group("flame_graphs")

PROGRAM = PROGRAMS / "analysis/spins_and_sleeps.py"
SPIN_LINE = line_of(PROGRAM, "while True")


def total_weight_us(samples, function, state="running"):
    chosen = filter(inside(function, state), samples)
    return sum(sample.args["weight"] for sample in chosen if sample.functions[-1] == function)


class TestWithSamples(SharesOneHost):
    @pytest.fixture(scope="class")
    @classmethod
    def samples(cls, host):
        daemon = host.daemon(sampler="poll", sample_rate=200)
        # A semicolon separates the frames of a folded stack, so this name must be changed there.
        script = host.copy_program("analysis/spins_and_sleeps").rename(host.root / "a;b.py")
        program = start_unmodified(host, script)
        collector = Collector(daemon)
        collector.wait_for(50, inside("spin"))
        collector.wait_for(2, inside("asleep", "waiting"))
        daemon.stop()
        program.kill()
        return Trace(*host.files()).samples()

    @pytest.fixture(scope="class")
    @classmethod
    def folded_ms(cls, host, samples):
        host.profctl("export", "--format", "folded", "-o", "out.txt.gz")
        lines = gzip.decompress((host.root / "out.txt.gz").read_bytes()).decode().splitlines()
        return {stack: int(ms) for stack, _, ms in (line.rpartition(" ") for line in lines)}

    @pytest.fixture(scope="class")
    @classmethod
    def speedscope(cls, host, samples):
        host.profctl("export", "--format", "speedscope", "-o", "out.json")
        return json.loads((host.root / "out.json").read_text())

    def test_a_folded_stack_has_its_process_thread_lines_and_time(self, host, samples, folded_ms):
        script = host.root / "a,b.py"
        entry_point = line_of(PROGRAM, "# the entry point")
        stack = f"a,b.py;MainThread;<module> ({script}:{entry_point});spin ({script}:{SPIN_LINE})"
        assert folded_ms[stack] == round(total_weight_us(samples, "spin") / 1000)

    def test_a_folded_stack_that_waits_says_so(self, host, samples, folded_ms):
        ending = f"asleep ({host.root / 'a,b.py'}:{line_of(PROGRAM, 'time.sleep')});(waiting)"
        (ms,) = (ms for stack, ms in folded_ms.items() if stack.endswith(ending))
        assert ms == round(total_weight_us(samples, "asleep", "waiting") / 1000)

    def test_speedscope_gets_a_profile_for_each_thread(self, speedscope):
        profiles = speedscope["profiles"]
        assert len(profiles) == 2
        assert profiles[0]["name"].endswith("MainThread")
        for profile in profiles:
            assert (profile["type"], profile["endValue"]) == ("sampled", sum(profile["weights"]))

    def test_speedscope_gets_the_file_and_line_of_a_frame(self, host, speedscope):
        frame = {"name": "spin", "file": str(host.root / "a;b.py"), "line": SPIN_LINE}
        assert frame in speedscope["shared"]["frames"]

    def test_speedscope_gets_the_weight_of_every_sample(self, samples, speedscope):
        frames = speedscope["shared"]["frames"]
        totals = Counter()
        for profile in speedscope["profiles"]:
            for stack, weight in zip(profile["samples"], profile["weights"], strict=True):
                totals[frames[stack[-1]]["name"]] += weight
        assert totals["spin"] == total_weight_us(samples, "spin")
        assert totals.total() == sum(sample.args["weight"] for sample in samples)

    def test_a_window_keeps_the_samples_that_were_taken_in_it(self, host, samples):
        whole = Trace(call_export(host))
        times_us = sorted(sample.at for sample in whole.samples())

        def time_after_sample(index):
            halfway_ns = round((times_us[index] + times_us[index + 1]) * 500)
            seconds, ns = divmod(whole.document["baseTimeNanoseconds"] + halfway_ns, 10**9)
            return f"{seconds}.{ns:09}"

        window = "--since", time_after_sample(9), "--until", time_after_sample(29)
        part = Trace(call_export(host, *window))
        assert len(part.samples()) == 20
        part.query()  # Perfetto finds no problem in it.


class TestWithoutSamples:
    @pytest.fixture(scope="class")
    @classmethod
    def host(cls):
        """It has recorded only a range x, whose category is that of samples."""
        with closing(Host()) as host:
            host.daemon(sampler="off")
            host.start("analysis/single_range", "x", "sample").finish()
            yield host

    def test_folded_stacks_are_an_error_and_no_file_is_written(self, host):
        result = call_profctl(host, "export", "--format", "folded", "-o", "stacks.txt", code=1)
        assert "hold no samples" in result.stderr
        assert not list(host.root.glob("*stacks.txt*"))

    def test_a_range_in_the_category_sample_stays_a_range(self, host):
        assert Trace(call_export(host)).names() == ["x"]

    def test_folded_stacks_cannot_hold_source(self, host):
        result = call_profctl(host, "export", "--format", "folded", "--source", "-o", "f", code=2)
        assert "leave out --source" in result.stderr
