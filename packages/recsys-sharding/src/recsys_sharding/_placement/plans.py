"""Check and place the sharding plan of one sharding group."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import ShardedModule, ShardingPlan

from recsys_sharding._adapters import fused_options, sharded_model

_PER_HOST_TYPES = ("table_row_wise", "grid_shard")


def shardable_modules(module: nn.Module, sharders: list, path: str = "") -> Iterator[tuple]:
    """The path, module and sharder of each module that a sharder accepts."""
    if isinstance(module, ShardedModule):
        raise ValueError(f"module {path!r} is sharded already; pass a model that is not")
    sharder = next((s for s in reversed(sharders) if s.module_type is type(module)), None)
    if sharder is not None:
        yield path, module, sharder
        return
    for name, child in module.named_children():
        yield from shardable_modules(child, sharders, f"{path}.{name}" if path else name)


def describe_model(module: nn.Module, sharders: list) -> dict[str, Any]:
    """What all ranks' models and sharders must have in common."""
    description: dict[str, Any] = {
        f"parameter {name!r}": (tuple(p.shape), str(p.dtype), *fused_options.attached_optimizers(p))
        for name, p in module.named_parameters()
        if not nn.parameter.is_lazy(p)
    }
    for path, child, sharder in shardable_modules(module, sharders):
        weights = sharder.shardable_parameters(child)
        frozen = [name for name, weight in weights.items() if not weight.requires_grad]
        description[f"the frozen tables of {path!r}"] = frozen
        description[f"the fused_params for {path!r}"] = getattr(sharder, "fused_params", None) or {}
        for method in ("embedding_bag_configs", "embedding_configs"):
            for position, table in enumerate(getattr(child, method, list)()):
                pooling = getattr(table, "pooling", None)
                details = (table.name, table.feature_names, table.data_type, pooling)
                description[f"table {position} of {path!r}"] = details
    return description


def describe_plan(plan: Any) -> dict[str, Any]:
    description: dict[str, Any] = {"whether a plan is given": plan is not None}
    for path, name, table in _tables(plan) if plan is not None else ():
        shards = [(shard.shard_offsets, shard.shard_sizes) for shard in _shards(table)]
        details = (table.sharding_type, table.compute_kernel, table.ranks, shards)
        description[f"the plan for table {name!r} of {path!r}"] = details
    return description


def check_plan(plan: Any, module: nn.Module, sharders: list, group_size: int) -> None:
    if not isinstance(plan, ShardingPlan):
        raise TypeError(
            f"plan must be a ShardingPlan({{module path: module plan}}), not {type(plan).__name__}"
        )
    modules = {
        path: (child, sharder) for path, child, sharder in shardable_modules(module, sharders)
    }
    for path, tables in plan.plan.items():
        if path not in modules:
            raise ValueError(
                f"the plan names module {path!r}, but the sharders accept only {sorted(modules)}"
            )
        child, sharder = modules[path]
        for name, weight in sharder.shardable_parameters(child).items():
            if name not in tables:
                raise ValueError(f"the plan has nothing for table {name!r} of {path!r}")
            _check_table(name, tables[name], list(weight.shape), group_size)
    node_group_size(plan, group_size)


def _check_table(name: str, table: Any, shape: list[int], group_size: int) -> None:
    if table.sharding_type == "data_parallel":
        return
    shards = _shards(table)
    advice = f"plan for one sharding group (sharding_group_size is {group_size}), not for the world"
    if table.sharding_type == "row_wise" and len(shards) != group_size:
        raise ValueError(f"the plan splits table {name!r} over {len(shards)} ranks; {advice}")
    for rank in [*(table.ranks or []), *_shard_ranks(table)]:
        if not 0 <= rank < group_size:
            raise ValueError(f"the plan puts table {name!r} on rank {rank}; {advice}")
    planned = [
        max((shard.shard_offsets[axis] + shard.shard_sizes[axis] for shard in shards), default=0)
        for axis in (0, 1)
    ]
    if planned != shape:
        raise ValueError(f"the plan takes table {name!r} to be {planned}, but it is {shape}")


def node_group_size(plan: Any, group_size: int) -> int:
    """The ranks to a host that the plan's table-row-wise and grid tables assume."""
    sizes = {
        sum(shard.shard_offsets[1] == 0 for shard in _shards(table))
        for _, _, table in _tables(plan)
        if table.sharding_type in _PER_HOST_TYPES
    }
    if len(sizes) > 1 or any(group_size % size for size in sizes):
        raise ValueError(
            f"the plan splits rows over hosts of {sorted(sizes)} ranks; it must be one size that "
            f"divides sharding_group_size {group_size}"
        )
    return sizes.pop() if sizes else group_size


def check_kernels(plan: Any, module: nn.Module, sharders: list, device: torch.device) -> None:
    """Raise what FBGEMM would raise only on the ranks that hold a table, with the rest waiting."""
    accepted: list[dict[str, Any]] = []
    for path, child, sharder in shardable_modules(module, sharders):
        for name, weight in sharder.shardable_parameters(child).items():
            table = plan.plan[path][name] if path in plan.plan else None
            if table is None or not table.compute_kernel.startswith("fused"):
                continue
            for shard in _shards(table):
                if shard.shard_sizes[1] % 4:
                    raise ValueError(
                        f"table {name!r} has a shard {shard.shard_sizes[1]} wide; FBGEMM needs a "
                        "multiple of 4, unless the table is data-parallel"
                    )
            if (options := fused_options.fbgemm_options(sharder, weight)) in accepted:
                continue
            try:
                fused_options.check_fbgemm_accepts(options, device)
            except (AssertionError, TypeError, ValueError) as error:
                raise ValueError(
                    f"FBGEMM refuses the fused parameters of table {name!r}: {error}"
                ) from error
            accepted.append(options)


def place_plan(plan: Any, group_ranks: list[int], devices: list[str]) -> Any:
    """A copy of the plan in global ranks, for the sharding group of `group_ranks`."""
    placed = ShardingPlan({path: copy.copy(tables) for path, tables in plan.plan.items()})
    for path, name, original in _tables(plan):
        # One table at a time, since a plan may use the same object for several.
        table = placed.plan[path][name] = copy.deepcopy(original)
        if table.sharding_type == "data_parallel":
            continue
        for shard, rank in zip(_shards(table), _shard_ranks(original), strict=True):
            shard.placement = sharded_model.placement(group_ranks[rank], devices[group_ranks[rank]])
        table.ranks = [group_ranks[rank] for rank in table.ranks or _shard_ranks(original)]
    return placed


def _tables(plan: Any) -> Iterator[tuple[str, str, Any]]:
    for path, tables in plan.plan.items():
        for name, table in tables.items():
            yield path, name, table


def _shards(table: Any) -> list[Any]:
    return getattr(table.sharding_spec, "shards", [])


def _shard_ranks(table: Any) -> list[int]:
    shards = _shards(table)
    if table.sharding_type == "row_wise":
        return list(range(len(shards)))
    if table.ranks is not None and len(table.ranks) == len(shards):
        return list(table.ranks)
    return [shard.placement.rank() for shard in shards]
