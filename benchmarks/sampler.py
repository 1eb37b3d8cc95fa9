"""Each sampler at 99 Hz beside py-spy: its own CPU, and the time that it takes from the program."""

import contextlib
import signal
import statistics
import time
from collections import defaultdict
from functools import partial

from benchmarks.report import show
from benchmarks.usage import cpu_clock, cpu_seconds
from tests.support.host import BIN, until

RATE, ROUNDS, SECONDS = 99, 5, 3
# Five threads, 30 frames deep. In `busy`, one always has work, and four wake 20 times a second.
# A machine's speed drifts by far more than a sampler costs, so `watch` measures the slowdown
# directly: it reads the clock in a loop, and adds up the gaps.
PROGRAM = """
    import json, re, statistics
    RECORD = {"text": "profd " * 20, "numbers": list(range(50))}
    def parse(text): return len(re.findall(r"\\w+", json.loads(text)["text"]))
    def one(): return parse(json.dumps(RECORD)) + sum(x * x for x in range(50))
    def work(): return sum(one() for _ in range(20))
    def nested(depth, function): return nested(depth - 1, function) if depth else function()
    def helper():
        while is_busy.wait(): work(); time.sleep(0.05)
    def busy(seconds):
        is_busy.set(); end = time.monotonic() + seconds
        while time.monotonic() < end: work()
        is_busy.clear()
    def taken(window=10**8, clock=time.monotonic_ns):
        last, gaps = clock(), 0
        end = last + window
        while last < end:
            now = clock()
            if now - last > 1500: gaps += now - last
            last = now
        return gaps / window * 100
    def watch(seconds): return statistics.median(taken() for _ in range(round(seconds * 10)))
    def main():
        while True: print(eval(input()), flush=True)
    is_busy = threading.Event(); profd.mark("start")
    for _ in range(4): threading.Thread(target=nested, args=(25, helper), daemon=True).start()
    nested(25, main)
"""


def _do(program, call):
    print(call, file=program.stdin, flush=True)
    return program.reached()


def _round(program, clock, after_work=lambda: None):
    """The sampler's share of a core, and the share of the program's time that was taken."""
    _do(program, "busy(1)")
    before, began = clock(), time.monotonic()
    _do(program, f"busy({SECONDS})")
    cpu = (clock() - before) / (time.monotonic() - began) * 100
    after_work()
    return cpu, float(_do(program, f"watch({SECONDS / 2})"))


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


def measure(host):
    daemon = host.daemon(sample_rate=RATE)
    samplers = ["poll", "off"]
    if (found := daemon.status()["sampler"])["backend"] == "ebpf":
        samplers.insert(0, "ebpf")
    else:
        print(f"  no eBPF: {found['reason']}")
    program, results, rates = host.python(PROGRAM), defaultdict(list), []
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
        show("py-spy's cheaper form against ebpf", best / cpu["ebpf"], "x", at_least=10)
