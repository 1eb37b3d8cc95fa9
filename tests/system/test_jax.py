"""JAX's compilations are recorded under `profctl run`, with no flag."""

from importlib.metadata import version
from importlib.util import find_spec

from profd.launch.environment import recording_environment
from tests.support.pytorch import in_category
from tests.support.requirements import require
from tests.support.traces import Trace


def test_each_compilation_has_one_mark_and_a_range_for_each_stage(host, shared_daemon):
    require(find_spec("jax"), "JAX")
    environment = recording_environment({}, host.socket, "job") | {"JAX_PLATFORMS": "cpu"}
    program = host.start("jax/compiles", env=environment)
    assert program.finish().split() == ["2.0", "4.0", "4.0", "6.0"]
    trace = Trace(*shared_daemon.dump())

    stages = [(each["name"], each["args"]["stage"]) for each in in_category(trace, "compile")]
    one_compilation = [("compile Trainer.step", stage) for stage in ("trace", "lower", "compile")]
    assert stages == [("compile untraceable", "trace"), *one_compilation * 3]
    marks = [each for each in trace.marks() if each["cat"] == "compile"]
    assert [each["name"] for each in marks] == ["compile Trainer.step"] * 3
    expected = {"function": "Trainer.step", "line": 15, "framework": "jax"}
    assert marks[0]["args"].items() >= expected.items()
    assert marks[0]["args"]["file"].endswith("compiles.py")
    assert ["jax", version("jax")] in trace.manifest()[program.pid]["versions"]
