"""Collects garbage, and waits for a GPU that may not be there."""

import contextlib
import gc
import importlib

import torch

import profd

with profd.range("collects"):
    gc.collect()
with open("collects_at_import.py", "w") as module:
    module.write("import gc; gc.collect()")
importlib.invalidate_caches()
with profd.range("imports at start-up"):
    imported = importlib.import_module("collects_at_import")
profd.step()
with profd.range("imports in a step"):
    importlib.reload(imported)
with contextlib.suppress(AssertionError, RuntimeError):
    torch.cuda.synchronize()
