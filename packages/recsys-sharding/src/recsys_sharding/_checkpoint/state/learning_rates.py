"""Saves and loads learning rates, the other numbers in parameter groups, and schedulers.

Each rank's tables form other parameter groups, and those change with the plan. So a group is never
stored by its position, but under the names of its parameters or tables.
"""

import inspect
import numbers
import re
from collections.abc import Container, Iterator, Mapping
from typing import TypedDict, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters.optimizers import tbe_of
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._checkpoint.files.format import StateDict, canonical
from recsys_sharding._checkpoint.state.optimizers import (
    OptimizerTree,
    ParamGroup,
    fused_optimizers,
    fused_tbes,
    table_keys,
)
from recsys_sharding._object_collectives import from_first_rank, gather

# What torch's schedulers add to a parameter group.
_SCHEDULER_OPTIONS = {"base_momentum", "initial_lr", "max_lr", "max_momentum", "min_lr", "swa_lr"}
# The lists in a scheduler's state dict that have an item for each parameter group.
_PER_GROUP_LIST = re.compile("_last_lr|lr_lambdas|(base|min|max)_(lr|momentum)s")

Numbers = dict[str, object]  # Numbers and lists of them, by their keys in a parameter group.
Value = TypeVar("Value")

# A dense parameter group: its entries' names, its optimizer's class, the numbers that are options,
# and those that are state, such as the step count of Apex's optimizers.
SavedGroup = TypedDict(
    "SavedGroup", {"params": list[str], "class": str, "options": Numbers, "state": Numbers}
)


class SavedTable(TypedDict):
    """A fused table's parameter group.

    The two learning rates may differ, since the table-batched embedding module (TBE) gets its
    group's only in `step` and `zero_grad`.
    """

    options: Numbers
    kernel: float  # The TBE's learning rate.


# Parameter groups.


def describe_dense_groups(tree: OptimizerTree) -> list[SavedGroup]:
    """Return the dense optimizers' parameter groups, ready for JSON."""
    described: list[SavedGroup] = []
    for group in tree.groups:
        values, options = _numbers_in(group.param_group), _option_names(group.optimizer)
        described.append(
            {
                "params": group.names,
                "class": type(group.optimizer).__name__,
                "options": {key: value for key, value in values.items() if key in options},
                "state": {key: value for key, value in values.items() if key not in options},
            }
        )
    return described


def describe_fused_tables(model: DistributedModelParallel) -> dict[str, SavedTable]:
    """Return the parameter group of each of this rank's fused tables, ready for JSON."""
    return {
        key: {"options": _numbers_in(group), "kernel": float(tbe.module.get_learning_rate())}
        for tbe, group in _fused_groups(model)
        for key in table_keys(tbe)
    }


class GroupLoader:
    """Matches the saved numbers to this rank's parameter groups. `install` then sets them.

    Args:
        model: the model to load into.
        tree: its dense optimizers.
        groups: what `describe_dense_groups` gave.
        tables: what `describe_fused_tables` gave on all ranks.
        strict: whether to load options, such as learning rates. State is loaded in any case.

    Raises:
        ValueError: if parameters that were saved with different options now share a group.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        tree: OptimizerTree,
        groups: list[SavedGroup],
        tables: Mapping[str, SavedTable],
        strict: bool,
    ) -> None:
        self._updates: list[tuple[ParamGroup, Numbers]] = []
        self._tbe_rates: list[tuple[ShardedTBE, float]] = []
        by_name = {name: saved for saved in groups for name in saved["params"]}
        options_by_name = {name: saved.get("options", {}) for name, saved in by_name.items()}
        for group in tree.groups:
            state: Numbers = next((by_name[n]["state"] for n in group.names if n in by_name), {})
            options = _common_value(options_by_name, group.names) if strict else None
            self._updates.append((group.param_group, state | (options or {})))
        if strict and tables:
            for tbe, param_group in _fused_groups(model):
                if saved := _common_value(tables, table_keys(tbe)):
                    self._updates.append((param_group, saved["options"]))
                    self._tbe_rates.append((tbe, saved["kernel"]))

    def install(self) -> None:
        for group, values in self._updates:
            _update_group(group, values)
        for tbe, rate in self._tbe_rates:
            tbe.module.set_learning_rate(rate)


def _update_group(group: ParamGroup, values: Numbers) -> None:
    """Set `values` in `group`, keeping its tensors and tuples as such."""

    def merged(current: object, value: object) -> object:
        if isinstance(current, Tensor):  # In place: a CUDA graph may have captured its address.
            return current.copy_(current.new_tensor(_as_numbers(value)))
        if isinstance(current, tuple) and isinstance(value, list | tuple):
            return tuple(map(merged, current, value)) if len(current) == len(value) else value
        return value

    for key, value in values.items():
        group[key] = merged(group.get(key), value)


def _common_value(saved: Mapping[str, Value], names: list[str]) -> Value | None:
    """Return what was saved for the members of one group, if anything. Raise if they differ."""
    known = [name for name in names if name in saved]
    for name in known:
        if saved[name] != saved[known[0]]:
            raise ValueError(
                f"{known[0]!r} was saved with {saved[known[0]]} and {name!r} with {saved[name]}, "
                "but now they share a parameter group. Group them as they were, or pass "
                "strict=False to load_checkpoint, which keeps the program's rates"
            )
    return saved[known[0]] if known else None


def _fused_groups(model: DistributedModelParallel) -> Iterator[tuple[ShardedTBE, ParamGroup]]:
    by_module = {id(tbe_of(fused)): fused for fused in fused_optimizers(model.fused_optimizer)}
    for tbe in fused_tbes(model):
        if fused := by_module.get(id(tbe.module)):
            yield tbe, fused.param_groups[0]


def _option_names(optimizer: Optimizer) -> Container[str]:
    """Return the keys of a group that are options: constructors' arguments and schedulers' keys."""
    constructors = (kind.__init__ for kind in type(optimizer).__mro__)  # type: ignore[misc]
    arguments = (inspect.signature(constructor).parameters for constructor in constructors)
    return _SCHEDULER_OPTIONS.union({"lr"}, *arguments)


def _numbers_in(group: ParamGroup) -> Numbers:
    """Return a group's numbers, but not flags such as `capturable`, which depend on the device."""
    values = {key: _as_numbers(value) for key, value in group.items() if key != "params"}
    return {key: value for key, value in values.items() if value is not None}


def _as_numbers(value: object) -> object:
    """Return a number, or a tensor or sequence of them, as JSON holds it. Else return None."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, tuple | list):
        items = [_as_numbers(item) for item in value]
        return items if items and None not in items else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


# Schedulers.


def collect_scheduler(scheduler: LRScheduler, model: DistributedModelParallel) -> StateDict:
    """Return the state of a scheduler of `model`'s parameters, for this rank's groups.

    Under "scheduler" is its state dict, with the per-group lists emptied. Under "groups" are their
    items, and each group's current rate, from which most schedulers compute the next.
    """
    state, groups = scheduler.state_dict(), []
    lists = list(_per_group_lists(state))
    for i, (names, group) in enumerate(_named_groups(scheduler, model)):
        cycled = ("momentum", "betas") if "max_momentum" in group else ()
        scheduled = {"lr", *_SCHEDULER_OPTIONS, *cycled}
        options = {key: group[key] for key in sorted(scheduled & group.keys())}
        entries = {path: owner[key][i] for path, owner, key in lists if i < len(owner[key])}
        groups.append({"params": names, "options": options, "entries": entries})
    for _, owner, key in lists:
        owner[key] = []
    return {"scheduler": state, "groups": groups}


def gather_scheduler_groups(state: StateDict) -> None:
    """Add the other ranks' groups to what `collect_scheduler` gave. Collective."""
    first = from_first_rank(lambda: state["groups"])
    known = {tuple(group["params"]): group for group in first}
    for groups in gather([g for g in state["groups"] if tuple(g["params"]) not in known]):
        known = {tuple(group["params"]): group for group in groups} | known
    state["groups"] = list(known.values())


def install_scheduler(
    scheduler: LRScheduler, saved: StateDict, model: DistributedModelParallel
) -> None:
    """Load what `collect_scheduler` gave, under any plan, into a scheduler and its groups."""
    by_name = {canonical(name): group for group in saved["groups"] for name in group["params"]}
    old_rates = [(fused, _rates(fused)) for fused in fused_optimizers(scheduler.optimizer)]
    state = saved["scheduler"]
    lists = list(_per_group_lists(state))
    for names, group in _named_groups(scheduler, model):
        found = next((by_name[name] for name in names if name in by_name), None)
        if found is None:
            raise ValueError(f"the saved scheduler had no parameter group with any of {names}")
        for path, owner, key in lists:
            if path in found["entries"]:
                owner[key].append(found["entries"][path])
        _update_group(group, found["options"])
    scheduler.load_state_dict(state)
    # Rates change here only if the checkpoint is too old to have given the TBEs theirs.
    for fused, rates in old_rates:
        if rates != _rates(fused):
            fused.step()  # This only passes its learning rate to the TBE.


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _named_groups(
    scheduler: LRScheduler, model: DistributedModelParallel
) -> Iterator[tuple[list[str], ParamGroup]]:
    """Yield `(parameter names, group)` for each of the scheduler's parameter groups."""
    parameters = *model.named_parameters(), *model.fused_optimizer.params.items()
    names = {id(parameter): canonical(name) for name, parameter in parameters}
    for position, group in enumerate(scheduler.optimizer.param_groups):
        known = sorted(names[id(p)] for p in group["params"] if id(p) in names)
        yield known or [f"group {position}"], group


def _per_group_lists(state: StateDict, path: str = "") -> Iterator[tuple[str, StateDict, str]]:
    """Yield the path, dict and key of each per-group list, also in nested schedulers."""
    for key, value in state.items():
        if _PER_GROUP_LIST.fullmatch(key) and isinstance(value, list):
            yield path + key, state, key
    for position, child in enumerate(state.get("_schedulers", ())):
        yield from _per_group_lists(child, f"{path}{position}.")
