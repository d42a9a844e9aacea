"""The tables and kernels inside TorchRec's sharded modules."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.batched_embedding_kernel import (
    BatchedFusedEmbedding,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.types import LazyGetItemMixin, LazyNoWait, ShardedModule

from recsys_pipeline._compat import kjts
from recsys_pipeline._compat.nn_modules import children
from recsys_pipeline._compat.process_groups import sharding_group


class ReadyOutput(LazyGetItemMixin, LazyNoWait):
    """Stands in for the awaitable that a sharded collection returns."""


def replicated_parameters(module: ShardedModule) -> list[nn.Parameter]:
    """`sharded_parameter_names` alone will not do: it lists data-parallel tables too."""
    whole = tuple(f".{table}.weight" for table in _data_parallel_tables(module))
    sharded = {name for name in module.sharded_parameter_names() if not name.endswith(whole)}
    return [each for name, each in module.named_parameters() if name not in sharded]


def _data_parallel_tables(module: nn.Module) -> list[str]:
    plan = getattr(module, "module_sharding_plan", None) or {}
    own = [name for name, table in plan.items() if table.sharding_type == "data_parallel"]
    return own + [name for _, child in children(module) for name in _data_parallel_tables(child)]


_FUSED = (BatchedFusedEmbeddingBag, BatchedFusedEmbedding)
_CALLBACKS = ("post_lookup_tracker_fn", "post_odist_tracker_fn", "optim_state_tracker_fn")


def why_not_replayable(module: Any) -> str | None:
    """Why TorchRec's code around the kernels must run at every step, apart from any hooks."""
    if type(module) is ShardedEmbeddingCollection:
        if sharding_group(module).size() > 1:  # type: ignore[union-attr]
            return "the size of its all-to-all of rows varies"
        if module._need_indices or module._use_index_dedup:
            return "it returns its ids, or has index dedup"
    elif type(module) is not ShardedEmbeddingBagCollection:
        return "it is not a plain EmbeddingBagCollection or EmbeddingCollection"
    if MemoryStashingManager.is_enabled():
        return "it stashes memory"
    for lookup in module._lookups:
        if isinstance(lookup, DistributedDataParallel):
            return "it has data-parallel tables"
        if lookup._modules.get("_feature_processor") is not None:
            return "it has a feature processor"
        if any(type(each) not in _FUSED for each in _groups(lookup)):
            return "it has tables that are not in TorchRec's fused kernel"
    if any(vars(each).get(name) for each in (module, *module._lookups) for name in _CALLBACKS):
        return "it has a tracker"
    return None


def kernels(module: Any) -> list[Any]:
    return [_kernel(group) for lookup in module._lookups for group in _groups(lookup)]


def any_kernels(module: Any) -> list[Any]:
    """As `kernels`, for any sharded module."""
    lookups = filter(_has_groups, vars(module).get("_lookups", ()))
    return [getattr(group, "emb_module", None) for lookup in lookups for group in _groups(lookup)]


def ids_by_kernel(module: Any, received: Any) -> Iterator[tuple[Any, Any]]:
    """Each of `any_kernels` with its part of what `input_dist` gave, which is left as it was."""
    for lookup, ids in zip(module._lookups, received, strict=True):
        if _has_groups(lookup) and lookup._feature_splits:
            parts = kjts.shallow_copy(ids).split(lookup._feature_splits)
            for group, part in zip(_groups(lookup), parts, strict=True):
                yield getattr(group, "emb_module", None), part


def _has_groups(lookup: nn.Module) -> bool:
    return "_emb_modules" in lookup._modules


def lookup_modules(module: Any) -> list[nn.Module]:
    """Every module that a lookup calls."""
    groups = [group for lookup in module._lookups for group in _groups(lookup)]
    return [module, *module._lookups, *groups, *map(_kernel, groups), *module._output_dists]


# These two run several times a step, and a module is slow to look up its children by name.
def _groups(lookup: Any) -> Iterable[Any]:
    return lookup._modules["_emb_modules"]._modules.values()


def _kernel(group: Any) -> Any:
    return group._modules["_emb_module"]


def keys_per_kernel(module: Any) -> list[list[int]]:
    """For each type of sharding, how many of the keys that it receives go to each kernel."""
    return [lookup._feature_splits for lookup in module._lookups]


def received_samples(context: Any) -> tuple[tuple[int, ...], ...]:
    """The other ranks' batch sizes, on which the all-to-alls of embeddings depend."""
    parts = getattr(context, "sharding_contexts", ())
    return tuple(tuple(each.batch_size_per_rank) for each in parts if each is not None)


def with_sequences(context: Any, ids: list[Any]) -> Any:
    """One rank's `context`, for which a sequence lookup cuts its rows as `ids` are cut."""
    context = copy.copy(context)
    context.sharding_contexts = list(map(copy.copy, context.sharding_contexts))
    for part, own in zip(context.sharding_contexts, ids, strict=True):
        # Among one rank, a split by rows leaves the ids in their order.
        part.features_before_input_dist, part.unbucketize_permute_tensor = own, None
    return context
