"""A Perl that can run profd's module."""

import shutil
import subprocess
from functools import cache

from tests.support.requirements import require

# Standard modules, but a minimal system's Perl, such as Debian's perl-base, lacks them.
_MODULES = "JSON::PP", "Time::HiRes", "Test::More"


@cache
def _has_modules():
    command = ["perl", *(f"-M{name}" for name in _MODULES), "-e", "1"]
    return subprocess.run(command, capture_output=True).returncode == 0


def require_perl():
    require(shutil.which("perl") and _has_modules(), f"Perl with {', '.join(_MODULES)}")
