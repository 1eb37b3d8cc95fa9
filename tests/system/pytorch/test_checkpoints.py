"""Each checkpoint is one range, however it is saved."""

from importlib.util import find_spec

import pytest

from tests.support.pytorch import in_category
from tests.support.requirements import require


@pytest.mark.parametrize("cold", [True, False], ids=["safetensors first", "torch first"])
def test_only_the_outermost_call_that_writes_a_file_is_a_checkpoint(run_torch, cold):
    require(find_spec("safetensors"), "safetensors")
    trace = run_torch("checkpoints", cold=cold)
    assert [each["name"] for each in in_category(trace, "checkpoint")] == [
        "torch.save",
        "torch.save",
        "safetensors.save_file",
        "torch.distributed.checkpoint.save",
        "torch.distributed.checkpoint.async_save",
    ]
