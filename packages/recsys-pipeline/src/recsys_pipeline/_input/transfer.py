"""Copying a batch to the device, on a stream of its own and into reused buffers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import kjts, torch_core
from recsys_pipeline._input.buffers import BufferPool
from recsys_pipeline._input.copies import with_own_data, with_own_tensors
from recsys_pipeline._streams import Staged, on_stream, record_stream


def resolve_device(device: torch.device | str | int) -> torch.device:
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be a CPU or CUDA device, not {device}")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


class _Copies(TorchFunctionMode):
    """Carries out the `Tensor.to(device)` calls that a batch's own `to` makes.

    The batch still decides what moves and what is cast, as it does in a plain loop.
    """

    def __init__(self, device: torch.device, pool: BufferPool | None, non_blocking: bool) -> None:
        super().__init__()
        self.origins: dict[int, torch.Tensor] = {}
        self._copies: list[torch.Tensor] = []  # kept alive, so that their ids stay theirs
        self._device, self._pool, self._non_blocking = device, pool, non_blocking

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and _batch.is_plain(args[0]):
            device, dtype = torch_core.parse_to(args[1:], kwargs) or (None, None)
            if device is not None and self._is_ours(device):
                return self._copy(args[0], dtype or args[0].dtype)
        return func(*args, **kwargs)

    def made_all(self, tensors: list[torch.Tensor]) -> bool:
        return set(map(id, self._copies)).issuperset(map(id, tensors))

    def _is_ours(self, device: torch.device) -> bool:
        return device.type == self._device.type and device.index in (None, self._device.index)

    def _copy(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        uploading = source.is_cpu and self._device.type == "cuda"
        # A copy from pageable memory would hold the host until the stream reached it.
        sent = source.pin_memory() if uploading and self._non_blocking else source
        if self._pool is not None and source.is_contiguous() and source.numel():
            copy = self._pool.take(len(self._copies), source, dtype)
            copy.copy_(sent, non_blocking=self._non_blocking)
        else:
            # Always a copy: the batch waits in a queue while its iterator may reuse the memory.
            copy = sent.to(self._device, dtype, non_blocking=self._non_blocking, copy=True)
        self._copies.append(copy)
        if uploading:
            self.origins[id(copy)] = source
        return copy


@functools.lru_cache(maxsize=1024)
def _takes_non_blocking(cls: Any) -> bool:
    try:
        parameters = inspect.signature(cls.to).parameters.values()
    except (TypeError, ValueError):  # built in, as `Tensor.to` is
        return True
    return any(each.name == "non_blocking" or each.kind is each.VAR_KEYWORD for each in parameters)


class Transfer:
    """Stages batches on `device`, through `stream` and into `pool` where they are given."""

    def __init__(
        self,
        device: torch.device,
        stream: torch.cuda.Stream | None,
        pool: BufferPool | None,
        non_blocking: bool = True,
    ) -> None:
        self._device, self._stream, self._pool = device, stream, pool
        self._non_blocking = non_blocking and device.type == "cuda"
        self._last_copy: torch.cuda.Event | None = None

    def finish_reading(self) -> None:
        """Wait for the last copy, after which the iterator may overwrite what it gave."""
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None

    def stage(self, batch: Any) -> Staged:
        if batch is None or _batch.kind_of(batch) is Kind.OPAQUE:
            raise TypeError(
                f"the iterator gave a {type(batch).__name__}, but a batch must be a tensor, have a"
                " `to` method, or be a dataclass, dict, list, tuple or registered pytree"
            )
        sources = _batch.tensors_in(_batch.walk(batch))
        if self._stream is not None and any(tensor.is_cuda for tensor in sources):
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            record_stream(sources, self._stream)
        uploads = _Copies(self._device, self._pool, self._non_blocking)
        with on_stream(self._stream):
            batch = with_own_data(batch)
            with uploads:
                moved = _batch.rebuild(batch, self._move)
            nodes = _batch.walk(moved)
            if not uploads.made_all(tensors := _batch.tensors_in(nodes)):
                nodes = with_own_tensors(nodes, sources)
                tensors = _batch.tensors_in(nodes)
        if self._stream is not None:
            self._last_copy = self._stream.record_event()
        jagged = [node for node in nodes.values() if _batch.kind_of(node) is Kind.KJT]
        for kjt in jagged:
            kjts.after_copy(kjt, uploads.origins)
        return Staged(nodes["batch"], nodes, tensors, self._last_copy)

    def _move(self, node: Any) -> Any:
        cls = node.__class__
        if not callable(getattr(cls, "to", None)) or isinstance(node, nn.Module):
            return _batch.DESCEND
        options = {"non_blocking": self._non_blocking} if _takes_non_blocking(cls) else {}
        moved = node.to(self._device, **options)
        if moved is None:
            raise TypeError(f"{cls.__name__}.to returned None; it must return the moved batch")
        return moved
