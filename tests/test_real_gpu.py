"""`make test-gpu`: profd against nvidia-smi. Run it on GPUs that are idle or under a steady load."""

import json
import shutil
import subprocess

import pytest

from tests.support import pytorch
from tests.support.host import until
from tests.support.traces import Trace

pytestmark = pytest.mark.gpu

MIB = 2**20
# nvidia-smi's field -> profd's counter, the factor between them, and how far they may differ
FIELDS = {
    "memory.total": ("memory_total", MIB, {"abs": MIB}),
    "memory.used": ("memory_used", MIB, {"abs": 64 * MIB}),
    "utilization.gpu": ("utilization", 1, {"abs": 15}),
    "power.draw": ("power", 1, {"rel": 0.2, "abs": 10}),
    "enforced.power.limit": ("power_limit", 1, {"abs": 1}),
    "temperature.gpu": ("temperature", 1, {"abs": 3}),
    "clocks.mem": ("memory_clock", 1, {"rel": 0.1}),
    "clocks.sm": ("sm_clock", 1, {"rel": 0.25}),
    "ecc.errors.corrected.volatile.total": ("ecc_corrected", 1, {"abs": 0}),
}


def nvidia_smi():
    query = f"--query-gpu=uuid,{','.join(FIELDS)}"
    text = subprocess.check_output(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True
    )
    rows = (line.split(", ") for line in text.splitlines())
    return {uuid: dict(zip(FIELDS, values, strict=True)) for uuid, *values in rows}


def test_counters_agree_with_nvidia_smi(host):
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU and nvidia-smi")
    daemon = host.daemon(gpu_period="100ms")
    until(lambda: (gpus := daemon.status()["gpus"]) and all(gpu["counters"] for gpu in gpus))
    theirs, trace = nvidia_smi(), Trace(*daemon.dump())
    pids = {process["uuid"]: pid for pid, process in trace.processes().items() if "uuid" in process}
    assert pids.keys() == theirs.keys()
    for uuid, values in theirs.items():
        for field, (counter, factor, tolerance) in FIELDS.items():
            ours = trace.counter(counter, pids[uuid])[-1:]
            is_known = not values[field].startswith("[")  # as in [N/A]
            assert ours == (
                [pytest.approx(float(values[field]) * factor, **tolerance)] if is_known else []
            ), field


@pytest.mark.gpu
def test_gpu_time_agrees_with_a_synchronized_clock(host, daemon):
    program = pytorch.start(
        host,
        """
        import json, profd
        if not torch.cuda.is_available(): sys.exit(print("null"))
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        x = torch.randn(8192, 8192, device="cuda"); x @ x; torch.cuda.synchronize()
        profd.cuda_profiler_start(); began = time.monotonic()
        with profd.range("products", gpu=True):
            for _ in range(20): x @ x
        torch.cuda.synchronize(); print(json.dumps((time.monotonic() - began) * 1000)); profd.cuda_profiler_stop()
        torch.distributed.all_reduce(x); torch.distributed.all_reduce(x, async_op=True).wait()
        model, graph, rows = Net().cuda(), torch.cuda.CUDAGraph(), torch.ones(4, 8, device="cuda")
        model(rows).sum().backward()
        with torch.no_grad(), torch.cuda.graph(graph): model(rows)
        graph.replay(); torch.cuda.synchronize(); time.sleep(0.2); model(rows); torch.cuda.synchronize()
        torch.distributed.destroy_process_group()
    """,
        env={"NCCL_SOCKET_IFNAME": "lo"},
    )
    output, errors = program.communicate()
    assert program.returncode == 0, errors
    if (milliseconds := json.loads(output.splitlines()[-1])) is None:
        pytest.skip("needs a GPU, and a CUDA build of PyTorch")
    trace = Trace(*daemon.dump())
    timed = [each for each in trace.ranges() if each["cat"] == "gpu_time"]
    assert timed[0]["args"]["gpu_ms"] == pytest.approx(milliseconds, rel=0.05)
    assert [each["name"] for each in timed] == [
        "products",
        "all_reduce",
        "all_reduce",
        "Net",
        "backward",
        "Net",
    ]
    assert trace.processes()[program.pid]["gpus"][0] in host.run("nvidia-smi", "-L").stdout
    assert trace.counter("cuda0_allocated") and trace.slices() and "PyTorch" not in daemon.log
