"""Each sampler at 99 Hz beside py-spy: its own CPU, and how much it slows the program."""

import signal
import statistics
import time
from collections import defaultdict

from benchmarks.report import show
from benchmarks.usage import cpu_clock, cpu_seconds
from tests.support.host import BIN, until

RATE, ROUNDS, SECONDS = 99, 9, 4
# Five threads, 30 frames deep: one always has work, and the others wake 20 times a second.
PROGRAM = """
    import json, re
    RECORD = {"text": "profd " * 20, "numbers": list(range(50))}
    def parse(text): return len(re.findall(r"\\w+", json.loads(text)["text"]))
    def one(): return parse(json.dumps(RECORD)) + sum(x * x for x in range(50))
    def work(): return sum(one() for _ in range(20))
    def nested(depth, function): return nested(depth - 1, function) if depth else function()
    def helper():
        while True: work(); time.sleep(0.05)
    def main():
        while seconds := float(input()):
            turns, end = 0, time.monotonic() + seconds
            while time.monotonic() < end: work(); turns += 1
            print(turns, flush=True)
    profd.mark("start")
    for _ in range(4): threading.Thread(target=nested, args=(25, helper), daemon=True).start()
    nested(25, main)
"""


def _turns(program, seconds):
    print(seconds, file=program.stdin, flush=True)
    return int(program.reached())


def _round(program, clock):
    """The sampler's share of a core, and the program's turns."""
    _turns(program, 0.5)
    before, began = clock(), time.monotonic()
    turns = _turns(program, SECONDS)
    return (clock() - before) / (time.monotonic() - began) * 100, turns


def _with_py_spy(host, program, *flags):
    words = f"record --pid {program.pid} --rate {RATE} --format raw --output spy.txt".split()
    spy = host.spawn(BIN / "py-spy", *words, *flags, preexec_fn=_allow_interrupt)
    try:
        return _round(program, lambda: cpu_clock(spy.pid))
    finally:
        spy.send_signal(signal.SIGINT)
        spy.wait()


def _allow_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def measure(host):
    daemon = host.daemon(sample_rate=RATE)
    samplers = ["off", "poll"]
    if (found := daemon.status()["sampler"])["backend"] == "ebpf":
        samplers.append("ebpf")
    else:
        print(f"  no eBPF: {found['reason']}")
    program, results = host.python(PROGRAM), defaultdict(list)
    until(lambda: daemon.status()["clients"])
    for _ in range(ROUNDS):
        for sampler in reversed(samplers):
            daemon.configure(sampler=sampler)
            results[sampler].append(_round(program, lambda: cpu_seconds(daemon)))
            if sampler == "poll":
                polled_at = daemon.status()["clients"][0]["sampler"]["rate"]
        results["py-spy"].append(_with_py_spy(host, program))
        results["py-spy --nonblocking"].append(_with_py_spy(host, program, "--nonblocking"))

    cpu = {name: statistics.median(cpu for cpu, _ in rounds) for name, rounds in results.items()}
    for name, rounds in results.items():
        whole = "" if name.startswith("py-spy") else ", the whole daemon"
        show(f"CPU of {name}{whole}", cpu[name], "% core")
        if name != "off":
            pairs = zip(results["off"], rounds, strict=True)
            slowdowns = [(free / turns - 1) * 100 for (_, free), (_, turns) in pairs]
            show("  the program's slowdown", statistics.median(slowdowns), "%")
            show("  its spread between quartiles", _spread(slowdowns), "%")
    show("Rate that poll kept to", polled_at, "Hz")
    if "ebpf" in cpu:
        best = min(cpu["py-spy"], cpu["py-spy --nonblocking"])
        show("py-spy's cheaper form against ebpf", best / cpu["ebpf"], "x", at_least=10)


def _spread(values):
    low, _, high = statistics.quantiles(values)
    return high - low
