"""Layers, forward and backward, and that the program computes just what it did."""

import json
import sys
import threading
from collections import Counter

import pytest

from profd.client import _native
from tests.support.pytorch import NET, inside, operators, script, start
from tests.support.traces import Trace


@pytest.fixture
def run(host, daemon):
    def run(*sources, **options):
        output = start(host, *sources, **options).finish()
        trace = Trace(*daemon.dump())
        assert trace.lost() == {} and "with PyTorch" not in daemon.log
        trace.output = output
        return trace

    return run


def test_every_step_has_the_same_layers_forward_and_backward(host, run):
    trace = run(
        "model = Net(); train(model, 3)\nwith torch.no_grad():\n for _ in range(2): model(torch.ones(1, 8))"
    )
    backward = [
        "Net",
        *(
            f"Net.layers.{n}{part}"
            for n in (1, 0)
            for part in ["", ".act#1", ".fc2", ".act", ".fc1"]
        ),
    ]
    assert operators(trace) == (NET + [f"{name}.backward" for name in backward]) * 3 + NET * 2
    parents = {each["name"]: each["parent"] for each in trace.slices()}
    assert parents["Net.layers.1.fc2"] == "Net.layers.1"
    assert parents["Net.layers.1.fc2.backward"] == "Net.layers.1.backward"
    assert (parents["Net.layers.1.backward"], parents["Net.backward"]) == (
        "Net.backward",
        "backward",
    )
    assert (
        trace.ranges("Net.layers.0")[0]["args"].items()
        >= {"op": "Block", "parameters": 144}.items()
    )
    sites = trace.call_sites()
    assert sites["Net.layers.0"].function.endswith("forward") and "backward" in sites
    assert not [
        each for each in sites.values() if "/profd/" in each.file or "contextlib" in each.file
    ]

    steps = trace.ranges("step")
    assert [step["args"]["step"] for step in steps] == [0, 1, 2]
    for step in steps:
        names = [e["name"] for e in inside(trace, step) if e["cat"] not in ("operator", "gc")]
        assert names == ["zero_grad", "backward", "SGD.step"]


def test_names_of_models_that_are_odd(run):
    trace = run("""
        import dataclasses, gc, weakref
        class Odd(nn.Module):
            def forward(self, x, module=None): return self.extra(nn.Tanh()(x)) if hasattr(self, "extra") else x
        x, first = torch.ones(1, 8), Block()
        second = copy.deepcopy(pickle.loads(pickle.dumps(first)))
        first.fc1(x); first(x); second.fc1(x); first.fc1(x)
        for _ in range(2): nn.MSELoss()(x, x)
        odd = Odd(); odd(x, module=1); odd.extra = nn.LazyLinear(2); odd(x); odd(x)
        type("Unhashable", (nn.Tanh,), {"__hash__": None})()(x)
        gone = weakref.ref(first); del first; assert gone() is None
    """)
    assert operators(trace) == [
        *[
            "Block.fc1",
            "Block",
            "Block.fc1",
            "Block.act",
            "Block.fc2",
            "Block.act#1",
            "Linear",
            "Block.fc1",
        ],
        *["MSELoss", "MSELoss", "Odd"],
        *["Odd", "Odd.Tanh", "Odd.extra"] * 2,
        "Unhashable",
    ]
    assert [each["args"]["parameters"] for each in trace.ranges("Odd.extra")] == [None, 18]
    assert not trace.ranges("step")


def test_a_pass_that_departs_from_those_before_has_its_own_names(run):
    orders = ["abc"] * 3 + ["acb", "aab", "aab", "aab", "bab", "cab", "", "abc"]
    trace = run(f"""
        class Any(nn.ModuleDict):
            def forward(self, order, x):
                for name in order: x = self[name](x)
                return x + 1
        model = Any({{name: nn.Tanh() for name in "abc"}})
        for order in {orders}: model(order, torch.ones(1, requires_grad=True)).backward()
        for name in "def":  # each may be given the address of the one before
            model[name] = nn.Tanh()
            for _ in range(3): model(name, torch.ones(1, requires_grad=True)).backward()
            del model[name]
    """)
    expected = []
    for order in [*orders, *"dddeeefff"]:
        names = [f"Any.{name}" + "#1" * (name in order[:n]) for n, name in enumerate(order)]
        expected += ["Any", *names, *(f"{name}.backward" for name in ["Any", *names[::-1]])]
    assert operators(trace) == expected


def test_threads_that_share_a_model_number_their_own_calls_and_leave_nothing(run):
    trace = run("""
        import gc, threading
        sys.setswitchinterval(1e-5); model = Net(); model(torch.ones(8))
        def work():
            for _ in range(50): model(torch.ones(8))
        threads = [threading.Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        places = lambda: (gc.collect(), sum(type(each).__name__ == "Place" for each in gc.get_objects()))[1]
        def on_a_new_thread():
            other = threading.Thread(target=lambda: [each(torch.ones(8)) for each in [Block()] * 3])
            other.start(); other.join()
        on_a_new_thread(); before = places()  # the latest model's names stay until the next is named
        for _ in range(3): on_a_new_thread()
        places(); print(places() - before)
    """)
    by_thread = {}
    for each in trace.ranges():
        if each["name"].startswith("Net"):
            by_thread.setdefault(each["tid"], []).append(each["name"])
    assert sorted(by_thread.values()) == [NET, *[NET * 50] * 4]
    assert int(trace.output) == 0


def test_backward_reaches_back_over_the_last_20_000_calls(run):
    trace = run("""
        class Loop(nn.Module):
            def forward(self, x):
                for _ in range(60_000): x = cell(x) + 0
                return x
        cell = nn.Tanh(); Loop()(torch.ones(1, requires_grad=True)).backward()
    """)
    counts = Counter(name.endswith(".backward") for name in operators(trace) if "Tanh" in name)
    assert counts[False] == 60_000 and 20_000 <= counts[True] <= 25_000


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(20_000): x = cell(x)\nx.backward()",
        "y = x\nfor _ in range(20_000): x, y = cell(x), y + 0\n(x + y).backward()",
        "for n in range(20_000): x = cell(x); kept = x if n == 19_000 else kept\nx.backward()",
        "for _ in range(12):\n for _ in range(800): x = cell(x)\n x.backward(retain_graph=True)",
        "for _ in range(8000):\n x = cell(x)\n for _ in range(204): x.view(-1)\nx.backward()",
    ],
    ids=["a chain", "two chains", "freed from the middle", "grown over many passes", "a stride"],
)
def test_a_deep_graph_is_freed_whole_on_a_small_stack(run, source):
    trace = run(f"""
        import threading, weakref
        def work():
            leaf = torch.ones(1, requires_grad=True)
            names = dict(cell=nn.Tanh(), x=leaf, kept=None)
            exec({source!r}, names)
            leaf = weakref.ref(leaf)
            del names["x"]
            names.clear()
            print(leaf())
        threading.stack_size(512 * 1024)
        thread = threading.Thread(target=work); thread.start(); thread.join()
    """)
    assert trace.output == "None\n" and trace.ranges("Tanh.backward")


@pytest.mark.parametrize(
    "forward",
    [
        "self.parts[:5](x)",
        "nn.Sequential(self.parts, nn.Tanh())(x)",
        "self.unfinished(x)",
        "self.renew(); [self.parts(x) for _ in range(3)]",
    ],
    ids=["a slice", "a new wrapper", "an unused lazy layer", "parts that come and go"],
)
def test_callers_that_last_one_pass_leave_nothing(run, forward):
    trace = run(f"""
        import gc
        class Unfinished(nn.Module):
            def forward(self, x): return self.used(x)
        class Model(nn.Module):
            def renew(self):
                oldest, *_, newest = self.parts._modules
                delattr(self.parts, oldest); self.parts.add_module(str(int(newest) + 1), nn.Tanh())
            def forward(self, x): {forward}
        model = Model(); model.parts = nn.Sequential(*(nn.Tanh() for _ in range(6)))
        model.unfinished = Unfinished()
        model.unfinished.used, model.unfinished.unused = model.parts, nn.LazyLinear(1)
        if "unfinished" not in {forward!r}: del model.unfinished
        for number in range(1000): model(torch.ones(1, requires_grad=number < 5))
        gc.collect(); gc.collect()
        print(sum(type(each).__name__ == "Place" for each in gc.get_objects()))
    """)
    assert int(trace.output) < 300 and len(trace.ranges("Model")) == 1000


def test_a_finalizer_may_call_modules_at_any_point(run):
    trace = run("""
        import gc, threading
        nest = lambda depth: nn.Sequential(nest(depth - 1)) if depth else nn.Tanh()
        deep, x = nest(12), torch.ones(1)
        class Garbage:
            def __init__(self): self.cycle = self
            def __del__(self): deep(x)
        class Twice(nn.Module):
            def __init__(self): super().__init__(); self.act = nn.Tanh()
            def forward(self, threshold):
                if threshold:
                    gc.collect(0); no_spare_dicts = [{} for _ in range(100)]; gc.collect(0)
                    Garbage(); gc.set_threshold(threshold)
                self.act(x); gc.set_threshold(700); self.act(x)
        model = Twice()
        for _ in range(3): model(0)
        for threshold in range(1, 20):
            thread = threading.Thread(target=model, args=[threshold]); thread.start(); thread.join()
            gc.collect(0)
    """)
    assert len(trace.ranges("Twice.act")) == len(trace.ranges("Twice.act#1")) == 22


def test_ctrl_c_at_any_point_leaves_no_range_open(run):
    trace = run("""
        import random, signal
        model = Net(); model(torch.ones(8)).sum().backward()
        signal.signal(signal.SIGALRM, signal.default_int_handler); random.seed(1)
        for _ in range(4000):
            try:
                loss = model(torch.ones(8)).sum()
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 6e-4))
                loss.backward()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt: pass
    """)
    passes = [each["args"] for each in trace.ranges() if each["name"].endswith("backward")]
    assert any(each.get("error") == "KeyboardInterrupt" for each in passes)
    assert not any(each.get("unfinished") for each in passes)


def test_ctrl_c_while_waiting_for_data_leaves_no_range_open(run):
    trace = run("""
        import random, signal
        batches = iter(torch.utils.data.DataLoader(range(10**6), batch_size=None))
        signal.signal(signal.SIGALRM, signal.default_int_handler); random.seed(1)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                while True: next(batches, None)
            except KeyboardInterrupt: pass
    """)
    waits = [each["args"] for each in trace.ranges("wait for data")]
    assert any(each.get("error") == "KeyboardInterrupt" for each in waits)
    assert not any(each.get("unfinished") for each in waits)


def test_a_guard_that_is_dropped_leaves_what_it_entered_once():
    lock = threading.Lock()
    guard = _native.Guard(lock)
    with guard:
        assert lock.locked()
    with lock:
        del guard
        assert lock.locked()
    _native.Guard(lock).__enter__()  # as when Ctrl-C falls before the block
    assert not lock.locked()


DIGEST = """
    import hashlib
    from torch.utils.checkpoint import checkpoint
    class Saving(Net):
        def forward(self, x):
            x = checkpoint(self.layers[0], x.requires_grad_(), use_reentrant=True)
            return checkpoint(self.layers[1], nn.functional.dropout(x), use_reentrant=False)
    def digest(model, loss):
        tensors = [loss, *model.parameters(), *(p.grad for p in model.parameters())]
        print(hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest())
    for model in Net(), Saving(): digest(model, train(model, 3, torch.optim.AdamW(model.parameters())))
    model, x = Net(), torch.randn(2, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.norm().backward(); digest(model, slope)
    digest(model, torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x))
    digest(model, torch.jit.script(model)(x) + torch.jit.trace(model, x)(x) + torch.fx.symbolic_trace(model)(x))
    digest(model, torch.export.export(model, (x,)).module()(x))
"""
QUIET = {"PYTHONWARNINGS": "ignore"}


def test_results_are_bit_identical(host, run):
    trace = run(DIGEST, env=QUIET)
    assert (
        trace.output == start(host, DIGEST, torch=False, env=QUIET | {"PROFD_DISABLE": 1}).finish()
    )
    counts = Counter(operators(trace))
    assert (counts["Saving.layers.0.fc1"], counts["Saving.layers.0.fc1.backward"]) == (6, 3)
    assert (counts["Saving.layers.1.fc1"], counts["Saving.layers.1.fc1.backward"]) == (6, 3)
    assert not [each for each in trace.ranges() if "error" in each["args"]]
    trace.slices()


COMPILED = """
    import json, logging
    logging.disable()
    from torch._dynamo.utils import counters
    def backend(graph, _): graphs.append(graph); return graph
    graphs, options = [], {"backend": backend, "fullgraph": True}
    train(torch.compile(Net(), **options), 3)
    in_place = Net(); in_place.layers[1].compile(**options); train(in_place, 3)
    inner = Block()
    @torch.compile(**options)
    def helper(x): return inner(x) + 1
    for _ in range(3): helper(torch.ones(8))
    torch.compile(lambda x: helper(x) * 2, **options)(torch.ones(8))
    torch.compile(helper, backend=lambda graph, _: backend(graph, _))(torch.ones(8)); torch._dynamo.disable(helper)(torch.ones(2, 8))
    torch.compile(lambda x: nn.Tanh()(x), **options)(torch.ones(1))
    for n in range(12):
        scope = {"nn": nn}; exec(f"class M(nn.Module):\\n def forward(self, x): return x + {n}", scope)
        torch.compile(scope["M"](), **options)(torch.ones(1))
    optimizer = torch.optim.SGD(inner.parameters(), 0.1); inner(torch.ones(8)).sum().backward()
    step = torch.compile(optimizer.step, backend=backend); step(); step()
    print(json.dumps([len(graphs), sum(counters["graph_break"].values()), counters["stats"]]))
"""


def test_torch_compile_has_no_more_graphs_or_breaks_and_a_region_is_one_range(host, run):
    trace = run(COMPILED)
    assert json.loads(trace.output) == json.loads(start(host, COMPILED, torch=False).finish())
    names = operators(trace)
    assert names[:6] == ["Net", "Net.backward"] * 3 and trace.ranges("Net")[0]["args"]["compiled"]
    in_place = [name.partition(".")[2] for name in names if ".layers.1" in name]
    assert in_place == ["layers.1", "layers.1.backward"] * 3
    assert len(trace.ranges("helper")) == 3 + 1  # it is also compiled a second time


def test_a_backward_in_two_parts_has_each_layer_once(host, daemon):
    program = start(
        host,
        """
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)); kept = []
        model[0].register_forward_hook(lambda _, __, output: kept.append(output))
        (slope,) = torch.autograd.grad(model(torch.ones(8)).sum(), kept); kept[0].backward(slope); wait()
    """,
    )
    program.reached()
    assert daemon.open_ranges() == []
    backward = [name for name in operators(Trace(*daemon.dump())) if name.count(".") == 2]
    assert backward == ["Sequential.1.backward", "Sequential.0.backward"]


def test_exceptions_leave_no_range_open_and_out_of_memory_is_marked(host, daemon):
    program = start(
        host,
        """
        import contextlib
        class Fails(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, x: 1 / 0)
        class Layer(nn.Module):
            def forward(self, action): return action()
        def interrupt(): raise KeyboardInterrupt
        outer, inner, x = Layer(), Layer(), torch.ones(1, requires_grad=True)
        for action in interrupt, lambda: torch.empty(2**60, dtype=torch.int8), lambda: Fails.apply(x):
            with contextlib.suppress(BaseException): outer(lambda: inner(action)).backward()
        with contextlib.suppress(ZeroDivisionError): torch.optim.SGD([x]).step(lambda: 1 / 0)
        wait()
    """,
    )
    program.reached()
    assert daemon.open_ranges() == []
    trace = Trace(*daemon.dump())
    errors = [each["args"].get("error") for each in trace.ranges("Layer.Layer")]
    assert errors == ["KeyboardInterrupt", "RuntimeError", None]
    assert (
        trace.one("Layer.Layer.backward")["args"]["error"]
        == trace.one("SGD.step")["args"]["error"]
        == "ZeroDivisionError"
    )
    (mark,) = trace.marks("out of memory")
    assert "DefaultCPUAllocator" in mark["args"]["message"]


@pytest.mark.parametrize("has_layers", [True, False])
def test_failures_in_calls_that_go_past_the_wrapper_are_as_in_any_other(host, daemon, has_layers):
    daemon.configure(profile_layers=has_layers)
    source = """
        import traceback
        class Layer(nn.Module):
            def forward(self, action, *, catches=()):
                try: return action()
                except catches: pass
        outer, middle, inner = Layer(), Layer(), Layer()
        outer.middle, middle.inner = middle, inner
        def run(action, catches=()): outer(lambda: middle(lambda: inner(action=action), catches=catches))
        def exhaust(): torch.empty(2**60, dtype=torch.int8)
        def interrupt(): raise KeyboardInterrupt
        def recurse(): recurse()
        for _ in range(3): run(int)
        run(exhaust, catches=RuntimeError)
        for action in exhaust, interrupt, recurse:
            try: run(action)
            except BaseException as error:
                functions = [each.name for each in traceback.extract_tb(error.__traceback__)]
                print(type(error).__name__, error.__context__, functions.count("wrapper"))
    """
    printed = start(host, source).communicate()[0].splitlines()
    kinds = ["RuntimeError", "KeyboardInterrupt", "RecursionError"]
    assert printed == [f"{kind} None 1" for kind in kinds]  # only the outermost ran the wrapper
    trace = Trace(*daemon.dump())
    errors = [each["args"].get("error") for each in trace.ranges("Layer.middle.inner")]
    assert errors == ([None, None, None, "RuntimeError", *kinds] if has_layers else [])
    assert len(trace.marks("out of memory")) == 2 and trace.lost() == {}


@pytest.mark.parametrize("has_layers", [True, False])
def test_endless_recursion_through_modules_is_the_programs_own_error(daemon, run, has_layers):
    daemon.configure(profile_layers=has_layers)
    trace = run("""
        class M(nn.Module):  # its name is repeated at each level
            def forward(self): return self()
        model = M()
        for _ in range(4):
            try: model()
            except RecursionError: print("caught")
    """)
    assert trace.output.split() == ["caught"] * 4
    assert not any(each["args"].get("unfinished") for each in trace.ranges())


def test_a_module_that_is_compiled_after_some_passes_becomes_one_range(run):
    trace = run("""
        @torch.compiler.disable
        def allocate(size): return torch.empty(size, dtype=torch.int8)
        class Leaf(nn.Module):
            def forward(self, size): return allocate(size)
        class Holder(nn.Module):
            def __init__(self, part): super().__init__(); self.part = part
            def forward(self, size): return self.part(size)
        model = Holder(Holder(Leaf()))
        for compiled in model.part, model:
            for _ in range(3): model(1)
            compiled.compile(backend="eager")
        for _ in range(2):
            try: model(2**60)
            except RuntimeError: pass
    """)
    seen = [(e["name"], "compiled" in e["args"]) for e in trace.ranges() if e["cat"] == "operator"]
    eager = [("Holder", False), ("Holder.part", False), ("Holder.part.part", False)]
    partly = [("Holder", False), ("Holder.part", True)]
    assert seen == eager * 3 + partly * 3 + [("Holder", True)] * 2
    assert len(trace.marks("out of memory")) == 2


REAL = """
    import collections, json, transformers
    from torch.profiler import profile, schedule
    transformers.logging.set_verbosity_error()
    if "NAME" == "GPT2LMHeadModel":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=1000))
        tokens = torch.randint(1000, (4, 128)); batch = {"input_ids": tokens, "labels": tokens}
    else:
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1, 2], hidden_sizes=[32, 64]))
        batch = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.tensor([0, 1, 0, 1])}
    calls = collections.Counter()
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(schedule=schedule(wait=0, warmup=1, active=9), acc_events=True) as profiler:
        for _ in range(6):
            model(**batch).loss.backward(); optimizer.step(); profiler.step(); optimizer.zero_grad()
    steps = sorted((e.time_range.start, e.time_range.elapsed_us()) for e in profiler.events() if e.name.startswith("ProfilerStep"))
    print(json.dumps([calls, [duration for _, duration in steps]]))
"""


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "ResNetForImageClassification"])
def test_real_models_beside_torch_profiler(host, daemon, name):
    output, _ = (program := start(host, REAL.replace("NAME", name))).communicate()
    assert program.returncode == 0
    calls, their_steps = json.loads(output)
    trace = Trace(*daemon.dump())
    ours = Counter(each.partition("#")[0] for each in operators(trace) if "Loss" not in each)
    forward = {key: count for key, count in ours.items() if not key.endswith(".backward")}
    assert forward == {f"{name}.{path}".rstrip("."): count for path, count in calls.items()}
    with_weights = {e["name"] for e in trace.ranges() if e["args"].get("parameters")}
    assert {ours[f"{each}.backward"] for each in with_weights} == {6}
    # Both end a step just after the optimizer's, and the first and last of these are not alike.
    our_steps = [step["dur"] for step in trace.ranges("step")]
    assert len(our_steps) == 6
    assert sum(our_steps[2:6]) == pytest.approx(sum(their_steps[1:5]), rel=0.1)
    assert trace.slices() and trace.lost() == {}


def test_instrument_from_code_after_everything_is_made(host, daemon):
    source = """
        model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        import profd
        profd.torch.instrument(model); profd.torch.instrument()
        model.layers[1].fc1(torch.ones(8)); train(model, 2, optimizer)
    """
    host.spawn(sys.executable, script(host, source)).finish()
    trace = Trace(*daemon.dump())
    assert operators(trace)[: 1 + len(NET)] == ["Net.layers.1.fc1", *NET]
    assert len(trace.ranges("step")) == len(trace.ranges("SGD.step")) == 2


def test_a_missing_private_api_loses_that_feature_alone(host, daemon):
    source = """
        del torch.utils.data.dataloader._BaseDataLoaderIter
        import _ctypes, profd
        torch._C.__file__ = _ctypes.__file__  # a library with none of PyTorch's symbols
        profd.torch.instrument(); train(Net(), 1); wait()
    """
    host.spawn(sys.executable, script(host, source)).reached()
    trace = Trace(*daemon.dump())
    assert operators(trace) == NET and trace.one("backward")
    status = host.profctl("status").stdout
    assert (
        "no backward ranges of layers with PyTorch" in status and "no DataLoader ranges" in status
    )


def test_a_node_that_outlives_many_passes_gathers_no_hooks(host, daemon):
    source = """
        import gc
        class Shift(nn.Module):
            def forward(self, x): return x + 1
        shifted, model = Shift()(torch.ones(8, requires_grad=True)), Net()
        for _ in range(50): model(shifted).sum().backward()
        gc.collect()
        print(sum(type(each).__name__ == "Progress" for each in gc.get_referents(*gc.get_objects())))
    """
    assert int(start(host, source).communicate()[0]) in (1, 2)
    assert len(Trace(*daemon.dump()).ranges("Shift.backward")) == 50
