"""Makes the views that TorchRec keeps of cached host tables flush the cache before they are used.

TorchRec takes these views while it shards, for state dicts, parameters and fused optimizers. See
`_lookup/host_views.py` for what a watched view does.
"""

import functools
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import Shard
from torch.distributed.tensor import DTensor
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.optim.keyed import KeyedOptimizer

from recsys_kernels._common.tables import TableGroup
from recsys_kernels._lookup.host_views import watch
from recsys_kernels._lookup.module import LookupModule

# Where a sharded collection keeps the views that its state dict returns.
_STATE_DICT_VIEWS = "_model_parallel_name_to_sharded_tensor", "_model_parallel_name_to_dtensor"


def watch_torchrec_views(model: nn.Module, groups: list[TableGroup]) -> None:
    """Watch every view that TorchRec has of `groups`, the switched groups with host tables.

    Call it after any other change to the class of a table's weight, which it subclasses.
    """
    optimizers = [getattr(group.wrapper, "fused_optimizer", None) for group in groups]
    for module in model.modules():
        if views := [vars(module)[name] for name in _STATE_DICT_VIEWS if name in vars(module)]:
            _watch_nested([*views, *module.parameters()])
            for weight in module.parameters():
                optimizers += getattr(weight, "_in_backward_optimizers", ())
    for optimizer in optimizers:
        if isinstance(optimizer, KeyedOptimizer):
            _watch_nested([optimizer.params, optimizer.state])
    if isinstance(model, DMPCollection):
        model.sync = functools.partial(_flush_and_sync, model, [group.tbe for group in groups])


def _watch_nested(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, Mapping):
            _watch_nested(value.values())
        elif isinstance(value, DTensor):
            _watch_nested([value._local_tensor])
        elif hasattr(value, "local_shards"):
            _watch_nested(value.local_shards())
        elif isinstance(value, Shard):
            watch(value.tensor)
        elif isinstance(value, Tensor):
            watch(value)


def _flush_and_sync(
    model: DMPCollection, tbes: list[LookupModule], *args: object, **kwargs: object
) -> object:
    """Flush first, because `DMPCollection.sync` averages tables by calls that bypass the views."""
    for tbe in tbes:
        tbe.flush()
    return type(model).sync(model, *args, **kwargs)
