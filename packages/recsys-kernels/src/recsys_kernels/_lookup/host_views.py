"""Views of host tables that read and write current values, even while a cache has newer rows.

Such a *watched* view is a tensor subclass. Before a torch function touches its values, the cache's
changed rows are written back. If the function may have written to it, the cache reloads its rows
at its next use.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor


class CacheOwner(Protocol):
    """What a view uses of the `LookupModule` that caches its table."""

    def _flush(self, may_be_written: bool) -> None: ...


# Keyed by the identity of a storage, which all its views share and no copy has.
_owners: weakref.WeakValueDictionary[int, CacheOwner] = weakref.WeakValueDictionary()

# Tensor methods that touch no value. Training loops call them at every step, so they do not flush.
_METADATA_ONLY = {
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset"),
    *("element_size", "is_contiguous", "is_floating_point", "data_ptr", "untyped_storage"),
    *("requires_grad_", "detach", "view", "narrow", "split", "new_empty", "new_zeros"),
}
# These attributes do flush, because code outside torch usually gets at the values through them.
_EXPORTS = Tensor.data.__get__, Tensor.__cuda_array_interface__.__get__  # type: ignore[attr-defined]
_COPIES = Tensor.__reduce_ex__, Tensor.__deepcopy__


def register_tables(owner: CacheOwner, arrays: Iterable[Tensor | None]) -> None:
    """Record that `owner` caches these flat host tensors, so that their views can be watched."""
    for array in arrays:
        if array is not None:
            _owners[array.untyped_storage()._cdata] = owner


def watch(tensor: Tensor) -> Tensor:
    """Make `tensor` a watched view in place, if it views a registered table, and return it."""
    if not isinstance(tensor, _Watched) and _owner_of(tensor) is not None:
        tensor.__class__ = _watched_class(type(tensor))
    return tensor


class _Watched:
    """The mixin that makes a tensor class flush the cache around torch's functions."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            owners: set[CacheOwner] = set()
            if _touches_values(func, args):
                given = _tensors([*args, *(kwargs or {}).values()])
                found = (_owner_of(tensor) for tensor in given if isinstance(tensor, _Watched))
                owners = {owner for owner in found if owner is not None}
            for owner in owners:
                owner._flush(may_be_written=False)
            result = _copy(func, *args) if func in _COPIES else func(*args, **kwargs or {})
            for tensor in _tensors([result]):
                if type(tensor) is Tensor:
                    watch(tensor)
            # A call that returns a new tensor counts as a read. Any other may have written.
            if isinstance(result, _Watched) or not isinstance(result, Tensor):
                for owner in owners:
                    owner._flush(may_be_written=True)
            return result


@functools.cache
def _watched_class(base: type) -> type:
    return type(f"Host{base.__name__}", (_Watched, base), {"__slots__": ()})


def _owner_of(tensor: Tensor) -> CacheOwner | None:
    is_dense = tensor.layout == torch.strided
    return _owners.get(tensor.untyped_storage()._cdata) if is_dense else None


def _touches_values(func: Callable[..., object], args: Sequence[object]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__getitem__":
        return type(args[1]) not in (int, slice)
    return name not in _METADATA_ONLY or func in _EXPORTS


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _copy(func: Callable[..., object], view: object, *args: object) -> object:
    """Copy or pickle `view` as its original class, so that the result loads anywhere."""
    watched = type(view)
    view.__class__ = watched.__bases__[-1]
    try:
        return func(view, *args)
    finally:
        view.__class__ = watched
