"""Views of tables in host memory that stay right while a cache holds newer rows.

Such a view is a tensor subclass. Before torch touches its values, the cache's changed rows are
written back. If they may then have been written to, the cache reloads its rows at its next use.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# By the identity of the storage, which all views share. So a copy of a view belongs to no module.
_modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

# These touch no value. Training loops call them in every step, and must not pay for a flush.
_WITHOUT_VALUES = {
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset"),
    *("element_size", "is_contiguous", "is_floating_point", "data_ptr", "untyped_storage"),
    *("requires_grad_", "detach", "view", "narrow", "split", "new_empty", "new_zeros"),
}
# The attributes through which code outside torch is usually given the values.
_EXPORTS = Tensor.data.__get__, Tensor.__cuda_array_interface__.__get__  # type: ignore[attr-defined]
_COPIES = Tensor.__reduce_ex__, Tensor.__deepcopy__


def register_tables(module: Any, arrays: tuple[Tensor | None, ...]) -> None:
    """These flat tensors in host memory are cached by `module`."""
    for array in arrays:
        if array is not None:
            _modules[array.untyped_storage()._cdata] = module


def watch(tensor: Tensor) -> Tensor:
    """Change the class of a view of registered tables, in place. Others stay as they are."""
    if not isinstance(tensor, _Watched) and _module_of(tensor) is not None:
        tensor.__class__ = _watched_class(type(tensor))
    return tensor


class _Watched:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            modules = set()
            if _touches_values(func, args):
                given = _tensors([*args, *(kwargs or {}).values()])
                modules = {_module_of(each) for each in given if isinstance(each, _Watched)}
                modules.discard(None)
            for module in modules:
                module._flush(may_be_written=False)
            result = _copy(func, *args) if func in _COPIES else func(*args, **kwargs or {})
            for each in _tensors([result]):
                if type(each) is Tensor:
                    watch(each)
            # Only a call that gives a new tensor is taken for a read.
            if isinstance(result, _Watched) or not isinstance(result, Tensor):
                for module in modules:
                    module._flush(may_be_written=True)
            return result


@functools.cache
def _watched_class(base: type) -> type:
    return type(f"Host{base.__name__}", (_Watched, base), {"__slots__": ()})


def _module_of(tensor: Tensor) -> Any:
    is_dense = tensor.layout == torch.strided
    return _modules.get(tensor.untyped_storage()._cdata) if is_dense else None


def _touches_values(func: Callable[..., Any], args: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__getitem__":
        return type(args[1]) not in (int, slice)
    return name not in _WITHOUT_VALUES or func in _EXPORTS


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _copy(func: Callable[..., Any], view: Tensor, *args: Any) -> Any:
    """A copy or pickle is of the plain class, so that it loads anywhere."""
    watched = type(view)
    view.__class__ = watched.__bases__[-1]
    try:
        return func(view, *args)
    finally:
        view.__class__ = watched
