"""The tables and kernels inside TorchRec's sharded modules."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.types import LazyGetItemMixin, LazyNoWait, ShardedModule

from recsys_pipeline._compat.nn_modules import children, has_hooks
from recsys_pipeline._compat.process_groups import model_group


class ReadyOutput(LazyGetItemMixin, LazyNoWait):
    """Stands in for the awaitable that a sharded `EmbeddingBagCollection` returns."""


def replicated_parameters(module: ShardedModule) -> list[nn.Parameter]:
    """`sharded_parameter_names` alone will not do: it lists data-parallel tables too."""
    whole = tuple(f".{table}.weight" for table in _data_parallel_tables(module))
    sharded = {name for name in module.sharded_parameter_names() if not name.endswith(whole)}
    return [each for name, each in module.named_parameters() if name not in sharded]


def _data_parallel_tables(module: nn.Module) -> list[str]:
    plan = getattr(module, "module_sharding_plan", None) or {}
    own = [name for name, table in plan.items() if table.sharding_type == "data_parallel"]
    return own + [name for _, child in children(module) for name in _data_parallel_tables(child)]


_CALLBACKS = ("post_lookup_tracker_fn", "post_odist_tracker_fn", "optim_state_tracker_fn")


def local_kernels(module: Any, context: Any) -> list[nn.Module] | None:
    """The kernels behind `module`, if its lookup has no collective, and no Python that matters."""
    group = model_group(module)
    if type(module) is not ShardedEmbeddingBagCollection or (group and group.size() > 1):
        return None
    if context.divisor is not None or context.variable_batch_per_feature:
        return None
    if MemoryStashingManager.is_enabled():
        return None
    kernels, around = [], [module, *module._output_dists]
    for lookup in module._lookups:
        if isinstance(lookup, DistributedDataParallel) or lookup._feature_processor is not None:
            return None
        around += [lookup, *lookup._emb_modules]
        kernels += [getattr(each, "emb_module", each) for each in lookup._emb_modules]
    for each in (*around, *kernels):
        if has_hooks(each) or any(map(vars(each).get, _CALLBACKS)):
            return None
    return kernels
