"""Learning rates and the other options of parameter groups, which a schedule may have changed.

They are saved beside the values that the optimizer was built with. That tells a schedule's work,
which is restored, from a program that is started again with another rate, which keeps it.
"""

import logging
import math
from typing import Any

from torch import Tensor

from recsys_sharding._adapters.kernel import Kernel
from recsys_sharding._checkpoint.fit import WEIGHTS_ONLY_OFFER
from recsys_sharding._checkpoint.format import fused_kernels, fused_tables, table_keys
from recsys_sharding._checkpoint.optimizer_tree import OptimizerTree

logger = logging.getLogger("recsys_sharding")

# The last four choose an implementation, which may differ between machines.
_LEFT_OUT = {"params", "param_names", "capturable", "differentiable", "foreach", "fused"}
_KERNEL_RATE = "kernel_lr"  # It trails the group's until the next `step` or `zero_grad`.

Change = tuple[dict[str, Any], dict[str, Any]]  # A parameter group, and the values to put in it.


def describe_groups(tree: OptimizerTree) -> list[dict[str, Any]]:
    return [
        {
            "params": group.names,
            "class": type(group.optimizer).__name__,
            **_describe(group.options, group.optimizer.defaults),
        }
        for group in tree.groups
    ]


def describe_tables(model: Any, tree: OptimizerTree) -> dict[str, Any]:
    return {table: _describe_kernel(kernel, tree) for table, kernel in fused_tables(model)}


def _describe_kernel(kernel: Kernel, tree: OptimizerTree) -> dict[str, Any]:
    options = kernel.optimizer.param_groups[0] | {_KERNEL_RATE: kernel.module.get_learning_rate()}
    built = dict.fromkeys(("lr", _KERNEL_RATE), kernel.configured_learning_rate)
    return _describe(options, built) | {"in_optimizer": kernel.optimizer in tree.fused}


def _describe(options: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    # A tensor among the defaults is the group's own, and changes with it.
    built = {key: value for key, value in built.items() if not isinstance(value, Tensor)}
    return {"options": _plain_options(options), "built": _plain_options(built)}


def _plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold. No schedule changes the others, such as a dtype or a function."""
    plain = {key: _plain(value) for key, value in options.items() if key not in _LEFT_OUT}
    return {key: value for key, value in plain.items() if value is not NotImplemented}


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return NotImplemented if any(item is NotImplemented for item in items) else items
    return value if value is None or type(value) in (bool, int, float, str) else NotImplemented


def plan_groups(tree: OptimizerTree, saved_groups: list[dict[str, Any]]) -> list[Change]:
    saved_group_of = {name: saved for saved in saved_groups for name in saved["params"]}
    changes = []
    for group, now in zip(tree.groups, describe_groups(tree), strict=True):
        found = next((saved_group_of[name] for name in group.names if name in saved_group_of), None)
        if found and found["params"] == group.names:
            changes.append((group.options, _resumed(found, now)))
        elif found:
            logger.warning(
                "The parameter group of %r has other members than in the checkpoint, so it keeps "
                "its own learning rate and options.",
                group.names[0],
            )
    return changes


def plan_kernels(
    model: Any, tree: OptimizerTree, saved_tables: dict[str, Any]
) -> list[tuple[Kernel, dict[str, Any]]]:
    changes = []
    for kernel in fused_kernels(model):
        now = _describe_kernel(kernel, tree)
        found = [saved_tables[table] for table in table_keys(kernel) if table in saved_tables]
        # Leaving out the optimizer that scheduled a table's rate starts that rate afresh too.
        found = [saved for saved in found if now["in_optimizer"] or not saved["in_optimizer"]]
        resumed = [_resumed(saved, now) for saved in found]
        if any(options != resumed[0] for options in resumed):
            raise ValueError(
                f"the tables {kernel.table_names} now share one learning rate, but were saved "
                f"with {[options['lr'] for options in resumed]}. {WEIGHTS_ONLY_OFFER}"
            )
        changes += [(kernel, options) for options in resumed[:1]]
    return changes


def _resumed(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    options = dict(saved["options"])
    if "initial_lr" not in options:  # torch's schedulers leave this mark
        for key, built in saved["built"].items():
            is_rebuilt = key in now["built"] and not _close(built, now["built"][key])
            if is_rebuilt and _close(built, options.get(key)):
                options[key] = now["options"][key]
    return options


def _close(first: Any, second: Any) -> bool:
    """FBGEMM rounds its rate to float32."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=2**-23)
    return first == second


def install(groups: list[Change], kernels: list[tuple[Kernel, dict[str, Any]]]) -> None:
    for kernel, options in kernels:
        kernel.module.set_learning_rate(options.pop(_KERNEL_RATE))
        _update(kernel.optimizer.param_groups[0], options)
    for group, options in groups:
        _update(group, options)


def _update(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        group[key] = _like(group.get(key), value)


def _like(current: Any, value: Any) -> Any:
    if isinstance(current, Tensor):  # a captured CUDA graph may hold its address
        return current.copy_(current.new_tensor(value))
    if isinstance(current, list | tuple) and isinstance(value, list) and len(current) == len(value):
        items = list(map(_like, current, value))
        return tuple(items) if isinstance(current, tuple) else items
    return value
