"""The program computes, fails and frees memory just as it did, and leaves no range open."""

import json
import threading
from collections import Counter

import pytest

from profd.client import _native
from tests.support.pytorch import operators, start
from tests.support.traces import Trace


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
def test_a_deep_graph_is_freed_whole_on_a_small_stack(run_torch, source):
    trace = run_torch(f"""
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
def test_callers_that_last_one_pass_leave_nothing(run_torch, forward):
    trace = run_torch(f"""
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


def test_a_model_that_is_edited_in_each_step_is_not_named_anew_in_each(run_torch):
    trace = run_torch("""
        import gc
        model = nn.Sequential(*(nn.Tanh() for _ in range(20)))
        for _ in range(500): model[0] = nn.Tanh(); model(torch.ones(1, requires_grad=True))
        gc.collect(); print(sum(type(each).__name__ == "Place" for each in gc.get_objects()))
    """)
    assert int(trace.output) < 4 * 500 and len(trace.ranges("Sequential.19")) == 500


def test_a_finalizer_may_call_modules_at_any_point(run_torch):
    trace = run_torch("""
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


def test_ctrl_c_at_any_point_leaves_no_range_open(run_torch):
    trace = run_torch("""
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


def test_ctrl_c_while_waiting_for_data_leaves_no_range_open(run_torch):
    trace = run_torch("""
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


@pytest.mark.parametrize("work", ["optimizer.step", "lambda: compiled(x)"])
def test_a_ctrl_c_that_is_kept_as_by_a_prompt_hides_nothing_that_follows(run_torch, work):
    trace = run_torch(f"""
        import random, signal
        x, optimizer = torch.ones(1), torch.optim.SGD(Block().parameters(), 0.1)
        compiled = torch.compile(lambda x: x + 1, backend="eager"); compiled(x)
        signal.signal(signal.SIGALRM, signal.default_int_handler); random.seed(1)
        work, kept = {work}, []
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                for _ in range(50): work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error: kept.append(error)
        torch._C._dynamo.eval_frame.set_eval_frame(None); torch.set_grad_enabled(True)  # PyTorch's own
        model = Net(); train(model, 2, torch.optim.Adam(model.parameters())); print(len(kept))
    """)
    assert int(trace.output) and len(trace.ranges("Net")) == len(trace.ranges("Adam.step")) == 2


def test_any_kind_of_exception_arrives_as_it_was_raised(run_torch):
    trace = run_torch("""
        import dataclasses, traceback
        @dataclasses.dataclass(frozen=True)
        class Frozen(Exception): loss: float
        def fail(*_): raise error
        x = torch.ones(1, requires_grad=True); y = x + 1; y.register_hook(fail)
        for work in y.backward, lambda: torch.optim.SGD([x]).step(fail):
            for error in Frozen(1.0), StopIteration():
                try: work()
                except Exception as caught:
                    assert caught is error and caught.__context__ is None, repr(caught)
                    functions = [each.name for each in traceback.extract_tb(caught.__traceback__)]
                    assert functions[-1] == "fail" and not {"within", "_stepping_of"} & {*functions}
                    print("caught")
    """)
    assert trace.output.split() == ["caught"] * 4
    for name in "backward", "SGD.step":
        assert [each["args"]["error"] for each in trace.ranges(name)] == ["Frozen", "StopIteration"]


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

    def holding():
        with lock:
            yield

    guard = _native.Guard(generator := holding())
    guard.__enter__()
    assert lock.locked()
    del guard
    assert not lock.locked() and generator.gi_frame is None


def test_an_optimizer_that_is_pickled_by_value_takes_no_profd_along(run_torch):
    trace = run_torch("""
        import cloudpickle, inspect
        class Own(torch.optim.Optimizer):
            def __init__(self): super().__init__([torch.ones(1)], {})
            def step(self, word): print(word)
        optimizer = Own(); optimizer.step("own"); print(inspect.signature(optimizer.step))
        stored = cloudpickle.dumps(optimizer)
        assert b"profd." not in stored
        pickle.loads(stored).step("copy")
        assert inspect.isfunction(Own.step.__wrapped__) and Own.step.__wrapped__.__closure__ is None
    """)
    assert trace.output.split() == ["own", "(word)", "copy"] and len(trace.ranges("Own.step")) == 2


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


def test_results_are_bit_identical(host, run_torch):
    trace = run_torch(DIGEST, env=QUIET)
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
    def edits_a_list(x, parts=nn.Sequential(nn.Tanh(), nn.ReLU())):
        chosen = parts[:]; del chosen[0]; chosen.insert(0, parts[1])
        return chosen(x)
    torch.compile(edits_a_list, **options)(torch.ones(1))
    optimizer = torch.optim.SGD(inner.parameters(), 0.1); inner(torch.ones(8)).sum().backward()
    step = torch.compile(optimizer.step, backend=backend); step(); step()
    print(json.dumps([len(graphs), sum(counters["graph_break"].values()), counters["stats"]]))
"""


def test_torch_compile_has_no_more_graphs_or_breaks_and_a_region_is_one_range(host, run_torch):
    trace = run_torch(COMPILED)
    assert json.loads(trace.output) == json.loads(start(host, COMPILED, torch=False).finish())
    names = operators(trace)
    assert names[:6] == ["Net", "Net.backward"] * 3 and trace.ranges("Net")[0]["args"]["compiled"]
    in_place = [name.partition(".")[2] for name in names if ".layers.1" in name]
    assert in_place == ["layers.1", "layers.1.backward"] * 3
    assert len(trace.ranges("helper")) == 3 + 1  # it is also compiled a second time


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
def test_endless_recursion_through_modules_is_the_programs_own_error(daemon, run_torch, has_layers):
    daemon.configure(profile_layers=has_layers)
    trace = run_torch("""
        class M(nn.Module):  # its name is repeated at each level
            def forward(self): return self()
        model = M()
        for _ in range(4):
            try: model()
            except RecursionError: print("caught")
    """)
    assert trace.output.split() == ["caught"] * 4
    assert not any(each["args"].get("unfinished") for each in trace.ranges())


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
