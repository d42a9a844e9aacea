"""The numbers in parameter groups: learning rates, other options, and some optimizers' state."""

import inspect
import numbers
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor

from recsys_sharding._adapters.optimizers import kernel_module
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._checkpoint.format import fused_kernels, table_keys
from recsys_sharding._checkpoint.optimizer_tree import Group, OptimizerTree, fused_parts

# What torch's schedulers add to a group.
SCHEDULE = {"base_momentum", "initial_lr", "max_lr", "max_momentum", "min_lr", "swa_lr"}


def describe(tree: OptimizerTree) -> list[dict[str, Any]]:
    described = []
    for group in tree.groups:
        every, options = _numbers_in(group.options), _option_names(group)
        described.append(
            {
                "params": group.names,
                "class": type(group.optimizer).__name__,
                "options": {key: value for key, value in every.items() if key in options},
                "state": {key: value for key, value in every.items() if key not in options},
            }
        )
    return described


def describe_tables(model: Any) -> dict[str, dict[str, Any]]:
    """For this rank's fused tables, their group's options and the rate that the kernel has.

    The two rates may differ, since a kernel gets its group's only in `step` and `zero_grad`.
    """
    return {
        table: {"options": _numbers_in(group), "kernel": float(kernel.module.get_learning_rate())}
        for kernel, group in _fused_groups(model)
        for table in table_keys(kernel)
    }


class SavedGroups:
    """The numbers that a load puts into this rank's groups. Only a strict one sets options."""

    def __init__(
        self,
        model: Any,
        tree: OptimizerTree,
        groups: list[dict[str, Any]],
        tables: Mapping[str, Any],
        strict: bool,
    ) -> None:
        self._values: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._rates: list[tuple[ShardedTBE, float]] = []
        by_name = {name: saved for saved in groups for name in saved["params"]}
        options = {name: saved.get("options", {}) for name, saved in by_name.items()}
        for group in tree.groups:
            state: Any = next((by_name[n]["state"] for n in group.names if n in by_name), {})
            own = _shared(options, group.names) if strict else {}
            self._values.append((group.options, state | own))
        for kernel, fused in _fused_groups(model) if strict and tables else ():
            if saved := _shared(tables, table_keys(kernel)):
                self._values.append((fused, saved["options"]))
                self._rates.append((kernel, saved["kernel"]))

    def install(self) -> None:
        for group, values in self._values:
            set_options(group, values)
        for kernel, rate in self._rates:
            kernel.module.set_learning_rate(rate)


def set_options(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    def merged(current: Any, value: Any) -> Any:
        if isinstance(current, Tensor):  # A CUDA graph may hold its address.
            return current.copy_(current.new_tensor(_as_numbers(value)))
        if isinstance(current, tuple) and len(current) == len(value):
            return tuple(map(merged, current, value))
        return value

    for key, value in values.items():
        group[key] = merged(group.get(key), value)


def _shared(saved: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """What was saved for the members of one group."""
    known = [name for name in names if name in saved]
    for name in known:
        if saved[name] != saved[known[0]]:
            raise ValueError(
                f"{known[0]!r} was saved with {saved[known[0]]} and {name!r} with {saved[name]}, "
                "but now they share a parameter group. Group them as they were, or pass "
                "strict=False to load_checkpoint, which keeps the program's rates"
            )
    return saved[known[0]] if known else {}


def _fused_groups(model: Any) -> Iterator[tuple[ShardedTBE, dict[str, Any]]]:
    by_module = {id(kernel_module(part)): part for part in fused_parts(model.fused_optimizer)}
    for kernel in fused_kernels(model):
        if part := by_module.get(id(kernel.module)):
            yield kernel, part.param_groups[0]


def _option_names(group: Group) -> Container[str]:
    """The rest, such as the step count of Apex's optimizers, is state."""
    constructors = (kind.__init__ for kind in type(group.optimizer).__mro__)  # type: ignore[misc]
    return SCHEDULE.union({"lr"}, *(inspect.signature(each).parameters for each in constructors))


def _numbers_in(group: Mapping[str, Any]) -> dict[str, Any]:
    """Flags such as `capturable` are left out: they depend on the device and the program."""
    values = {key: _as_numbers(value) for key, value in group.items() if key != "params"}
    return {key: value for key, value in values.items() if value is not None}


def _as_numbers(value: Any) -> Any:
    """As JSON holds them, or None if `value` is anything else."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, tuple | list):
        items = [_as_numbers(item) for item in value]
        return items if items and None not in items else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)
