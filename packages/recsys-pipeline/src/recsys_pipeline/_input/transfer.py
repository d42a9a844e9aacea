"""Copying a batch to the device on a side stream.

The staged batch shares no memory with the loader's, which the loader may refill while the staged
one waits in the queue. So what the batch's `to` leaves on the host is copied too.
"""

import array
import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes, StagedBatch, on_stream, record_stream
from recsys_pipeline._compat import kjts, torch_core

# An object with more parts than this is taken for a vocabulary or a data set, which batches share.
_MOST_COPIED_PARTS = 256
_EVENTS = 64
_PLAIN_OPTIONS = {"device", "non_blocking"}


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Return the CPU, or a CUDA device with its index. Raise `ValueError` for any other."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be a CPU or CUDA device, not {device}")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


class Buffers:
    """Allocates each of a batch's tensors at a steady capacity, though jagged sizes vary.

    Each batch owns its buffers. Because their sizes repeat, torch's caching allocator gives a later
    batch the same blocks, once no tensor points into them and their streams are done. So an output
    that aliases its batch, as DLRM's labels do, is never overwritten.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capacities: dict[tuple[int, torch.dtype], int] = {}

    def copy(self, index: int, source: Tensor, dtype: torch.dtype, non_blocking: bool) -> Tensor:
        """Copy the batch's `index`-th tensor, which must be contiguous, into a buffer."""
        size = source.numel()
        capacity = self._capacities.setdefault((index, dtype), size)
        if size == capacity:  # One operator instead of three, for tensors of a fixed size.
            return source.to(self._device, dtype, non_blocking=non_blocking, copy=True)
        if size > capacity:  # Leave a margin, or every new largest batch would need new blocks.
            capacity = self._capacities[index, dtype] = size + size // 16
        buffer = torch.empty(capacity, dtype=dtype, device=self._device)
        return buffer.as_strided(source.shape, source.stride()).copy_(source, non_blocking)

    def reset(self) -> None:
        """Forget the capacities."""
        self._capacities.clear()


class Transfer:
    """Copies batches to `device`, on `stream` and into `buffers` if those are given."""

    def __init__(
        self,
        device: torch.device,
        stream: torch.cuda.Stream | None,
        buffers: Buffers | None,
        non_blocking: bool = True,
    ) -> None:
        self._device, self._stream, self._buffers = device, stream, buffers
        self._non_blocking = non_blocking and device.type == "cuda"
        self._last_copy: torch.cuda.Event | None = None
        # Making an event costs more than recording it. A reused one only marks a later copy.
        self._events = itertools.cycle(torch.cuda.Event() for _ in range(_EVENTS))

    def wait_for_last_copy(self) -> None:
        """Block until the last batch is copied, after which its loader may overwrite it."""
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None

    def stage(self, batch: object) -> StagedBatch:
        """Queue the copy of `batch`. Raise `TypeError` if it is not a supported kind of batch."""
        if batch is None or _batch.kind_of(batch) is Kind.OPAQUE:
            raise TypeError(
                f"the iterator gave a {type(batch).__name__}, but a batch must be a tensor, have a"
                " `to` method, or be a dataclass, dict, list, tuple or registered pytree"
            )
        originals: list[Tensor] = []
        batch = _batch.rebuild(batch, functools.partial(_copy_host_data, originals))
        if self._stream is not None and any(tensor.is_cuda for tensor in originals):
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            record_stream(originals, self._stream)
        mode = _CopyMode(self._device, self._buffers, self._non_blocking)
        with on_stream(self._stream):
            with mode:
                moved = _batch.rebuild(batch, self._move)
            nodes = _batch.walk(moved)
            # Every copy needs `record_stream`, even one that `to` put where the walk does not look.
            tensors = mode.copies
            if not tensors.keys() >= set(map(id, _batch.tensors_in(nodes))):
                nodes = _clone_shared_tensors(nodes, originals)
                tensors = tensors | {id(tensor): tensor for tensor in _batch.tensors_in(nodes)}
        if self._stream is not None:
            self._last_copy = self._stream.record_event(next(self._events))
        for node in nodes.values():
            if issubclass(type(node), KeyedJaggedTensor):
                kjts.set_caches_after_copy(node, mode.host_originals)
        return StagedBatch(nodes["batch"], nodes, list(tensors.values()), self._last_copy)

    def _move(self, node: Any) -> object:
        cls = node.__class__
        if not callable(getattr(cls, "to", None)) or isinstance(node, nn.Module):
            return _batch.DESCEND
        options = {"non_blocking": self._non_blocking} if _takes_non_blocking(cls) else {}
        moved = node.to(self._device, **options)
        return node if moved is None else moved  # It has moved our copy of the node in place.


@functools.lru_cache(maxsize=1024)
def _takes_non_blocking(cls: type[Pipelineable]) -> bool:
    try:
        parameters = inspect.signature(cls.to).parameters.values()
    except (TypeError, ValueError):  # It is built in, as `Tensor.to` is.
        return True
    return any(p.name == "non_blocking" or p.kind is p.VAR_KEYWORD for p in parameters)


class _CopyMode(TorchFunctionMode):
    """Carries out the `Tensor.to(device)` calls that a batch's own `to` makes.

    The batch still decides what moves and what is cast, as it does in a plain loop.
    """

    def __init__(self, device: torch.device, buffers: Buffers | None, non_blocking: bool) -> None:
        super().__init__()
        # Both are by the `id` of a copy.
        self.copies: dict[int, Tensor] = {}
        self.host_originals: dict[int, Tensor] = {}
        self._device, self._buffers, self._non_blocking = device, buffers, non_blocking

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.to and _batch.is_plain(args[0]):
            given = args[1] if len(args) == 2 else kwargs.get("device")
            if given is self._device and len(args) <= 2 and kwargs.keys() <= _PLAIN_OPTIONS:
                return self._copy(args[0], args[0].dtype)  # The usual call, which needs no parsing.
            device, dtype = torch_core.parse_to(args[1:], kwargs)
            if device is not None and self._is_target(device):
                return self._copy(args[0], dtype or args[0].dtype)
        return func(*args, **kwargs)

    def _is_target(self, device: torch.device) -> bool:
        return device.type == self._device.type and device.index in (None, self._device.index)

    def _copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        is_upload = source.is_cpu and self._device.type == "cuda"
        # A copy from pageable memory would block the host until the stream reached it.
        sent = source.pin_memory() if is_upload and self._non_blocking else source
        if self._buffers is not None and source.is_contiguous() and source.numel():
            result = self._buffers.copy(len(self.copies), sent, dtype, self._non_blocking)
        else:
            result = sent.to(self._device, dtype, non_blocking=self._non_blocking, copy=True)
        self.copies[id(result)] = result
        if is_upload:
            self.host_originals[id(result)] = source
        return result


def _clone_shared_tensors(moved: Nodes, originals: list[Tensor]) -> Nodes:
    """Return a moved batch's nodes, with a clone of each tensor that aliases one of `originals`."""
    storages = set(map(_storage_key, originals))

    def is_shared(tensor: Tensor) -> bool:
        is_data = not tensor.requires_grad and tensor.numel() > 0
        return is_data and _storage_key(tensor) in storages

    if not any(map(is_shared, _batch.tensors_in(moved))):
        return moved
    batch = _batch.map_tensors(moved["batch"], lambda t: t.clone() if is_shared(t) else t)
    return _batch.walk(batch)


def _storage_key(tensor: Tensor) -> int:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else id(tensor)


def _copy_host_data(tensors: list[Tensor], node: Any) -> object:
    """Copy arrays and small records, for `rebuild`, which copies the containers around them.

    The tensors that it passes over are added to `tensors`.
    """
    kind = _batch.kind_of(node)
    if kind is Kind.TENSOR or kind is Kind.KJT:
        tensors += [node] if kind is Kind.TENSOR else kjts.tensors(node)
        return node
    if kind is not Kind.OPAQUE:
        return node if kind is Kind.CONSTANT else _batch.DESCEND
    if isinstance(node, memoryview):
        return numpy.array(node).data
    if _is_array(node):
        return copy.copy(node)
    return copy.deepcopy(node) if _batch.attributes(node) and _is_record(node) else node


def _is_array(node: object) -> bool:
    # NumPy's and pandas' arrays have `__array__`. A list is opaque, and comes here, if it is long.
    is_numpy = hasattr(type(node), "__array__") and hasattr(type(node), "copy")
    return is_numpy or isinstance(node, (array.array, bytearray, list, set))


def _is_record(node: object) -> bool:
    """Return whether `node` is a small object of the user's that contains nothing but data."""
    pending = [node]
    for count in itertools.count():
        if not pending or count > _MOST_COPIED_PARTS:
            break
        part = pending.pop()
        if isinstance(part, Tensor) and part.requires_grad:
            return False
        if (kind := _batch.kind_of(part)) is not Kind.OPAQUE:
            pending += [child for _, child in _batch.children(part, kind)]
        elif not _is_array(part):
            if callable(part) or not (attributes := _batch.attributes(part)):
                return False
            pending += [child for _, child in attributes]
    return not pending
