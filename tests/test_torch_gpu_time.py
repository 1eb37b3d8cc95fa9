"""GPU time and the allocator's counters, against a stand-in for CUDA's events."""

import pytest

from tests.support.pytorch import STAND_IN, start
from tests.support.traces import Trace


def on_gpu(trace):
    return [each for each in trace.ranges() if each["cat"] == "gpu_time"]


def test_steps_forward_and_backward_are_read_later_and_drawn_on_their_stream(host, daemon):
    program = start(
        host,
        STAND_IN,
        """
        model = Net()
        model.layers[0].register_forward_hook(lambda *_: gpu.work(10))
        model.layers[0].fc1.weight.register_hook(lambda _: gpu.work(20))
        train(model, 3); wait()
        gpu.ooms = 1; gpu.run(); time.sleep(0.1); nn.Tanh()(torch.ones(1))
    """,
    )
    program.reached()
    trace = Trace(*daemon.dump())
    assert not on_gpu(trace) and daemon.status()["clients"][0]["gpus"] == ["GPU-uuid-1"]
    assert [trace.counter(f"cuda1_{name}") for name in ("allocated", "peak", "reserved")] == [
        [100],
        [200],
        [500],
    ]
    program.go_on()
    program.finish()

    trace = Trace(host.export())
    timed = on_gpu(trace)
    assert [(e["name"], e["args"]["gpu_ms"]) for e in timed] == [
        ("step", 30),
        ("Net", 10),
        ("backward", 20),
    ] * 3
    assert {trace.threads()[e["tid"]] for e in timed} == {"cuda:1 stream 0x7"}
    launched = [e for e in trace.ranges("Net") if e["cat"] == "operator"]
    for cpu, gpu in zip(launched, timed[1::3], strict=True):
        assert gpu["ts"] >= cpu["ts"] and gpu["dur"] >= 10_000
    depths = {(s["name"], s["depth"]) for s in trace.slices() if s["category"] == "gpu_time"}
    assert depths == {("step", 0), ("Net", 1), ("backward", 1)}
    assert trace.processes()[program.pid]["gpus"] == ["GPU-uuid-1"]
    assert len(trace.marks("out of memory")) == 1 and trace.lost() == {}


def test_gpu_true_without_instrument_across_streams_and_in_a_capture(host, daemon):
    start(
        host,
        """
        import profd
        with profd.range("before any GPU", gpu=True): pass
    """,
        STAND_IN,
        """
        with profd.op("outer", gpu=True), profd.op("inner", gpu=True): gpu.work(1)
        first, second = profd.start_range("first", gpu=True), profd.start_range("second", gpu=True)
        gpu.work(2); profd.end_range(first); gpu.work(3); profd.end_range(second)
        with profd.range("crosses", gpu=True):
            gpu.current = 8; profd.push_range("pushed", gpu=True); gpu.work(4); profd.pop_range()
        gpu.capturing = True
        with profd.range("captured", gpu=True): pass
        gpu.capturing = False
        if not os.fork(): sys.exit()
        os.wait(); gpu.run()
        with profd.range("never reached", gpu=True): pass
    """,
        torch=False,
    ).finish()
    trace = Trace(*daemon.dump())
    assert {e["name"]: (e["args"]["gpu_ms"], e["ph"]) for e in on_gpu(trace)} == {
        "outer": (1, "X"),
        "outer.inner": (1, "X"),
        "first": (2, "b"),
        "second": (5, "X"),
        "crosses": (4, "b"),
        "pushed": (4, "X"),
    }
    assert trace.slices() and trace.lost() == {"gpu_time_unread": 1} and "PyTorch" not in daemon.log


def test_gpu_true_loads_no_torch(record):
    trace = record("with profd.range('x', gpu=True): pass\nassert 'torch' not in sys.modules")
    assert trace.names() == ["x"] and trace.lost() == {}


def test_collectives_that_are_queued_on_a_gpu_stay_open_until_the_gpu_has_done_them(host, daemon):
    source = """
        import torch.distributed as dist
        from profd.torch import communication, gpu_time
        communication._is_queued = lambda *_: True
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        work = dist.all_reduce(torch.ones(4), async_op=True); gpu.work(30); work.wait()
        dist.broadcast(torch.ones(1), 0, async_op=True)
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: (dist.barrier(async_op=True), gpu.work(20), None)[-1])
        x.sum().backward(); wait()
        gpu.run(); time.sleep(0.3); gpu_time.read(); wait()
        dist.all_reduce(torch.ones(1)); Event.query = None; gpu_time.read(); wait()
    """
    program = start(host, STAND_IN, source, env={"GLOO_SOCKET_IFNAME": "lo"})
    program.reached()
    assert daemon.open_ranges() == ["all_reduce", "barrier"]
    program.advance()
    assert daemon.open_ranges() == []
    trace = Trace(*daemon.dump())
    for name, milliseconds in ("all_reduce", 30), ("barrier", 20):
        launched, timed = sorted(trace.ranges(name), key=lambda each: each["cat"])
        assert (launched["args"]["timed"], timed["args"]["gpu_ms"]) == ("wait", milliseconds)
        assert launched["ts"] + launched["dur"] == pytest.approx(
            timed["ts"] + timed["dur"], abs=0.01
        )
    assert trace.one("broadcast")["args"]["timed"] == "launch"

    program.advance()
    assert daemon.open_ranges() == [] and Trace(*daemon.dump()).lost() == {"gpu_time_unread": 1}
    assert "no GPU time with PyTorch" in daemon.log
