"""Builds manylinux wheels into dist/. `make wheels` runs it, with the tools that it needs.

Each Python's wheel also gets the extension modules of all the others. So one installation, as by
pipx, can record a training environment of any of those versions.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VERSIONS = "3.10", "3.11", "3.12", "3.13", "3.14"
GLIBC = "2.28"  # that of RHEL 8. NumPy's and DuckDB's own wheels need nearly as much
CHECKOUT = Path(__file__).absolute().parent.parent
PYTHONS = CHECKOUT / ".venv-wheels"  # each version has a folder there


def run(*command: object, **variables: str) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | variables)


def python_of(version: str) -> Path:
    python = PYTHONS / version / "bin/python"
    if not python.exists():
        create = "micromamba", "create", "--quiet", "--yes", "--override-channels"
        packages = "--channel", "conda-forge", f"python={version}", "pip"
        run(*create, "--prefix", PYTHONS / version, *packages)
    return python


def build_and_unpack(version: str, folder: Path) -> Path:
    """Builds one Python's wheel, and returns the folder that it is unpacked in."""
    # Zig's compiler can link against an older glibc than this machine has.
    target = f"{platform.machine()}-linux-gnu.{GLIBC}"
    compiler = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", target])
    pip = python_of(version), "-m", "pip", "wheel", "--quiet", "--no-deps"
    run(*pip, "--wheel-dir", folder, CHECKOUT, CC=compiler, LDFLAGS="-s")
    (wheel,) = folder.glob("*.whl")
    run(sys.executable, "-m", "wheel", "unpack", "--dest", folder / "unpacked", wheel)
    (unpacked,) = (folder / "unpacked").iterdir()
    return unpacked


def main() -> None:
    policy = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        trees = [build_and_unpack(version, scratch / version) for version in VERSIONS]
        modules = [(tree, path) for tree in trees for path in tree.rglob("*.cpython-*.so")]
        for tree in trees:
            for own_tree, path in modules:
                if own_tree != tree:
                    shutil.copy(path, tree / path.relative_to(own_tree))
            run(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, tree)
        for old in (CHECKOUT / "dist").glob("profd-*.whl"):
            old.unlink()
        repair = sys.executable, "-m", "auditwheel", "repair", "--only-plat", "--plat", policy
        tools = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
        run(*repair, "--wheel-dir", CHECKOUT / "dist", *scratch.glob("*.whl"), PATH=tools)


if __name__ == "__main__":
    main()
