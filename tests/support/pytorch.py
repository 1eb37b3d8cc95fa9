"""Running PyTorch programs, which know nothing of profd unless they say so."""

import sys
import textwrap
from importlib.util import find_spec

from profd.launch.environment import recording_environment
from tests.support.traces import require

PRELUDE = """\
import copy, os, pickle, sys, time
import torch
from torch import nn
torch.set_num_threads(1); torch.manual_seed(0)
def wait(word="waiting"):
    print(word, flush=True)
    sys.stdin.readline()
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)
    def forward(self, x): return self.act(self.fc2(self.act(self.fc1(x))) * x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])
    def forward(self, x):
        for layer in self.layers: x = layer(x)
        return x
def train(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).sum()
        loss.backward()
        optimizer.step()
    return loss
"""
BLOCK = ["", ".fc1", ".act", ".fc2", ".act#1"]
NET = ["Net", *(f"Net.layers.{n}{part}" for n in range(2) for part in BLOCK)]

# Only the GPU is a stand-in. Its work takes no time until `gpu.run()` lets it catch up.
STAND_IN = """
import types
class gpu:
    clock, done, events, current, capturing, ooms = 0.0, 0, 0, 7, False, 0
    def work(ms): gpu.clock += ms
    def run(): time.sleep(gpu.clock / 1000); gpu.done = gpu.events
class Event:
    def __init__(self, enable_timing): assert enable_timing
    def record(self, stream):
        assert not gpu.capturing
        gpu.events += 1; self.number, self.at = gpu.events, gpu.clock
    def query(self):
        assert not gpu.capturing
        return self.number <= gpu.done
    def elapsed_time(self, other):
        assert self.query() and other.query()
        return other.at - self.at
    def synchronize(self): os._exit(9)
def current_stream(device):
    assert device == 1
    return types.SimpleNamespace(cuda_stream=gpu.current)
sizes = lambda n: {"all": {"current": n, "peak": 2 * n}}
vars(torch.cuda).update(
    Event=Event, current_stream=current_stream, is_initialized=lambda: True, device_count=lambda: 2,
    current_device=lambda: 0, is_current_stream_capturing=lambda: gpu.capturing,
    get_device_properties=lambda n: types.SimpleNamespace(uuid=f"uuid-{n}"),
    memory_stats_as_nested_dict=lambda n: {"num_ooms": gpu.ooms, "allocated_bytes": sizes(100), "reserved_bytes": sizes(500)})
torch._C._cuda_hasPrimaryContext = lambda device: device == 1
"""


def script(host, *sources):
    require(find_spec("torch"), "PyTorch")
    path = host.root / f"train{len(list(host.root.glob('train*.py')))}.py"
    path.write_text(PRELUDE + "\n".join(map(textwrap.dedent, sources)))
    return path


def start(host, *sources, job="job", torch=True, env=None):
    """As `profctl run --torch` would."""
    environment = recording_environment({}, host.socket, job, torch)
    return host.spawn(sys.executable, script(host, *sources), env=environment | (env or {}))


def operators(trace, pid=None):
    return [e["name"] for e in trace.ranges() if e["cat"] == "operator" and pid in (None, e["pid"])]


def inside(trace, outer):
    return [
        each
        for each in trace.ranges()
        if each["pid"] == outer["pid"] and outer["ts"] < each["ts"] < outer["ts"] + outer["dur"]
    ]
