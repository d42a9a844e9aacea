"""Running a sharded module's input dist, the all-to-all of ids, separately from its forward."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll, KJTAllToAllTensorsAwaitable
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, NoWait, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._common.patching import overriding
from recsys_pipeline._common.tables import walk

# Starts an all-to-all of rows that have a number for each rank, and returns a function that waits.
SendSizes = Callable[[dist.ProcessGroup, list[list[int]]], Callable[[], list[list[int]]]]


def why_not_splittable(module: ShardedModule) -> str | None:
    """Return why `input_dist` cannot run a step before the rest of `forward`, or None if it can."""
    if "forward" in vars(module) or type(module).forward is not ShardedModule.forward:
        return "its forward is overridden (is another pipeline attached to the model?)"
    if getattr(module, "_row_wise_sharded", False):
        return "its row-wise feature processors apply trained weights before the all-to-all"
    return None


def id_all_to_alls(module: nn.Module) -> list[KJTAllToAll]:
    """Return the all-to-alls that `module.input_dist` uses. They exist after its first call."""
    input_dists = [d for node in walk(module) for d in getattr(node.module, "_input_dists", ())]
    found = [getattr(input_dist, "_dist", None) for input_dist in input_dists]
    return [all_to_all for all_to_all in found if isinstance(all_to_all, KJTAllToAll)]


def sending_sizes_with(
    send: SendSizes, all_to_alls: Sequence[KJTAllToAll]
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `all_to_alls` exchange their sizes through `send`.

    TorchRec sends sizes through the GPU, so the host would wait for the previous step.
    """
    return overriding(
        (all_to_all, {"forward": functools.partial(_start, all_to_all, send)})
        for all_to_all in all_to_alls
    )


def without_profiler_labels(modules: Sequence[nn.Module]) -> overriding:
    """Return a context that skips TorchRec's slow labels on all-to-alls, unless a profiler runs."""
    is_wanted = torch.autograd.profiler._is_profiler_enabled
    return overriding([] if is_wanted else [(module, {"_module_fqn": None}) for module in modules])


def ids_if_local(request: Awaitable[Awaitable[KJTList]]) -> KJTList | None:
    """Return `request.wait().wait()` at less cost if no id leaves this rank, and otherwise None."""
    if type(request) is not KJTListSplitsAwaitable or request.callbacks:
        return None
    parts = request.awaitables
    if all(type(part) is _LocalIds and not part.ids.variable_stride_per_key() for part in parts):
        return KJTList([part.ids for part in parts])
    return None


def _start(
    all_to_all: KJTAllToAll, send: SendSizes, ids: KeyedJaggedTensor
) -> Awaitable[Awaitable[KeyedJaggedTensor]]:
    return _SentSizes(all_to_all, send, ids) if all_to_all._pg.size() > 1 else _LocalIds(ids)


class _LocalIds(Awaitable[Awaitable[KeyedJaggedTensor]]):
    """The result of an all-to-all over a single rank."""

    def __init__(self, ids: KeyedJaggedTensor) -> None:
        super().__init__()
        self.ids = ids
        ids.length_per_key()  # If this must read the device, it waits for the id stream alone.

    def _wait_impl(self) -> Awaitable[KeyedJaggedTensor]:
        return NoWait(self.ids)


class _SentSizes(Awaitable[KJTAllToAllTensorsAwaitable]):
    """An all-to-all of sizes in flight. Waiting for it starts the all-to-all of ids."""

    def __init__(self, all_to_all: KJTAllToAll, send: SendSizes, ids: KeyedJaggedTensor) -> None:
        super().__init__()
        self._all_to_all, self._ids = all_to_all, ids
        self._sizes = ids.dist_splits(all_to_all._splits)
        samples = [] if ids.variable_stride_per_key() else [[ids.stride()] * all_to_all._pg.size()]
        self._receive = send(all_to_all._pg, self._sizes + samples)

    def _wait_impl(self) -> KJTAllToAllTensorsAwaitable:
        all_to_all, ids, received = self._all_to_all, self._ids, self._receive()
        samples = None if ids.variable_stride_per_key() else received.pop()
        rank = all_to_all._pg.rank()
        first_key = sum(all_to_all._splits[:rank])
        return KJTAllToAllTensorsAwaitable(
            pg=all_to_all._pg,
            input=ids,
            splits=all_to_all._splits,
            input_splits=self._sizes,
            output_splits=received,
            input_tensors=ids.dist_tensors(),
            labels=ids.dist_labels(),
            keys=ids.keys()[first_key : first_key + all_to_all._splits[rank]],
            device=ids.device(),
            stagger=all_to_all._stagger,
            stride_per_rank=samples,
        )
