"""Records a DataLoader's start, the program's waits for batches, and the workers' loading."""

from typing import Any

from torch.utils import data

from profd.client import _hooks, _native
from profd.evidence import LOADER_START
from profd.integrations.patching import API, Context, Feature, declare_fact, is_on
from profd.integrations.torch import evaluation, gpu_time, rank, steps

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_START = _native.range(LOADER_START, category="data")
# These two surround a next(), so StopIteration is not a failure in them.
_WAIT = _native.range("wait for data", category="data")._around_next()
_LOAD = _native.range("load batch", category="data")._around_next()


def _around_iter(*_: Any, **__: Any) -> Context | None:
    evaluation.note_loader_start()
    return _START if is_on(API) else None


def _around_next(iterator: object) -> Context | None:
    steps.note_work()
    gpu_time.note_cpu_wait()
    return evaluation.around_wait(iterator, _WAIT if is_on(API) else None)


def _after_next(*_: Any) -> None:
    gpu_time.note_cpu_wait()  # or the batch's copy would hide that the GPU's queue was empty


def _around_fetch(*_: Any, **__: Any) -> Context | None:
    worker = data.get_worker_info()
    if worker is None or not is_on(API):
        return None
    declare_fact(title=f"DataLoader worker {worker.id}")
    rank.declare()
    return _LOAD


def _after_workers_handlers(_: None) -> None:
    """PyTorch's signal handlers have replaced profd's, and do not say where a worker crashed."""
    _hooks.precede_fatal_handlers()


def install(feature: Feature) -> None:
    handlers = data._utils.signal_handling
    feature.patch(handlers, "_set_worker_signal_handlers", on_result=_after_workers_handlers)
    feature.patch(data.dataloader._BaseDataLoaderIter, "__next__", _around_next, _after_next)
    feature.patch(data.DataLoader, "__iter__", _around_iter)
    feature.patch(data._utils.fetch._MapDatasetFetcher, "fetch", _around_fetch)
    feature.patch(data._utils.fetch._IterableDatasetFetcher, "fetch", _around_fetch)
