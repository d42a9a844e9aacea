"""Walking and rebuilding a batch, and passing its tensors from one CUDA stream to another.

A batch is a tree of containers, dataclasses, objects with a `to` method and registered pytrees.
`torch.utils._pytree` cannot walk it: that names only the leaves, stops at unregistered classes and
at subclasses of containers, recurses forever on a cycle, and is slower.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._compat import kjts, torch_core

Tree = TypeVar("Tree")
# Every node of a tree, inner ones included, by a path such as `batch.sparse['ids']`.
Nodes = dict[str, Any]

CONSTANTS = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device)

# `rebuild`'s callback returns this to have a node's children visited.
DESCEND = object()

# Shared, since making one costs a replayed step too much.
NO_CONTEXT: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

# A longer list that starts and ends with constants is per-sample data, too slow to walk each step.
_LONGEST_WALKED_LIST = 256


class Kind(enum.Enum):
    """How a node of a batch is walked."""

    TENSOR = enum.auto()
    KJT = enum.auto()  # A `KeyedJaggedTensor`, which is a leaf.
    CONSTANT = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    OBJECT = enum.auto()  # Its attributes are its children.
    PYTREE = enum.auto()  # Its class is registered with torch.
    OPAQUE = enum.auto()  # Any other leaf.


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind:
    for bases, kind in (
        (Tensor, Kind.TENSOR),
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
    if torch_core.pytree_node(cls):
        return Kind.PYTREE
    return Kind.OBJECT if issubclass(cls, (SimpleNamespace, Mapping)) else Kind.OPAQUE


def kind_of(node: Any) -> Kind:
    """Return how `node` is walked."""
    kind = _kind_of_class(node.__class__)
    if kind is Kind.SEQUENCE and len(node) > _LONGEST_WALKED_LIST:
        is_data = isinstance(node[0], CONSTANTS) and isinstance(node[-1], CONSTANTS)
        return Kind.OPAQUE if is_data else kind
    return kind


def same(a: object, b: object) -> bool:
    """Return whether `a` and `b` are one object, or equal constants."""
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and a == b)


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> tuple[str, ...]:
    """Return the `__slots__` of `cls` and its bases."""
    declared = [vars(base).get("__slots__", ()) for base in cls.__mro__]
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return tuple(name for name in names if not name.startswith("__"))


def attributes(node: object) -> list[tuple[str, object]]:
    """Return the name and value of each instance attribute, slots included."""
    cls: type = node.__class__
    found = [*getattr(node, "__dict__", {}).items()]
    if slots := slot_names(cls):
        found += [(name, getattr(node, name)) for name in slots if hasattr(node, name)]
    return found


def children(node: Any, kind: Kind) -> list[tuple[Any, object]]:
    """Return each child of `node` with its key, index or attribute name."""
    if kind is Kind.DICT:
        return list(node.items())
    if kind is Kind.SEQUENCE:
        return list(enumerate(node))
    if kind is Kind.OBJECT:
        return attributes(node)
    if kind is Kind.PYTREE and (registered := torch_core.pytree_node(type(node))):
        return list(enumerate(registered.flatten_fn(node)[0]))
    return []


def walk(root: object, name: str = "batch") -> Nodes:
    """Return `root` and every node under it, by paths that begin with `name`."""
    nodes: Nodes = {}
    _visit(root, name, (), nodes)
    return nodes


def _visit(node: object, path: str, ancestors: tuple[int, ...], nodes: Nodes) -> None:
    nodes[path] = node
    kind = kind_of(node)
    if parts := children(node, kind):
        ancestors = (*ancestors, id(node))
        for key, child in parts:
            if id(child) not in ancestors:
                _visit(child, child_path(path, kind, key), ancestors, nodes)


def child_path(path: str, kind: Kind, key: object) -> str:
    """Return the path of a child of the node at `path`, which is of this `kind`."""
    return f"{path}.{key}" if kind is Kind.OBJECT else f"{path}[{key!r}]"


def rebuild(node: Any, replace: Callable[[Any], object], ancestors: tuple[int, ...] = ()) -> Any:
    """Return a copy of the tree with `replace(node)` for each node. The original is unchanged.

    Where `replace` returns `DESCEND`, a leaf is kept, and an inner node is copied around its
    rebuilt children.
    """
    if (replacement := replace(node)) is not DESCEND:
        return replacement
    kind = kind_of(node)
    if id(node) in ancestors or not (parts := children(node, kind)):
        return node
    ancestors = (*ancestors, id(node))
    return with_children(
        node, kind, [(key, rebuild(old, replace, ancestors)) for key, old in parts]
    )


def with_children(node: Any, kind: Kind, new: list[tuple[Any, object]]) -> Any:
    """Return a copy of an inner node, with `new` as its `children`."""
    values = [child for _, child in new]
    if kind is Kind.SEQUENCE and not isinstance(node, list):
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if kind is Kind.PYTREE and (registered := torch_core.pytree_node(type(node))):
        return registered.unflatten_fn(values, registered.flatten_fn(node)[1])
    # `copy` would recurse forever in a `__getattr__` that reads an attribute not yet set.
    is_delegating = kind is Kind.OBJECT and hasattr(type(node), "__getattr__")
    rebuilt = object.__new__(type(node)) if is_delegating else copy.copy(node)
    for key, child in new:
        if kind is not Kind.OBJECT:
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # Frozen dataclasses refuse `setattr`.
    return rebuilt


def map_tensors(root: Tree, function: Callable[[Tensor], Tensor]) -> Tree:
    """Return a copy of the tree with `function(tensor)` for each tensor, inside KJTs too."""

    def replace(node: Tensor | KeyedJaggedTensor) -> object:
        kind = kind_of(node)
        if kind is Kind.TENSOR:
            return function(node)
        return kjts.map_tensors(node, function) if kind is Kind.KJT else DESCEND

    return rebuild(root, replace)


def tensors_in(nodes: Nodes) -> list[Tensor]:
    """Return the tensors among `nodes`, and those inside their KJTs."""
    tensors = []
    for node in nodes.values():
        kind = kind_of(node)
        if kind is Kind.TENSOR:
            tensors.append(node)
        elif kind is Kind.KJT:
            tensors += kjts.tensors(node)
    return tensors


def is_plain(tensor: Tensor) -> bool:
    """Return whether `tensor` is an ordinary dense tensor that needs no gradient."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return the dense tensors that store `tensor`, which may be sparse or nested."""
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


def batch_nbytes(batch: object) -> int:
    """Return the size in bytes of a batch's tensors, jagged ones included.

    It reads only shapes and dtypes, so it never waits for a device.

    Args:
        batch: A tensor, a `KeyedJaggedTensor`, an object with a `to` method, or a dataclass,
            container or registered pytree of those.
    """
    parts = [part for tensor in tensors_in(walk(batch)) for part in dense_parts(tensor)]
    return sum(part.numel() * part.element_size() for part in parts)


# Streams.


@dataclasses.dataclass
class StagedBatch:
    """A batch whose copy to the device has been queued."""

    batch: object
    nodes: Nodes
    tensors: list[Tensor]
    copied: torch.cuda.Event | None = None  # None on a CPU.

    def use_on(self, stream: torch.cuda.Stream) -> None:
        """Make `stream` wait for the copy, and keep the batch's memory until `stream` is done."""
        if self.copied is not None:
            stream.wait_event(self.copied)
        record_stream(self.tensors, stream)


def record_stream(tensors: list[Tensor], stream: torch.cuda.Stream) -> None:
    """Keep the allocator from reusing these tensors' memory while `stream` may read it."""
    for tensor in tensors:
        if tensor.is_cuda:
            for part in dense_parts(tensor):
                part.record_stream(stream)


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a high-priority stream for short work beside the compute stream, or None on a CPU."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


def on_stream(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    """Return a context that makes `stream` current, unless it is None."""
    return NO_CONTEXT if stream is None else stream
