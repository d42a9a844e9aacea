"""The loaders and iterators of torch and torchdata. torchdata need not be installed."""

import functools
from typing import Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter


@functools.lru_cache(maxsize=1024)
def _torchdata_bases(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchdata.")]


def _is_torchdatas(value: object, name: str) -> bool:
    cls: type = type(value)
    return name in _torchdata_bases(cls)


def is_node(iterator: Any) -> bool:
    return _is_torchdatas(iterator, "BaseNode")


def rewinding_methods(iterator: Any) -> list[str]:
    """Each method that rewinds a `DataLoader`'s iterator or a node; none for another object."""
    if isinstance(iterator, _BaseDataLoaderIter):
        return [name for name in ("_reset", "load_state_dict") if hasattr(iterator, name)]
    return ["reset"] if is_node(iterator) else []


def has_started(loader: Any) -> bool | None:
    """Whether a stateful loader of torchdata's is or has an iterator; None if it is not theirs.

    If it has none, its `state_dict` would make one.
    """
    if rewinding_methods(loader):
        return True
    if _is_torchdatas(loader, "StatefulDataLoader"):
        return loader._iterator is not None
    return loader._it is not None if _is_torchdatas(loader, "Loader") else None


def has_workers(loader: Any) -> bool:
    """Whether this is a `DataLoader`, or its iterator, whose data set is in other processes."""
    if isinstance(loader, _BaseDataLoaderIter):
        return loader._num_workers > 0
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def identity(loader: Any) -> Any:
    """Like `id`, but the same for the iterators of all of one `DataLoader`'s epochs."""
    is_iterator = isinstance(loader, _BaseDataLoaderIter)
    return ("epoch", id(loader._index_sampler)) if is_iterator else id(loader)


def loader_position(iterator: Any) -> int | None:
    """How many batches a `DataLoader`'s iterator has given since its last reset."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else None
