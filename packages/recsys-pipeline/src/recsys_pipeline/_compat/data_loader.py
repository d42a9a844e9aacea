"""Inspecting the loaders and iterators of torch and torchdata, which need not be installed."""

import functools
from collections.abc import Hashable
from typing import Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter


@functools.lru_cache(maxsize=1024)
def _torchdata_bases(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchdata.")]


def _is_torchdata_instance(value: object, name: str) -> bool:
    cls: type = type(value)
    return name in _torchdata_bases(cls)


def rewinding_methods(iterator: object) -> list[str]:
    """Return the methods that rewind a `DataLoader`'s iterator or a torchdata node, by name."""
    if isinstance(iterator, _BaseDataLoaderIter):
        return [name for name in ("_reset", "load_state_dict") if hasattr(iterator, name)]
    return ["reset"] if _is_torchdata_instance(iterator, "BaseNode") else []


def has_started(loader: Any) -> bool | None:
    """Return whether a torchdata loader is or has an iterator, or None for any other loader.

    If it has none, calling its `state_dict` would make one.
    """
    if rewinding_methods(loader):
        return True
    if _is_torchdata_instance(loader, "StatefulDataLoader"):
        return loader._iterator is not None
    return loader._it is not None if _is_torchdata_instance(loader, "Loader") else None


def has_workers(loader: object) -> bool:
    """Return whether `loader` is a `DataLoader` with worker processes, or the iterator of one."""
    if isinstance(loader, _BaseDataLoaderIter):
        return loader._num_workers > 0
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def identity(loader: object) -> Hashable:
    """Return a key like `id(loader)`, but the same for all iterators of one `DataLoader`."""
    if isinstance(loader, _BaseDataLoaderIter):
        return "epoch", id(loader._index_sampler)
    return id(loader)


def loader_position(iterator: object) -> int | None:
    """Return how many batches a `DataLoader`'s iterator has yielded, or None for another object."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else None
