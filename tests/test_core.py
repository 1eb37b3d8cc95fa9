"""The C core's own tests, under each sanitizer."""

import pytest

from tests.support import core

SANITIZERS = {
    "address": ["-fsanitize=address"],
    "undefined": ["-fsanitize=undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread", "-Wno-tsan"],  # it cannot follow a fence meant for the daemon
}


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_core(host, sanitizer):
    program = core.build("core_test", host.root, *SANITIZERS[sanitizer])
    # Older sanitizers cannot place their memory under a new kernel's address randomization.
    result = host.run("setarch", "--addr-no-randomize", program, env={"PROFD_RING_SIZE": "200kB"})
    assert (result.stdout, result.stderr) == ("passed\n", "")
