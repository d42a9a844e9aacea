"""The insides of a `DistributedModelParallel` and of its sharded modules."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding_tower_sharding import (
    ShardedEmbeddingTower,
    ShardedEmbeddingTowerCollection,
)
from torchrec.distributed.itep_embeddingbag import (
    ShardedITEPEmbeddingBagCollection,
    ShardedITEPEmbeddingCollection,
)
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from recsys_sharding._adapters.collectives import AllReduceHook
from recsys_sharding._adapters.kernel import Kernel

_OWN_ROW_MAP = "each replica maps ids to rows in its own way, so their rows cannot be averaged"
_NO_2D = "TorchRec shards towers over the whole world, not inside a sharding group"
_UNSUPPORTED_MODULES = {
    ShardedManagedCollisionCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingBagCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingCollection: _OWN_ROW_MAP,
    ShardedEmbeddingTower: _NO_2D,
    ShardedEmbeddingTowerCollection: _NO_2D,
}


def unwrapped(model: Any) -> nn.Module:
    return model.module if isinstance(model, DistributedModelParallel) else model


def sharded_modules(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return modules_of_type(ShardedModule, module)


def modules_of_type(kind: type, module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each one under `module`, with its path. A sharded module's `named_modules` hides some."""
    if isinstance(module, kind):
        yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_of_type(kind, child, f"{path}.{name}" if path else name)


def find_kernels(model: Any) -> list[Kernel]:
    """The kernels of a DistributedModelParallel, without those of data-parallel tables."""
    kernels: dict[int, Kernel] = {}
    for path, sharded in sharded_modules(unwrapped(model)):
        lookups = [sharded._lookup] if hasattr(sharded, "_lookup") else []
        for lookup in lookups or getattr(sharded, "_lookups", []):
            if isinstance(lookup, DistributedDataParallel):
                continue
            for wrapper in lookup._emb_modules:
                if wrapper.config.embedding_tables[0].local_metadata is not None:
                    env = getattr(sharded, "_env", model._env)
                    kernels.setdefault(id(wrapper), Kernel(wrapper, lookup, path, env))
    return list(kernels.values())


def check_modules_can_sync(model: Any) -> None:
    for path, sharded in sharded_modules(model.module):
        for kind, reason in _UNSUPPORTED_MODULES.items():
            if isinstance(sharded, kind):
                raise ValueError(f"module {path!r} is a {kind.__name__}: {reason}")


def stock_all_reduce_hook(model: Any) -> AllReduceHook | None:
    """A DMPCollection's custom reducer, as `(group, tensors)` whichever way it was given."""
    if (hook := getattr(model, "_all_reduce_hook", None)) is not None:  # TorchRec 1.9
        return hook
    if (custom := getattr(model, "_custom_all_reduce", None)) is not None:
        return lambda _group, tensors: custom(tensors)
    return None


def sharded_parameter_names(model: Any) -> set[str]:
    """The parameters of tables that are split over ranks, not copied to each."""
    names = set()
    for path, sharded in sharded_modules(unwrapped(model)):
        for table, sharding in getattr(sharded, "module_sharding_plan", {}).items():
            if sharding.sharding_type != "data_parallel":
                every = sharded.named_parameters(path)
                names |= {name for name, _ in every if name.endswith(f".{table}.weight")}
    return names


def table_names(model: Any) -> set[str]:
    """The state dict's keys of embedding tables, however they are sharded, if at all."""
    module, plain = unwrapped(model), nn.Embedding | nn.EmbeddingBag
    owners = [(path, each) for path, each in module.named_modules() if isinstance(each, plain)]
    owners += sharded_modules(module)
    return {name for path, owner in owners for name, _ in owner.named_parameters(path)}


def before_load_state_dict(module: nn.Module, callback: Callable[[], None]) -> None:
    module._register_load_state_dict_pre_hook(lambda *_: callback())
