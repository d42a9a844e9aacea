"""Parameter groups: their optimizers' classes, and the state that some optimizers keep in them.

Learning rates and other options are left out. Programs set or replay those after a load, and would
apply a schedule twice to a restored rate.
"""

import inspect
from typing import Any

from torch import Tensor

from recsys_sharding._checkpoint.optimizer_tree import Group, OptimizerTree

# What torch's schedulers add to a group.
SCHEDULE = {"base_momentum", "initial_lr", "max_lr", "max_momentum", "min_lr", "swa_lr"}


def describe(tree: OptimizerTree) -> list[dict[str, Any]]:
    return [
        {"params": group.names, "class": type(group.optimizer).__name__, "state": _state_of(group)}
        for group in tree.groups
    ]


def _state_of(group: Group) -> dict[str, Any]:
    """The numbers that no constructor takes, such as the step count of Apex's optimizers."""
    constructors = (kind.__init__ for kind in type(group.optimizer).__mro__)  # type: ignore[misc]
    options = SCHEDULE.union(*(inspect.signature(each).parameters for each in constructors))
    return {
        key: value.tolist() if isinstance(value, Tensor) else value
        for key, value in group.options.items()
        if key not in options and (isinstance(value, Tensor) or type(value) in (int, float))
    }


def install(tree: OptimizerTree, saved_groups: list[dict[str, Any]]) -> None:
    state_of = {name: saved["state"] for saved in saved_groups for name in saved["params"]}
    for group in tree.groups:
        state: Any = next((state_of[name] for name in group.names if name in state_of), {})
        for key, value in state.items():
            if isinstance(current := group.options.get(key), Tensor):
                current.copy_(current.new_tensor(value))  # a CUDA graph may hold its address
            else:
                group.options[key] = value
