"""Looking inside a batch: TorchRec's classes, dataclasses, containers and registered pytrees."""

import copy
import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._compat import (
    kjts,
    torch_core,
)

CONSTANTS = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device)

# What `rebuild`'s callback returns to have a node's children visited.
DESCEND: Any = object()

# A longer list that starts and ends with constants is per-sample data, too slow to walk each step.
_LONGEST_WALKED_LIST = 256


class Kind(enum.Enum):
    TENSOR = enum.auto()
    KJT = enum.auto()
    CONSTANT = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    OBJECT = enum.auto()
    PYTREE = enum.auto()
    OPAQUE = enum.auto()


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind:
    for bases, kind in (
        (torch.Tensor, Kind.TENSOR),
        (KeyedJaggedTensor, Kind.KJT),
        (CONSTANTS, Kind.CONSTANT),
        (dict, Kind.DICT),
        ((list, tuple, deque), Kind.SEQUENCE),
        ((nn.Module, type), Kind.OPAQUE),
    ):
        if issubclass(cls, bases):
            return kind
    if dataclasses.is_dataclass(cls) or hasattr(cls, "to"):
        return Kind.OBJECT
    if torch_core.pytree_functions(cls):
        return Kind.PYTREE
    return Kind.OBJECT if issubclass(cls, (SimpleNamespace, Mapping)) else Kind.OPAQUE


def kind_of(node: Any) -> Kind:
    kind = _kind_of_class(node.__class__)
    if kind is Kind.SEQUENCE and len(node) > _LONGEST_WALKED_LIST:
        is_data = isinstance(node[0], CONSTANTS) and isinstance(node[-1], CONSTANTS)
        return Kind.OPAQUE if is_data else kind
    return kind


def same(a: Any, b: Any) -> bool:
    """Whether these are one object, or equal constants."""
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and a == b)


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> tuple[str, ...]:
    declared = [vars(base).get("__slots__", ()) for base in cls.__mro__]
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return tuple(name for name in names if not name.startswith("__"))


def attributes(node: Any) -> list[tuple[str, Any]]:
    slots = [name for name in slot_names(node.__class__) if hasattr(node, name)]
    return [*getattr(node, "__dict__", {}).items(), *((n, getattr(node, n)) for n in slots)]


def children(node: Any, kind: Kind) -> list[tuple[Any, Any]]:
    if kind is Kind.DICT:
        return list(node.items())
    if kind is Kind.SEQUENCE:
        return list(enumerate(node))
    if kind is Kind.OBJECT:
        return attributes(node)
    if kind is Kind.PYTREE and (functions := torch_core.pytree_functions(type(node))):
        return list(enumerate(functions[0](node)[0]))
    return []


def walk(root: Any, name: str = "batch") -> dict[str, Any]:
    """Every node under `root`, by a path such as `batch.sparse['ids']`."""
    nodes: dict[str, Any] = {}
    _visit(root, name, (), nodes)
    return nodes


def _visit(node: Any, path: str, ancestors: tuple[int, ...], nodes: dict[str, Any]) -> None:
    nodes[path] = node
    kind = kind_of(node)
    if parts := children(node, kind):
        ancestors = (*ancestors, id(node))
        for key, child in parts:
            if id(child) not in ancestors:
                step = f".{key}" if kind is Kind.OBJECT else f"[{key!r}]"
                _visit(child, path + step, ancestors, nodes)


def rebuild(node: Any, replace: Callable[[Any], Any], ancestors: tuple[int, ...] = ()) -> Any:
    """`node` with parts replaced. The original is left as it is."""
    if (replacement := replace(node)) is not DESCEND:
        return replacement
    kind = kind_of(node)
    if id(node) in ancestors or not (old := children(node, kind)):
        return node
    new = [(key, rebuild(child, replace, (*ancestors, id(node)))) for key, child in old]
    values = [child for _, child in new]
    if kind is Kind.SEQUENCE and not isinstance(node, list):
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if kind is Kind.PYTREE and (functions := torch_core.pytree_functions(type(node))):
        return functions[1](values, functions[0](node)[1])
    # `copy` would recurse for ever in a `__getattr__` that reads an attribute not yet set.
    is_delegating = kind is Kind.OBJECT and hasattr(type(node), "__getattr__")
    twin: Any = object.__new__(type(node)) if is_delegating else copy.copy(node)
    for key, child in new:
        if kind is not Kind.OBJECT:
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # frozen dataclasses refuse `setattr`
    return twin


def map_tensors(root: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def replace(node: Any) -> Any:
        kind = kind_of(node)
        if kind is Kind.TENSOR:
            return function(node)
        return kjts.map_tensors(node, function) if kind is Kind.KJT else DESCEND

    return rebuild(root, replace)


def tensors_in(nodes: dict[str, Any]) -> list[torch.Tensor]:
    tensors = []
    for node in nodes.values():
        kind = kind_of(node)
        if kind is Kind.TENSOR:
            tensors.append(node)
        elif kind is Kind.KJT:
            tensors += kjts.tensors(node)
    return tensors


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor that needs no gradient."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    layout = tensor.layout
    if layout is torch.strided:
        return (tensor.values(),) if tensor.is_nested else (tensor,)
    if layout is torch.jagged:
        return tensor.values(), tensor.offsets()  # type: ignore[attr-defined]
    if layout is torch.sparse_coo:
        return tensor._values(), tensor._indices()
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    return tensor.values(), tensor.ccol_indices(), tensor.row_indices()


def batch_nbytes(batch: Any) -> int:
    """The bytes in a batch's tensors, jagged ones included, from their shapes and dtypes alone."""
    parts = [part for tensor in tensors_in(walk(batch)) for part in dense_parts(tensor)]
    return sum(part.numel() * part.element_size() for part in parts)
