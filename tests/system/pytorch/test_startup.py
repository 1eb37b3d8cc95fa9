"""How the integration gets into a program: by `profctl run --torch`, or by `instrument()`."""

import re
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.host import BIN
from tests.support.pytorch import NET, operators, require_torch, run_under_profctl
from tests.support.sampling import PYTHONS
from tests.support.traces import Trace


def test_run_imports_no_torch_and_keeps_a_sitecustomize(host):
    require_torch()
    site = host.root / "site"
    site.mkdir()
    host.copy_program("pytorch/print_at_startup").rename(site / "sitecustomize.py")
    command = sys.executable, host.copy_program("pytorch/find_without_import")
    result = host.profctl("run", "--torch", "--", *command, env={"PYTHONPATH": site})
    # profctl's own Python prints too, before or after the command as its buffering has it.
    assert result.stdout.split() in (["own", "own", "False"], ["own", "False", "own"])


def test_run_instruments_a_python_that_lacks_profd(host):
    """That Python gets PyTorch through a folder of links to every other package."""
    packages = host.root / "packages"
    packages.mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not each.name.startswith("profd"):
            (packages / each.name).symlink_to(each)
    python = Path(sys.base_prefix) / "bin/python3"
    program = host.copy_program("pytorch/training")
    command = f"PYTHONPATH=$PYTHONPATH:{packages} exec {python} {program}"
    assert operators(run_under_profctl(host, "env", "sh", "-c", command))[: len(NET)] == NET


def test_a_python_that_lacks_profd_can_import_it_under_run(host):
    python = Path(sys.base_prefix) / "bin/python3"
    host.run(python, "-c", "import profd", env={"PYTHONPATH": None}, code=1)
    (host.root / "profd").mkdir()  # as a folder of traces may be named
    code = "import profd; profd.mark('borrowed')"
    host.profctl("run", "-o", "out.json", "--", python, "-c", code, env={"PYTHONPATH": None})
    assert Trace(host.root / "out.json").marks("borrowed")


def test_run_does_not_blame_the_installation_for_a_broken_torch(host, daemon):
    (host.root / "torch.py").touch()
    command = "run", "--torch", "--", sys.executable, "-c", "import torch; input()"
    running = host.spawn(BIN / "profctl", *command)
    line = next(each for each in running.stderr if "--torch" in each)
    running.communicate("\n")
    assert "--torch could not start: " in line and "pip" not in line


@pytest.mark.parametrize("has_daemon", [False, True])
def test_run_says_at_once_how_to_instrument_another_version_of_python(host, has_daemon):
    own = "python{}.{}".format(*sys.version_info)
    others = [path for name, path in PYTHONS.items() if name not in ("own", own)]
    if not others:
        pytest.skip("needs another version of Python")
    if has_daemon:
        host.daemon()
    (host.root / "torch.py").touch()
    command = "run", "--torch", "--", others[0], "-c", "import torch; input()"
    running = host.spawn(BIN / "profctl", *command)
    line = next(each for each in running.stderr if "--torch" in each)
    running.communicate("\n")
    assert "--torch needs this version of profd installed in Python 3." in line
    assert re.search(r"To mend that: \S+python\S* -m pip install \S+$", line)


def test_instrument_works_after_the_model_and_optimizer_are_made(run_torch):
    trace = run_torch("instrument_from_code", "after_everything_is_made", profctl=False)
    assert operators(trace)[: 1 + len(NET)] == ["Net.layers.1.fc1", *NET]
    assert len(trace.ranges("step")) == len(trace.ranges("SGD.step")) == 2


def test_a_missing_private_api_turns_off_only_its_feature(host, shared_daemon, start_torch):
    start_torch("instrument_from_code", "with_private_apis_missing", profctl=False).reached()
    trace = Trace(*shared_daemon.dump())
    assert operators(trace) == NET
    assert trace.one("backward")
    status = host.profctl("status").stdout
    assert "no backward ranges of layers with PyTorch" in status
    assert "no DataLoader ranges" in status
