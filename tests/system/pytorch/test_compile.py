"""torch.compile compiles just what it did, and each compiled region is one range."""

import json

import pytest

from tests.support.pytorch import in_category, operators


@pytest.fixture(scope="module")
def compiled(module_run_cold):
    """It starts cold so that dynamo is imported after profd has patched PyTorch, as for users."""
    return module_run_cold("compile_many_ways")


@pytest.mark.xdist_group("torch compile")
class TestManyWaysToCompile:
    def test_profd_adds_no_graph_and_no_graph_break(self, compiled, start_torch):
        plain = json.loads(start_torch("compile_many_ways", torch=False).finish())
        assert plain["graphs"] > 12
        assert json.loads(compiled.output) == plain

    def test_a_compiled_model_is_one_range(self, compiled):
        assert operators(compiled)[:6] == ["Net", "Net.backward"] * 3
        assert compiled.ranges("Net")[0]["args"]["compiled"]

    def test_a_layer_that_is_compiled_in_place_is_one_range(self, compiled):
        paths = [name.partition(".")[2] for name in operators(compiled) if ".layers.1" in name]
        assert paths == ["layers.1", "layers.1.backward"] * 3

    def test_a_compiled_function_is_one_range(self, compiled):
        assert len(compiled.ranges("helper")) == 3 + 1  # it is also compiled a second time


def test_a_compiled_call_method_has_its_models_name(run_torch):
    trace = run_torch("compiled_modules", "bound_call")
    assert operators(trace) == ["Net", "Net.backward"] * 2
    assert trace.ranges("Net")[0]["args"]["compiled"]


def test_a_module_that_is_compiled_after_some_calls_becomes_one_range(run_torch):
    trace = run_torch("compiled_modules", "after_some_calls")
    seen = [(each["name"], "compiled" in each["args"]) for each in in_category(trace, "operator")]
    eager = [("Holder", False), ("Holder.part", False), ("Holder.part.part", False)]
    partly_compiled = [("Holder", False), ("Holder.part", True)]
    assert seen == eager * 3 + partly_compiled * 3 + [("Holder", True)] * 2
    assert len(trace.marks("out of memory")) == 2


def test_each_compilation_has_a_mark_with_its_reason_up_to_the_limit(run_torch):
    trace = run_torch("recompiles")
    *compilations, limit = (each for each in trace.marks() if each["cat"] == "compile")
    function = limit["args"]["function"]
    assert function in ("Sequential.forward", "forward")  # Python 3.10 has no qualified name
    assert [each["name"] for each in compilations] == [f"compile {function}"] * 3
    first, second, _ = (each["args"] for each in compilations)
    assert "reason" not in first
    assert second["reason"].endswith("size mismatch at index 0. expected 2, actual 3")
    assert (second["framework"], second["line"]) == ("torch", first["line"])
    assert second["file"].endswith("container.py")
    assert (limit["name"], limit["args"]["limit"]) == ("recompile limit", 3)
    assert limit["args"]["reason"].endswith("actual 5")

    ranges = in_category(trace, "compile", f"compile {function}")
    assert [each["args"].get("stage") for each in ranges] == [None, "backward"] * 3
    assert trace.counter("input_samples") == [2, 3, 4, 5, 6]
    (process,) = (each for each in trace.manifest().values() if "versions" in each)
    assert dict(process["versions"]).keys() >= {"python", "torch"}
