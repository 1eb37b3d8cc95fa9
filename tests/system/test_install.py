"""The installed package: importing it, its types, and each way to install it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import CHECKOUT, PROGRAMS, line_of
from tests.support.requirements import require
from tests.support.traces import Trace

USER_ENVIRONMENT = {"PYTHONPATH": None, "HOME": os.environ.get("HOME")}


def import_from_checkout(host, *flags, code=0):
    """With -c, Python finds the source in the current folder before the installed package."""
    source = (PROGRAMS / "system/import_profd.py").read_text()
    command = sys.executable, *flags, "-c", source
    return host.run(*command, cwd=CHECKOUT, env=USER_ENVIRONMENT, code=code)


def test_importing_works_from_the_checkouts_root(host):
    import_from_checkout(host)


def test_importing_the_checkout_without_an_install_says_why_it_fails(host):
    assert "profd's C extension is not built" in import_from_checkout(host, "-S", code=1).stderr


@pytest.mark.long
def test_type_checkers_see_the_api(host):
    program = host.copy_program("system/typed_user")
    command = sys.executable, "-m", "mypy", "--strict", program
    report = host.run(*command, env=USER_ENVIRONMENT, code=1).stdout
    lines = [int(line.split(":")[1]) for line in report.splitlines() if ": error" in line]
    assert lines == [line_of(program, '"wrong"'), line_of(program, "colour=")]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_an_installed_package_runs(host, version, source):
    python = shutil.which(f"python{version}")
    require(python and subprocess.run([python, "-V"]).returncode == 0, f"python{version} on PATH")
    venv = host.root / "venv/bin"
    dist = host.root / "dist"
    subprocess.run([python, "-m", "venv", venv.parent], check=True)
    if source == "wheel":
        subprocess.run([venv / "pip", "wheel", "-q", "--no-deps", "-w", dist, CHECKOUT], check=True)
    elif source == "sdist":
        subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", dist, CHECKOUT], check=True)
    requirement = f"git+file://{CHECKOUT}" if source == "git" else next(dist.iterdir())
    subprocess.run([venv / "pip", "install", "-q", requirement], check=True)

    assert os.access(host.run(venv / "profctl", "locate", "nvtx").stdout.strip(), os.R_OK)
    example = shutil.copy(CHECKOUT / "examples/pipeline.py", host.root)
    host.run(
        venv / "profctl",
        "run",
        "-o",
        "out.json.gz",
        "--",
        venv / "python",
        example,
        env=USER_ENVIRONMENT,
    )
    trace = Trace(host.root / "out.json.gz")
    outline = trace.outline()
    assert outline.count(("fetch", 1)) == outline.count(("block.linear", 2)) == 12

    # `profctl run` also records a Python of another version, in which profd is not installed.
    other_python = shutil.which("python3.14" if version == "3.10" else "python3.10")
    words = ["run", "-o", "other.json", "--", other_python, "-c", "1 / 0"]
    host.run(venv / "profctl", *words, env=USER_ENVIRONMENT, code=1)
    assert Trace(host.root / "other.json").marks("uncaught exception")


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_one_manylinux_wheel_instruments_programs_on_every_python(host):
    require(shutil.which("micromamba"), "micromamba")
    subprocess.run(["make", "wheels"], cwd=CHECKOUT, check=True)
    own = "cp{}{}".format(*sys.version_info)
    (wheel,) = (CHECKOUT / "dist").glob(f"profd-*-{own}-*manylinux_2_28*.whl")
    venv = host.root / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", venv.parent], check=True)
    subprocess.run([venv / "pip", "install", "-q", "--only-binary", ":all:", wheel], check=True)
    pythons = sorted(CHECKOUT.glob(".venv-wheels/3.*/bin/python"))
    assert len(pythons) == 5
    program = host.copy_program("system/one_request")
    for python in pythons:
        training = host.root / python.parents[1].name / "bin"
        subprocess.run([python, "-m", "venv", training.parent], check=True)
        subprocess.run([training / "pip", "install", "-q", "uvicorn"], check=True)
        words = "run", "--asgi", "-o", "out.json", "--", training / "python", program
        host.run(venv / "profctl", *words, env=USER_ENVIRONMENT)
        assert Trace(host.root / "out.json").one("request")["args"]["status"] == 204
