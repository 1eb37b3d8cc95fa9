"""Builds C programs together with the core's sources."""

import subprocess
from pathlib import Path

_CHECKOUT = Path(__file__).parent.parent.parent


def build(name, folder, *flags):
    core = _CHECKOUT / "clients/c"
    subprocess.run(
        [
            *(
                "cc",
                "-std=gnu11",
                "-D_GNU_SOURCE",
                "-O1",
                "-g",
                "-Wall",
                "-Wextra",
                "-Werror",
                *flags,
            ),
            *("-I", core, _CHECKOUT / f"tests/c/{name}.c", *core.glob("*.c")),
            *("-pthread", "-o", folder / name),
        ],
        check=True,
    )
    return folder / name
