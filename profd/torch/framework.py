"""The other places where a step's time goes: data, waiting for the GPU, and garbage."""

import gc
import os
from typing import Any

import torch
from torch.utils import data

from profd.client import _native
from profd.torch import steps
from profd.torch.patching import API, Describe, Feature, Span, is_on, tell

_IS_PROFD_WRAPPER = True  # so that call sites are those of its callers


def _always(name: str, category: str) -> Describe:
    span = _native.range(name, category=category)
    return lambda *_, **__: span if is_on(API) else None


def install_for_data(feature: Feature) -> None:
    waiting = _native.range("wait for data", category="data")._around_next()
    loading = _native.range("load batch", category="data")._around_next()

    def describe_next(*_: Any) -> Span | None:
        steps.note_work()
        return waiting if is_on(API) else None

    def describe_fetch(*_: Any, **__: Any) -> Span | None:
        if (worker := data.get_worker_info()) is None or not is_on(API):
            return None
        tell(os.getpid(), title=f"DataLoader worker {worker.id}")
        return loading

    feature.patch(data.dataloader._BaseDataLoaderIter, "__next__", describe_next)
    feature.patch(data.DataLoader, "__iter__", _always("start DataLoader", "data"))
    for fetcher in (
        data._utils.fetch._MapDatasetFetcher,
        data._utils.fetch._IterableDatasetFetcher,
    ):
        feature.patch(fetcher, "fetch", describe_fetch)


def install_for_cuda(feature: Feature) -> None:
    for owner, name in (
        (torch.cuda, "cuda"),
        (torch.cuda.Stream, "Stream"),
        (torch.cuda.Event, "Event"),
    ):
        feature.patch(owner, "synchronize", _always(f"{name}.synchronize", "synchronize"))


def install_for_collector(feature: Feature) -> None:
    gc.callbacks.append(_native.on_collection)
