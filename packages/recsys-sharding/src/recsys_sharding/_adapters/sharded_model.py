"""The internals of TorchRec's `DistributedModelParallel` and of its sharded modules."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.remote_device import _remote_device
from torchrec.distributed import comm
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embedding_tower_sharding import (
    ShardedEmbeddingTower,
    ShardedEmbeddingTowerCollection,
)
from torchrec.distributed.itep_embeddingbag import (
    ShardedITEPEmbeddingBagCollection,
    ShardedITEPEmbeddingCollection,
)
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection
from torchrec.distributed.types import ShardedModule, ShardedTensor, ShardingEnv2D

from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._common.patching import overriding
from recsys_sharding._common.tables import find_table_groups, walk

Module = TypeVar("Module", bound=nn.Module)

_OWN_ROW_MAP = "each replica maps ids to rows in its own way, so their rows cannot be averaged"
_NO_2D = "TorchRec shards towers over all ranks, not inside a sharding group"
_UNSUPPORTED_MODULES = {
    ShardedManagedCollisionCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingBagCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingCollection: _OWN_ROW_MAP,
    ShardedEmbeddingTower: _NO_2D,
    ShardedEmbeddingTowerCollection: _NO_2D,
}

# Modules and tables.


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside a `DistributedModelParallel`, or any other module as it is."""
    return model.module if isinstance(model, DistributedModelParallel) else model


def modules_of_type(kind: type[Module], root: nn.Module) -> Iterator[tuple[str, Module]]:
    """Yield each such module with its path. A shared one comes once a path, as in a state dict."""
    for node in walk(root, remove_duplicate=False):
        if isinstance(node.module, kind):
            yield node.path, node.module


def sharded_modules(root: nn.Module) -> Iterator[tuple[str, ShardedModule]]:
    return modules_of_type(ShardedModule, root)


def sharded_parameter_names(model: nn.Module) -> set[str]:
    """Return the parameter names of the sharded tables that are not data-parallel."""
    names = set()
    for path, sharded in sharded_modules(unwrapped(model)):
        for table, sharding in getattr(sharded, "module_sharding_plan", {}).items():
            if sharding.sharding_type != "data_parallel":
                parameters = sharded.named_parameters(path)
                names |= {name for name, _ in parameters if name.endswith(f".{table}.weight")}
    return names


def table_names(model: nn.Module) -> set[str]:
    """Return the state dict keys of all embedding tables, sharded or not."""
    root, unsharded = unwrapped(model), nn.Embedding | nn.EmbeddingBag
    owners = [(path, child) for path, child in root.named_modules() if isinstance(child, unsharded)]
    owners += sharded_modules(root)
    return {name for path, owner in owners for name, _ in owner.named_parameters(path)}


def check_modules_can_sync(model: DistributedModelParallel) -> None:
    """Raise ValueError if the model has a sharded module that replicas cannot average."""
    for path, sharded in sharded_modules(model.module):
        for kind, reason in _UNSUPPORTED_MODULES.items():
            if isinstance(sharded, kind):
                raise ValueError(f"module {path!r} is a {kind.__name__}: {reason}")


# Ranks and process groups.


def environment_2d(model: object) -> ShardingEnv2D | None:
    """Return the model's sharding environment, or None if it is not sharded in two dimensions."""
    env = getattr(model, "_env", None)
    return env if isinstance(env, ShardingEnv2D) else None


def make_environment(mesh: DeviceMesh, node_group_size: int, inter_host: bool) -> ShardingEnv2D:
    """Return TorchRec's environment for a mesh with the dimensions "replicate" and "shard"."""
    env = ShardingEnv2D(
        sharding_pg=mesh.get_group("shard"),
        replica_pg=mesh.get_group("replicate"),
        global_pg=dist.group.WORLD,
        device_mesh=mesh,
        node_group_size=node_group_size,
        use_inter_host_allreduce=inter_host,
    )
    # State dicts then hold ShardedTensors, as those of DistributedModelParallel do.
    env.output_dtensor = False
    return env


def own_host_groups() -> overriding:
    """Return a context in which a model that is being sharded gets per-host groups of its own.

    TorchRec caches the groups of table-row-wise and grid tables in globals, and would reuse them
    for a model with another layout. The shardings keep the groups that they were built with, so
    the globals get their previous values back on exit. Call `keep_node_group_size` afterwards.
    """
    cached = "_INTRA_PG_2D", "_CROSS_PG_2D", "_NODE_GROUP_SIZE_2D"
    return overriding([(comm, dict.fromkeys(cached))])


def keep_node_group_size(model: DistributedModelParallel) -> None:
    """Have the model's grid tables go on using its own number of ranks per host.

    `named_parameters_by_table` builds new optimizers at each call, and for a grid table it reads
    that number from a global. Nothing else in TorchRec reads the globals after sharding.
    """
    for _, sharded in sharded_modules(model.module):
        tables = getattr(sharded, "module_sharding_plan", {}).values()
        if any(table.sharding_type == "grid_shard" for table in tables):
            for wrapper in (group.wrapper for group in find_table_groups(sharded)):
                wrapper.named_parameters_by_table = functools.partial(
                    _parameters_by_table, wrapper, model._env.node_group_size
                )


def _parameters_by_table(
    wrapper: BaseEmbedding, node_group_size: int
) -> Iterator[tuple[str, Tensor]]:
    with overriding([(comm, {"_NODE_GROUP_SIZE_2D": node_group_size})]):
        return iter(list(type(wrapper).named_parameters_by_table(wrapper)))


def placement(rank: int, device: str) -> _remote_device:
    """Return a value for `ShardMetadata.placement`."""
    return _remote_device(f"rank:{rank}/{device}")


def stock_all_reduce_hook(model: DMPCollection) -> AllReduceHook | None:
    """Return the model's custom reducer, if it has one, as `hook(group, tensors)`."""
    if (hook := getattr(model, "_all_reduce_hook", None)) is not None:  # TorchRec 1.9
        return hook
    if (custom := getattr(model, "_custom_all_reduce", None)) is not None:
        return lambda _group, tensors: custom(tensors)
    return None


# State dicts.


def before_load_state_dict(module: nn.Module, callback: Callable[[], None]) -> None:
    module._register_load_state_dict_pre_hook(lambda *_: callback())


def prepare_state_dicts(model: DistributedModelParallel) -> None:
    """Make a 2D model's state dicts behave as under 1D sharding, and refuse incomplete ones.

    Their ShardedTensors move to the default process group. The shards name global ranks, so
    `gather`, pickling and deep copies fail in any other group.
    """
    tensors = [tensor for state in model._optim.state.values() for tensor in state.values()]
    for _, sharded in sharded_modules(model.module):
        if tables := getattr(sharded, "_model_parallel_name_to_sharded_tensor", None):
            tensors += tables.values()
            sharded._register_load_state_dict_pre_hook(_require_own_shards, with_module=True)
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            tensor._process_group = dist.group.WORLD


def _require_own_shards(
    module: ShardedModule, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Raise if the state dict lacks a shard that this rank holds.

    TorchRec's own hook has run, and turned each table with no local shard into an empty tensor.
    It would go on to skip that table silently.
    """
    for name, weight in module.named_parameters():
        given = state.get(prefix + name)
        if given is not None and given.numel() == 0 < weight.numel():
            raise ValueError(
                f"the state dict has no shard of {name!r} for this rank. Load the state dict that "
                "this rank saved under the same plan, or use save_checkpoint and load_checkpoint"
            )
