"""Make, check and compare the plan of one sharding group, and translate it to global ranks."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError, ShardingOption
from torchrec.distributed.types import (
    ModuleSharder,
    ParameterSharding,
    ShardedModule,
    ShardingPlan,
    ShardMetadata,
)

from recsys_sharding._adapters import fused_options, sharded_model
from recsys_sharding._placement.layout import Layout

logger = logging.getLogger("recsys_sharding")

Constraints = Mapping[str, ParameterConstraints]
Sharders = list[ModuleSharder]
_TableKey = tuple[str, str]  # A module's path and a table's name.

_PER_HOST_TYPES = ("table_row_wise", "grid_shard")

# Planning.


def check_planner_options(
    module: nn.Module,
    sharders: Sharders,
    plan: ShardingPlan | None,
    constraints: Constraints | None,
    batch_size: int | None,
) -> None:
    """Raise unless `constraints` and `batch_size` are valid for the model, and `plan` is None."""
    if plan is not None and (constraints is not None or batch_size is not None):
        raise ValueError(
            "constraints and batch_size guide the planner; pass them or plan, not both"
        )
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    if constraints is None:
        return
    if not isinstance(constraints, Mapping) or not all(
        isinstance(value, ParameterConstraints) for value in constraints.values()
    ):
        raise TypeError("constraints must be a dict from table names to ParameterConstraints")
    tables = {
        name
        for _, child, sharder in _shardable_modules(module, sharders)
        for name in sharder.shardable_parameters(child)
    }
    if unknown := [name for name in constraints if name not in tables]:
        raise ValueError(f"constraints name table {unknown[0]!r}, but there are {sorted(tables)}")


def make_plan(
    module: nn.Module,
    sharders: Sharders,
    device: torch.device,
    layout: Layout,
    fully_sharded: bool,
    constraints: Constraints,
    batch_size: int | None,
) -> ShardingPlan:
    """Run TorchRec's planner for one sharding group.

    Results should not depend on the plan. So a table is data-parallel only if it cannot be fused,
    since the dense optimizer then trains it. Columns are split only if the tables fit in no other
    way, since that changes what a row-wise optimizer computes.
    """
    if not any(_shardable_modules(module, sharders)):
        return ShardingPlan({})
    memory = (
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    )

    def run_planner(split_columns: bool) -> ShardingPlan:
        topology = Topology(
            world_size=layout.group_size,
            local_world_size=layout.ranks_per_host(),
            compute_device=device.type,
            hbm_cap=memory,
        )
        allowed = _allowed_sharding_types(module, sharders, layout.group_size, split_columns)
        enumerator = _Enumerator(topology, batch_size, constraints, allowed, fully_sharded)
        planner = EmbeddingShardingPlanner(
            topology, batch_size=batch_size, enumerator=enumerator, constraints=dict(constraints)
        )
        return planner.plan(module, sharders)

    try:
        plan = run_planner(split_columns=False)
    except PlannerError:
        plan = run_planner(split_columns=True)
    _warn_of_data_parallel_tables(plan, constraints)
    return plan


class _Enumerator(EmbeddingEnumerator):
    """Offers the planner only the `allowed` sharding types, unless a constraint names others.

    Constraints cannot do this: they identify a table by its name alone, and two collections, as in
    a wide-and-deep model, may use the same name.
    """

    def __init__(
        self,
        topology: Topology,
        batch_size: int | None,
        constraints: Constraints,
        allowed: dict[_TableKey, set[str]],
        fully_sharded: bool,
    ) -> None:
        super().__init__(topology, batch_size or BATCH_SIZE, dict(constraints))
        self._allowed, self._user_constraints = allowed, constraints
        self._fully_sharded = fully_sharded

    def enumerate(self, module: nn.Module, sharders: Sharders) -> list[ShardingOption]:
        options = super().enumerate(module, sharders)
        served = {(option.path, option.name) for option in options if self._is_allowed(option)}
        # A table whose sharder offers none of the allowed types keeps all of its options.
        return [
            option
            for option in options
            if self._is_allowed(option) or (option.path, option.name) not in served
        ]

    def _is_allowed(self, option: ShardingOption) -> bool:
        constraint = self._user_constraints.get(option.name) or ParameterConstraints()
        types = constraint.sharding_types or self._allowed.get((option.path, option.name), ())
        if option.sharding_type not in types:
            return False
        is_fused = option.compute_kernel == "fused"
        return not self._fully_sharded or is_fused or option.sharding_type == "data_parallel"


def _allowed_sharding_types(
    module: nn.Module, sharders: Sharders, group_size: int, split_columns: bool
) -> dict[_TableKey, set[str]]:
    allowed = {}
    for path, child, sharder in _shardable_modules(module, sharders):
        # Feature processors weight ids by their position in a bag, so bags must not be split.
        needs_complete_bags = "FeatureProcessed" in type(child).__name__
        for name, weight in sharder.shardable_parameters(child).items():
            types = {"table_wise", "row_wise"} | ({"column_wise"} if split_columns else set())
            if isinstance(child, nn.EmbeddingBag):  # TorchRec cannot shard it table-wise.
                types = types - {"table_wise"} if split_columns else {"data_parallel"}
            could_leave_a_shard_empty = len(weight) < group_size**2
            if could_leave_a_shard_empty or needs_complete_bags:
                types -= {"row_wise"}
            if weight.shape[1] % 4:  # FBGEMM's fused compute kernel refuses such a width.
                types = {"data_parallel"}
            allowed[path, name] = types
    return allowed


def _warn_of_data_parallel_tables(plan: ShardingPlan, constraints: Constraints) -> None:
    chosen_by_user = {name for name, constraint in constraints.items() if constraint.sharding_types}
    if names := [
        f"{path}.{name}".lstrip(".")
        for path, name, table in _tables(plan)
        if table.sharding_type == "data_parallel" and name not in chosen_by_user
    ]:
        logger.warning(
            "Tables %r are data-parallel, so your dense optimizer trains them, not the fused one. "
            "To be fused, a table needs a collection and a width that is a multiple of 4.",
            names,
        )


# Checking a plan.


def check_plan(plan: ShardingPlan, module: nn.Module, sharders: Sharders, group_size: int) -> None:
    """Raise unless `plan` is for this model and for one sharding group of `group_size` ranks."""
    if not isinstance(plan, ShardingPlan):
        raise TypeError(
            f"plan must be a ShardingPlan({{module path: module plan}}), not {type(plan).__name__}"
        )
    modules = {
        path: (child, sharder) for path, child, sharder in _shardable_modules(module, sharders)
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


def _check_table(name: str, table: ParameterSharding, shape: list[int], group_size: int) -> None:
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


def node_group_size(plan: ShardingPlan, group_size: int) -> int:
    """Return the ranks per host that the plan's table-row-wise and grid tables assume.

    Raises ValueError if the tables disagree, or if that number does not divide `group_size`.
    """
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


def check_fused_tables(
    plan: ShardingPlan, module: nn.Module, sharders: Sharders, device: torch.device
) -> None:
    """Raise ValueError if FBGEMM would refuse a fused table's width or options.

    FBGEMM itself would raise only on the ranks that hold the table, and leave the others waiting.
    """
    accepted: list[dict[str, object]] = []
    for path, child, sharder in _shardable_modules(module, sharders):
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


# Descriptions that all ranks must agree on, for `require_same`.


def describe_model(module: nn.Module, sharders: Sharders) -> dict[str, object]:
    description: dict[str, object] = {
        f"parameter {name!r}": (tuple(p.shape), str(p.dtype), *fused_options.attached_optimizers(p))
        for name, p in module.named_parameters()
        if not nn.parameter.is_lazy(p)
    }
    for path, child, sharder in _shardable_modules(module, sharders):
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


def describe_plan(plan: ShardingPlan | None) -> dict[str, object]:
    description: dict[str, object] = {"whether a plan is given": plan is not None}
    for path, name, table in _tables(plan) if plan is not None else ():
        shards = [(shard.shard_offsets, shard.shard_sizes) for shard in _shards(table)]
        details = (table.sharding_type, table.compute_kernel, table.ranks, shards)
        description[f"the plan for table {name!r} of {path!r}"] = details
    return description


def describe_planner_options(constraints: Constraints, batch_size: int | None) -> dict[str, object]:
    description: dict[str, object] = {"batch_size": batch_size}
    for name, constraint in constraints.items():
        description[f"the constraints for table {name!r}"] = dataclasses.asdict(constraint)
    return description


# Reading and translating a plan.


def in_global_ranks(plan: ShardingPlan, group_ranks: list[int], devices: list[str]) -> ShardingPlan:
    """Return a copy of `plan` for the sharding group of `group_ranks`.

    `devices` has the device of every rank in the world.
    """
    result = ShardingPlan({path: copy.copy(tables) for path, tables in plan.plan.items()})
    for path, name, original in _tables(plan):
        # Copied one at a time, since a plan may use the same object for several tables.
        table = result.plan[path][name] = copy.deepcopy(original)
        if table.sharding_type == "data_parallel":
            continue
        for shard, rank in zip(_shards(table), _shard_ranks(original), strict=True):
            shard.placement = sharded_model.placement(group_ranks[rank], devices[group_ranks[rank]])
        table.ranks = [group_ranks[rank] for rank in table.ranks or _shard_ranks(original)]
    return result


def _shardable_modules(
    module: nn.Module, sharders: Sharders, path: str = ""
) -> Iterator[tuple[str, nn.Module, ModuleSharder]]:
    """Yield the path, module and sharder of each module that a sharder accepts."""
    if isinstance(module, ShardedModule):
        raise ValueError(f"module {path!r} is sharded already; pass a model that is not")
    sharder = next((s for s in reversed(sharders) if s.module_type is type(module)), None)
    if sharder is not None:
        yield path, module, sharder
        return
    for name, child in module.named_children():
        yield from _shardable_modules(child, sharders, f"{path}.{name}" if path else name)


def _tables(plan: ShardingPlan) -> Iterator[tuple[str, str, ParameterSharding]]:
    for path, tables in plan.plan.items():
        for name, table in tables.items():
            yield path, name, table


def _shards(table: ParameterSharding) -> list[ShardMetadata]:
    return getattr(table.sharding_spec, "shards", [])


def _shard_ranks(table: ParameterSharding) -> list[int]:
    shards = _shards(table)
    if table.sharding_type == "row_wise":
        return list(range(len(shards)))
    if table.ranks is not None and len(table.ranks) == len(shards):
        return list(table.ranks)
    return [shard.placement.rank() for shard in shards]
