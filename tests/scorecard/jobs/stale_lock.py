"""Before any step, the job waits for good in `FileBaton.wait`, on a lock that nobody holds."""

from pathlib import Path

import tiny  # noqa: F401
from torch.utils.file_baton import FileBaton

Path("extension.lock").touch()  # as a build that was killed leaves it
print("building the extension", flush=True)
FileBaton("extension.lock").wait()
