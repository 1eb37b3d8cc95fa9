"""Each sampler at 99 Hz beside py-spy: its own CPU, and the time that it takes from the program."""

import contextlib
import signal
import statistics
import time
from collections import defaultdict
from functools import partial

from benchmarks.paths import command_of
from benchmarks.report import show
from benchmarks.usage import cpu_clock, cpu_seconds
from tests.support.host import BIN, until

RATE = 99  # samples a second
ROUNDS = 5  # the samplers take turns, so that a change in the machine's speed reaches them all
SECONDS = 3  # of work in each turn
DEEP_THREADS = 200
DEEP_FRAMES = 100
SETTLING = 25  # seconds, in which the sampler finds its rates
BUDGET_SECONDS = 60  # so that each has one rotation, with its summary


def _call(program, call):
    """Has programs/sampled_threads.py evaluate a call, and returns the result as text."""
    print(call, file=program.stdin, flush=True)
    return program.reached()


def _round(program, clock, after_work=lambda: None):
    """The sampler's share of a core, and the share of the program's time that was taken."""
    _call(program, "busy(1)")
    before = clock()
    began = time.monotonic()
    _call(program, f"busy({SECONDS})")
    cpu = (clock() - before) / (time.monotonic() - began) * 100
    after_work()
    return cpu, float(_call(program, f"watch({SECONDS / 2})"))


@contextlib.contextmanager
def _py_spy(host, program, *flags):
    words = f"record --pid {program.pid} --rate {RATE} --format raw --output spy.txt".split()
    allow_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    spy = host.spawn(BIN / "py-spy", *words, *flags, preexec_fn=allow_interrupt)
    try:
        yield partial(cpu_clock, spy.pid)
    finally:
        spy.send_signal(signal.SIGINT)
        spy.wait()


def measure_budget(host):
    """All that sampling adds to the daemon's CPU, beside a program that is too costly to sample."""
    daemon = host.daemon(sampler="off")
    program = host.spawn(*command_of("sampled_threads", DEEP_THREADS, DEEP_FRAMES))
    print("busy(10_000)", file=program.stdin, flush=True)
    cpu = {}
    for name in "off", "auto", "poll":
        daemon.configure(sampler=name)
        time.sleep(SETTLING)
        before = cpu_seconds(daemon)
        time.sleep(BUDGET_SECONDS)
        cpu[name] = (cpu_seconds(daemon) - before) / BUDGET_SECONDS * 100
        if sampler := name != "off" and daemon.status()["clients"][0]["sampler"]:
            title = f"{sampler['backend']} adds, beside {DEEP_THREADS} threads"
            show(title, cpu[name] - cpu["off"], "% core", at_most=5)
            print(f"    {sampler['reason']}")


def measure(host):
    daemon = host.daemon(sample_rate=RATE)
    samplers = ["poll", "off"]
    if (found := daemon.status()["sampler"])["backend"] == "ebpf":
        samplers.insert(0, "ebpf")
    else:
        print(f"  no eBPF: {found['reason']}")
    program = host.spawn(*command_of("sampled_threads"))
    results = defaultdict(list)
    rates = []
    until(lambda: daemon.status()["clients"])

    def note_rate():
        if (sampler := daemon.status()["clients"][0]["sampler"]) and sampler["backend"] == "poll":
            rates.append(sampler["rate"])

    for _ in range(ROUNDS):
        for name in samplers:
            daemon.configure(sampler=name)
            results[name].append(_round(program, partial(cpu_seconds, daemon), note_rate))
        for name in "py-spy", "py-spy --nonblocking":
            with _py_spy(host, program, *name.split()[1:]) as clock:
                results[name].append(_round(program, clock))

    cpu = {}
    for name, rounds in results.items():
        cpu[name], taken = map(statistics.median, zip(*rounds, strict=True))
        show(
            f"CPU of {name}{'' if 'py-spy' in name else ', the whole daemon'}", cpu[name], "% core"
        )
        show("  time taken from a running thread, by anything", taken, "%")
    show("Rate that poll kept to", statistics.median(rates), "Hz")
    if "ebpf" in cpu:
        best = min(cpu["py-spy"], cpu["py-spy --nonblocking"])
        show("py-spy's cheaper form against ebpf", best / cpu["ebpf"], "x", at_least=20)
