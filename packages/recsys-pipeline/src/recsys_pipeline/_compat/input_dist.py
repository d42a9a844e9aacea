"""Running a sharded module's input dist, the all-to-all of ids, separately from its forward."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll, KJTAllToAllTensorsAwaitable
from torchrec.distributed.embedding_sharding import (
    KJTListSplitsAwaitable,
    bucketize_kjt_before_all2all,
)
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.sharding.dp_sharding import DpSparseFeaturesDist
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.distributed.sharding.tw_sharding import TwSparseFeaturesDist
from torchrec.distributed.sharding.twrw_sharding import TwRwSparseFeaturesDist
from torchrec.distributed.types import Awaitable, NoWait, ShardedModule
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._common.contracts import RawIdSender
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._common.tables import walk

# Starts an all-to-all of rows that have a number for each rank, and returns a function that waits.
SendSizes = Callable[[dist.ProcessGroup, list[list[int]]], Callable[[], list[list[int]]]]

# The input dists of TorchRec's sharding types.
SENDERS = (DpSparseFeaturesDist, TwSparseFeaturesDist, RwSparseFeaturesDist, TwRwSparseFeaturesDist)
_NUMBER_POSITIONS = (
    PositionWeightedModule.pre_process_input,
    PositionWeightedModuleCollection.pre_process_input,
)


def why_not_splittable(module: ShardedModule) -> str | None:
    """Return why `input_dist` cannot run a step before the rest of `forward`, or None if it can."""
    if "forward" in vars(module) or type(module).forward is not ShardedModule.forward:
        return "its forward is overridden (is another pipeline attached to the model?)"
    if getattr(module, "_row_wise_sharded", False):
        for processor in module._feature_processors.modules():
            prepare = getattr(type(processor), "pre_process_input", None)
            if prepare is not None and prepare not in _NUMBER_POSITIONS:
                return (
                    "its row-wise feature processors may use trained weights before the all-to-all"
                )
    return None


class SendingPlan(NamedTuple):
    """What the input dist of one sharding type does.

    Attributes:
        group: The ranks of its all-to-all, or None for data-parallel tables.
        keys_per_rank: How many keys go to each rank.
        rank_order: The order of the senders in a received key's bags.
        split_rows: Makes a key for each key and shard, and also returns the new place of each id
            of a sequence. Its argument has one further key, of zeros. None unless the tables
            are split by rows.
        key_order: The order in which those keys are sent, if it is not theirs.
        adds_positions: Whether `split_rows` replaces the weights with positions in the bags.
    """

    group: dist.ProcessGroup | None = None
    keys_per_rank: list[int] = []  # noqa: RUF012
    rank_order: Sequence[int] = ()
    split_rows: Callable[[KeyedJaggedTensor], tuple[KeyedJaggedTensor, torch.Tensor]] | None = None
    key_order: list[int] | None = None
    adds_positions: bool = False


def sending_plan(sender: nn.Module, ids: KeyedJaggedTensor) -> SendingPlan:
    """Return what `sender`, an instance of one of `SENDERS`, would do with `ids`."""
    if type(sender) is DpSparseFeaturesDist:
        return SendingPlan()
    fields: Any = sender
    group, splits, stagger = fields._dist._pg, fields._dist._splits, fields._dist._stagger
    step = len(splits) // stagger
    ranks = [rank for first in range(step) for rank in range(first, len(splits), step)]
    if type(sender) is TwSparseFeaturesDist:
        return SendingPlan(group, splits, ranks)
    positions = fields._has_feature_processor if ids.weights_or_none() is None else fields._need_pos
    if group.size() == 1 and not positions:
        return SendingPlan(group)
    blocks = torch.nn.functional.pad(fields._feature_block_sizes_tensor, (0, 1), value=1)
    options = {"block_sizes": blocks, "bucketize_pos": positions}
    if type(sender) is TwRwSparseFeaturesDist:
        order, options["num_buckets"] = fields._sf_staggered_shuffle, fields._local_size
    else:
        order, options["num_buckets"] = None, fields._world_size
        options["output_permute"] = fields._is_sequence
        options["keep_original_indices"] = fields._keep_original_indices

    def split_rows(ids: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, torch.Tensor]:
        split, places = bucketize_kjt_before_all2all(ids, **options)
        if hasattr(sender, "restore_ids"):
            split._values = cast(RawIdSender, sender).restore_ids(split.values())
        return split, places

    return SendingPlan(group, splits, ranks, split_rows, order, positions)


def senders_of(module: nn.Module) -> list[nn.Module]:
    """Return the input dists that `module.input_dist` uses. They exist after its first call."""
    found = [each for node in walk(module) for each in getattr(node.module, "_input_dists", ())]
    return [each for each in found if isinstance(getattr(each, "_dist", None), KJTAllToAll)]


def sending_sizes_with(
    send: SendSizes, senders: Sequence[nn.Module]
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the all-to-alls of `senders` exchange their sizes through `send`.

    TorchRec sends sizes through the GPU, so the host would wait for the previous step.
    """
    overrides = [
        (each._dist, {"forward": functools.partial(_start, each._dist, send)}) for each in senders
    ]
    # On one rank, splitting rows leaves the ids as they are.
    unsplit = {"forward": _LocalIds, "unbucketize_permute_tensor": None}
    return overriding([*overrides, *((each, unsplit) for each in senders if _splits_nothing(each))])


def _splits_nothing(sender: Any) -> bool:
    if type(sender) is not RwSparseFeaturesDist or sender._world_size > 1:
        return False
    renumbers = sender._has_multiple_blocks_per_shard and not sender._keep_original_indices
    return not (sender._has_feature_processor or sender._need_pos or renumbers)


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
