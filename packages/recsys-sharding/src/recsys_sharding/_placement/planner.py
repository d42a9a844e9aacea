"""Have TorchRec's planner make the plan of one sharding group."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from recsys_sharding._placement.layout import Layout
from recsys_sharding._placement.plans import shardable_modules

logger = logging.getLogger("recsys_sharding")

Constraints = Mapping[str, ParameterConstraints]
Table = tuple[str, str]  # Its module's path, and its name.


def planner_settings(
    module: nn.Module, sharders: list, plan: Any, constraints: Any, batch_size: Any
) -> dict[str, Any]:
    """Check the planner's options, and return what all ranks must agree on."""
    if plan is not None and (constraints is not None or batch_size is not None):
        raise ValueError(
            "constraints and batch_size guide the planner; pass them or plan, not both"
        )
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    constraints = {} if constraints is None else constraints
    if not isinstance(constraints, Mapping) or not all(
        isinstance(each, ParameterConstraints) for each in constraints.values()
    ):
        raise TypeError("constraints must be a dict from table names to ParameterConstraints")
    tables = {
        name
        for _, child, sharder in shardable_modules(module, sharders)
        for name in sharder.shardable_parameters(child)
    }
    if unknown := [name for name in constraints if name not in tables]:
        raise ValueError(f"constraints name table {unknown[0]!r}, but there are {sorted(tables)}")
    return {"batch_size": batch_size} | {
        f"the constraints for table {name!r}": dataclasses.asdict(each)
        for name, each in constraints.items()
    }


def make_plan(
    module: nn.Module,
    sharders: list,
    device: torch.device,
    layout: Layout,
    fully_sharded: bool,
    constraints: Constraints,
    batch_size: int | None,
) -> Any:
    """Plan one sharding group, splitting columns only if the tables fit in no other way.

    A table is data-parallel only if it cannot be fused. That hands it to the dense optimizer, and
    a column split changes row-wise optimizers: either makes results depend on the plan.
    """
    modules = list(shardable_modules(module, sharders))
    if not modules:
        return ShardingPlan({})
    memory = (
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    )

    def plan_with(is_tight: bool) -> Any:
        topology = Topology(
            world_size=layout.group_size,
            local_world_size=layout.ranks_per_host(),
            compute_device=device.type,
            hbm_cap=memory,
        )
        choices = _sharding_types(modules, layout, is_tight)
        enumerator = _Enumerator(topology, batch_size, constraints, choices, fully_sharded)
        planner = EmbeddingShardingPlanner(
            topology, batch_size=batch_size, enumerator=enumerator, constraints=dict(constraints)
        )
        return planner.plan(module, sharders)

    try:
        plan = plan_with(is_tight=False)
    except PlannerError:
        plan = plan_with(is_tight=True)
    _say_which_are_data_parallel(plan, constraints)
    return plan


class _Enumerator(EmbeddingEnumerator):
    """Offers the planner only our choices. Constraints could not: they know a table by its name,
    which a wide collection and a deep one may share."""

    def __init__(
        self,
        topology: Any,
        batch_size: int | None,
        constraints: Constraints,
        choices: dict[Table, set[str]],
        fully_sharded: bool,
    ) -> None:
        super().__init__(topology, batch_size or BATCH_SIZE, dict(constraints))
        self._choices, self._given, self._fully_sharded = choices, constraints, fully_sharded

    def enumerate(self, module: nn.Module, sharders: list) -> list[Any]:
        options = super().enumerate(module, sharders)
        served = {(each.path, each.name) for each in options if self._suits(each)}
        # A sharder that offers none of our choices keeps its own.
        return [
            each for each in options if self._suits(each) or (each.path, each.name) not in served
        ]

    def _suits(self, option: Any) -> bool:
        given = self._given.get(option.name) or ParameterConstraints()
        types = given.sharding_types or self._choices.get((option.path, option.name), ())
        can_be_freed = option.compute_kernel == "fused" or option.sharding_type == "data_parallel"
        return option.sharding_type in types and (can_be_freed or not self._fully_sharded)


def _sharding_types(modules: list[tuple], layout: Layout, is_tight: bool) -> dict[Table, set[str]]:
    choices = {}
    for path, child, sharder in modules:
        # Feature processors weigh ids by their position in a bag.
        needs_whole_bags = "FeatureProcessed" in type(child).__name__
        for name, weight in sharder.shardable_parameters(child).items():
            types = {"table_wise", "row_wise"} | ({"column_wise"} if is_tight else set())
            if isinstance(child, nn.EmbeddingBag):  # TorchRec cannot shard it table-wise.
                types = types - {"table_wise"} if is_tight else {"data_parallel"}
            could_leave_a_shard_empty = len(weight) < layout.group_size**2
            if could_leave_a_shard_empty or needs_whole_bags:
                types -= {"row_wise"}
            if weight.shape[1] % 4:  # FBGEMM's fused kernel refuses it.
                types = {"data_parallel"}
            choices[path, name] = types
    return choices


def _say_which_are_data_parallel(plan: Any, constraints: Constraints) -> None:
    asked = {name for name, each in constraints.items() if each.sharding_types}
    if names := [
        f"{path}.{name}".lstrip(".")
        for path, tables in plan.plan.items()
        for name, table in tables.items()
        if table.sharding_type == "data_parallel" and name not in asked
    ]:
        logger.warning(
            "Tables %r are data-parallel, so your dense optimizer trains them, not the fused one. "
            "To be fused, a table needs a collection and a width that is a multiple of 4.",
            names,
        )
