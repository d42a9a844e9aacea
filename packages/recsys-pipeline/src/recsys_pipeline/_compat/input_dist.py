"""Running a sharded module's `input_dist`, the all-to-all of ids, apart from its forward."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll, KJTAllToAllTensorsAwaitable
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, NoWait, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat.nn_modules import children

# Starts an all-to-all of rows that hold a number for each rank. Its result waits for them.
SendSizes = Callable[[dist.ProcessGroup, list[list[int]]], Callable[[], list[list[int]]]]


def why_not_splittable(module: ShardedModule) -> str | None:
    """Why `input_dist` cannot run a step early, apart from the rest of `forward`."""
    if "forward" in vars(module) or type(module).forward is not ShardedModule.forward:
        return "its forward is overridden (is another pipeline attached to the model?)"
    if getattr(module, "_row_wise_sharded", False):
        return "its row-wise feature processors apply trained weights before the all-to-all"
    return None


def id_exchanges(module: nn.Module) -> list[KJTAllToAll]:
    """The all-to-alls that `module.input_dist` uses. They exist after its first call."""
    found = [getattr(each, "_dist", None) for each in getattr(module, "_input_dists", ())]
    own = [each for each in found if isinstance(each, KJTAllToAll)]
    return own + [each for _, child in children(module) for each in id_exchanges(child)]


def sending_sizes_with(
    send: SendSizes, exchanges: Sequence[KJTAllToAll]
) -> contextlib.AbstractContextManager[None]:
    """TorchRec sends sizes through the GPU, so the host would wait for the step before."""
    return overriding(
        (each, {"forward": functools.partial(_start, each, send)}) for each in exchanges
    )


def unlabelled(modules: Sequence[nn.Module]) -> overriding:
    """TorchRec labels each all-to-all for the profiler, which takes time even when none runs."""
    is_wanted = torch.autograd.profiler._is_profiler_enabled
    return overriding([] if is_wanted else [(each, {"_module_fqn": None}) for each in modules])


def kept_ids(request: Any) -> KJTList | None:
    """What `request.wait().wait()` would give at more cost, if none of the ids leave this rank."""
    if type(request) is not KJTListSplitsAwaitable or request.callbacks:
        return None
    parts: list[Any] = request.awaitables
    if all(type(each) is _Kept and not each.ids.variable_stride_per_key() for each in parts):
        return KJTList([each.ids for each in parts])
    return None


def _start(exchange: KJTAllToAll, send: SendSizes, ids: KeyedJaggedTensor) -> Awaitable[Any]:
    return _SentSizes(exchange, send, ids) if exchange._pg.size() > 1 else _Kept(ids)


class _Kept(Awaitable[Awaitable[KeyedJaggedTensor]]):
    def __init__(self, ids: KeyedJaggedTensor) -> None:
        super().__init__()
        self.ids = ids
        ids.length_per_key()  # If this must read the device, it waits for the id stream alone.

    def _wait_impl(self) -> Awaitable[KeyedJaggedTensor]:
        return NoWait(self.ids)


class _SentSizes(Awaitable[KJTAllToAllTensorsAwaitable]):
    """Waiting for it starts the all-to-all of ids."""

    def __init__(self, exchange: KJTAllToAll, send: SendSizes, ids: KeyedJaggedTensor) -> None:
        super().__init__()
        self._exchange, self._ids = exchange, ids
        self._sizes = ids.dist_splits(exchange._splits)
        samples = [] if ids.variable_stride_per_key() else [[ids.stride()] * exchange._pg.size()]
        self._receive = send(exchange._pg, self._sizes + samples)

    def _wait_impl(self) -> KJTAllToAllTensorsAwaitable:
        exchange, ids, received = self._exchange, self._ids, self._receive()
        samples = None if ids.variable_stride_per_key() else received.pop()
        rank = exchange._pg.rank()
        first_key = sum(exchange._splits[:rank])
        return KJTAllToAllTensorsAwaitable(
            pg=exchange._pg,
            input=ids,
            splits=exchange._splits,
            input_splits=self._sizes,
            output_splits=received,
            input_tensors=ids.dist_tensors(),
            labels=ids.dist_labels(),
            keys=ids.keys()[first_key : first_key + exchange._splits[rank]],
            device=ids.device(),
            stagger=exchange._stagger,
            stride_per_rank=samples,
        )
