"""Finds where an optimizer keeps its state, however it is wrapped and combined."""

from collections import Counter
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)

from recsys_sharding._adapters import optimizers, sharded_model
from recsys_sharding._checkpoint.names import plain

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

_KNOWN_STATE_DICTS = {
    kind.state_dict
    for kind in (torch.optim.Optimizer, KeyedOptimizer, OptimizerWrapper, ZeroRedundancyOptimizer)
}


@dataclass
class Slot:
    """One entry of an optimizer's `state`: a parameter's, or its own, as a warm-up's count."""

    states: MutableMapping[Any, Any]
    key: Any
    parameter_name: str = ""
    steps_on_device: bool = False
    # The first release saved neither an optimizer's own state nor that of a ZeRO partition.
    is_in_every_checkpoint: bool = False


@dataclass
class Group:
    """A parameter group, and the innermost optimizer, which steps it."""

    names: list[str]
    options: dict[str, Any]
    optimizer: Any


class OptimizerTree:
    """The dense state of `optimizer`, and of those that `apply_optimizer_in_backward` attached.

    Slots have names that depend neither on the plan nor on the order of wrappers and parts.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.slots: dict[str, Slot] = {}  # those of this rank
        self.groups: list[Group] = []
        self.sharded_names = set(map(plain, sharded_model.sharded_parameter_names(model)))
        self._parameter_names = {id(each): plain(name) for name, each in model.named_parameters()}
        self._uses: Counter[str] = Counter()
        self._seen: set[Any] = set()
        self._visited: list[Any] = []
        self._kinds: set[str] = set()
        for each in as_list(optimizer):
            self._visit(each)
        self.kinds = " and ".join(sorted(self._kinds))
        for _, parameter in model.named_parameters():
            if not optimizers.is_fused(parameter):
                for attached in optimizers.in_backward_optimizers(parameter):
                    self._visit(attached, suffix=" in backward")
        for node in self._visited:
            if any(key not in self._seen for key in node.state):
                raise _unsupported(node, "it has state under a key that is not among its params")

    def _visit(self, node: Any, kind: str | None = None, suffix: str = "") -> list[str]:
        """Returns the names of the dense parameters under `node`."""
        if isinstance(node, FusedOptimizer):
            self._seen.update(node.params.values())
            return []
        if isinstance(node, CombinedOptimizer):  # Its `state` is a copy of its parts'.
            parts = [part for _, part in node.optimizers]
            return [name for part in parts for name in self._visit(part, kind)]
        if any(node is visited for visited in self._visited):
            return []
        _check_state_is_reachable(node)
        self._visited.append(node)
        if isinstance(node, OptimizerWrapper):
            names = self._visit(optimizers.wrapped_optimizer(node), kind)
        elif isinstance(node, KeyedOptimizerWrapper):
            names = self._visit(optimizers.wrapped_optimizer(node), kind or type(node).__name__)
        else:
            names = self._add_groups(node, suffix)
            if names:
                self._kinds.add(kind or type(node).__name__)
        # Wrappers may share one `state`. The innermost that knows a key's name holds its entry.
        keys = node.params if isinstance(node, KeyedOptimizer) else {}
        for label, key in keys.items():
            if key not in self._seen and id(key) not in self._parameter_names:
                self._seen.add(key)
                name = self._unique(f"{label} of {min(names, default='the tables')}")
                self.slots[name] = Slot(node.state, key)
        return names

    def _add_groups(self, node: Any, suffix: str) -> list[str]:
        inner = node.optim if isinstance(node, ZeroRedundancyOptimizer) else node
        if inner is not node:
            self._visited.append(inner)
        local = {parameter for group in inner.param_groups for parameter in group["params"]}
        every_name = []
        for group in node.param_groups:
            # torch.optim keeps step counts on the CPU unless its update runs wholly on the device.
            on_device = bool(group.get("capturable") or group.get("fused"))
            names = []
            for parameter in group["params"]:
                self._seen.add(parameter)
                if optimizers.is_fused(parameter):  # It never gets a gradient.
                    continue
                name = self._name_of(parameter)
                names.append(self._unique(name + suffix))
                if parameter in local and (parameter.numel() or name not in self.sharded_names):
                    is_old = inner is node and not suffix
                    self.slots[names[-1]] = Slot(inner.state, parameter, name, on_device, is_old)
            if names:
                self.groups.append(Group(sorted(names), group, inner))
            every_name += names
        return every_name

    def _name_of(self, parameter: Tensor) -> str:
        if id(parameter) not in self._parameter_names:
            raise ValueError("the optimizer has a parameter that is not the model's")
        return self._parameter_names[id(parameter)]

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"


def as_list(optimizer: Any) -> list[Any]:
    several = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    return [each for each in several if each is not None]


def fused_parts(optimizer: Any) -> Iterator[Any]:
    """The fused optimizers that `optimizer` steps."""
    for node in as_list(optimizer):
        if isinstance(node, FusedOptimizer):
            yield node
        elif isinstance(node, CombinedOptimizer):
            yield from fused_parts([part for _, part in node.optimizers])
        elif isinstance(node, OptimizerWrapper):
            yield from fused_parts(optimizers.wrapped_optimizer(node))


def _check_state_is_reachable(node: Any) -> None:
    if isinstance(node, ZeroRedundancyOptimizer) and optimizers.overlaps_with_ddp(node):
        raise _unsupported(node, "overlap_with_ddp=True hides its state")
    if node.state is not node.state:
        raise _unsupported(node, "its `state` is a copy")
    if type(node).state_dict not in _KNOWN_STATE_DICTS and (
        extra := node.state_dict().keys() - {"state", "param_groups"}
    ):
        raise _unsupported(node, f"it keeps {sorted(extra)} outside its `state`")


def _unsupported(node: Any, reason: str) -> ValueError:
    return ValueError(
        f"a checkpoint cannot hold the state of {type(node).__name__}: {reason}. Leave it out of "
        "optimizer=, and save its state_dict() yourself"
    )
