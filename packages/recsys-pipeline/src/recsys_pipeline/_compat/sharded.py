"""What the pipeline reads inside TorchRec's sharded modules.

A TBE is a table-batched embedding module. `_common/tables.py` finds them.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.batched_embedding_kernel import (
    BatchedFusedEmbedding,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.embedding import EmbeddingCollectionContext, ShardedEmbeddingCollection
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.types import LazyGetItemMixin, LazyNoWait, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline._common.tables import lookups_of, tbe_of, wrappers_of
from recsys_pipeline._compat import kjts
from recsys_pipeline._compat.distributed import sharding_group
from recsys_pipeline._compat.nn_modules import children

_FUSED_WRAPPERS = (BatchedFusedEmbeddingBag, BatchedFusedEmbedding)
_TRACKERS = ("post_lookup_tracker_fn", "post_odist_tracker_fn", "optim_state_tracker_fn")


class ReadyOutput(LazyGetItemMixin, LazyNoWait):
    """An awaitable like the one that a sharded collection returns, with its result ready."""


def replicated_parameters(module: ShardedModule) -> list[nn.Parameter]:
    """Return the parameters of `module` that every rank has in full."""
    # `sharded_parameter_names` lists data-parallel tables too.
    suffixes = tuple(f".{table}.weight" for table in _data_parallel_tables(module))
    sharded = {name for name in module.sharded_parameter_names() if not name.endswith(suffixes)}
    return [parameter for name, parameter in module.named_parameters() if name not in sharded]


def _data_parallel_tables(module: nn.Module) -> list[str]:
    plan = getattr(module, "module_sharding_plan", None) or {}
    own = [name for name, table in plan.items() if table.sharding_type == "data_parallel"]
    return own + [name for _, child in children(module) for name in _data_parallel_tables(child)]


class Callees(NamedTuple):
    """The modules that a sharded module calls in `compute_and_output_dist`."""

    tbes: list[nn.Module]
    modules: list[nn.Module]  # Its lookups, their wrappers, the TBEs and the output dists.


def replayable_callees(module: ShardedModule) -> Callees | str:
    """Return what `module` calls, or the reason why its Python must run at every step.

    It checks TorchRec's code alone: neither hooks nor the TBEs themselves.
    """
    if type(module) is ShardedEmbeddingCollection:
        if (group := sharding_group(module)) is not None and group.size() > 1:
            return "the size of its all-to-all of rows varies"
        if module._need_indices or module._use_index_dedup:
            return "it returns its ids, or has index dedup"
    elif type(module) is not ShardedEmbeddingBagCollection:
        return "it is not a plain EmbeddingBagCollection or EmbeddingCollection"
    if MemoryStashingManager.is_enabled():
        return "it stashes memory"
    lookups, wrappers, tbes = lookups_of(module), [], []
    for lookup in lookups:
        if isinstance(lookup, DistributedDataParallel):
            return "it has data-parallel tables"
        if lookup._modules.get("_feature_processor") is not None:
            return "it has a feature processor"
        for wrapper in wrappers_of(lookup):
            if type(wrapper) not in _FUSED_WRAPPERS or (tbe := tbe_of(wrapper)) is None:
                return "it has tables that are not on TorchRec's fused compute kernel"
            wrappers.append(wrapper)
            tbes.append(tbe)
    for owner in (module, *lookups):
        if any(map(vars(owner).get, _TRACKERS)):
            return "it has a tracker"
    return Callees(tbes, [*lookups, *wrappers, *tbes, *module._output_dists])


def ids_by_tbe(
    module: ShardedModule, received: KJTList
) -> Iterator[tuple[nn.Module | None, KeyedJaggedTensor]]:
    """Yield each TBE with its part of `received`, the result of the input dist.

    Data-parallel tables are skipped, and `received` is not changed.
    """
    for lookup, ids in zip(lookups_of(module), received, strict=True):
        if wrappers := wrappers_of(lookup):
            parts = kjts.shallow_copy(ids).split(lookup._feature_splits)
            yield from zip(map(tbe_of, wrappers), parts, strict=True)


def keys_per_tbe(module: ShardedModule) -> list[list[int]]:
    """Return, for each sharding type, how many of the received keys go to each TBE."""
    return [lookup._feature_splits for lookup in lookups_of(module)]  # type: ignore[misc]


def batch_sizes_per_rank(context: Multistreamable) -> tuple[tuple[int, ...], ...]:
    """Return every rank's batch size for each sharding type. The output dists depend on them."""
    shardings = getattr(context, "sharding_contexts", ())
    return tuple(tuple(own.batch_size_per_rank) for own in shardings if own is not None)


def with_sequences(
    context: EmbeddingCollectionContext, ids: Sequence[KeyedJaggedTensor]
) -> EmbeddingCollectionContext:
    """Return a copy of `context` under which the looked-up rows are split as `ids` are.

    `ids` has a jagged tensor for each sharding type. The module must be sharded over one rank.
    """
    context = copy.copy(context)
    context.sharding_contexts = list(map(copy.copy, context.sharding_contexts))
    for sharding, own in zip(context.sharding_contexts, ids, strict=True):
        # Row-wise sharding over one rank leaves the ids in their order.
        sharding.features_before_input_dist, sharding.unbucketize_permute_tensor = own, None
    return context
