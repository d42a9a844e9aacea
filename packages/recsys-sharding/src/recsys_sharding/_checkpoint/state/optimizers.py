"""Finds the state of optimizers, however they are wrapped, and saves and loads the dense state.

Dense state is everything but that of TorchRec's fused optimizers, which update the tables inside a
table-batched embedding module (TBE). It is stored under its parameter's name, so that it depends
neither on the plan nor on the order of wrappers and parameter groups.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import shard_like
from recsys_sharding._adapters.optimizers import (
    in_backward_optimizers,
    is_fused,
    overlaps_with_ddp,
    wrapped_optimizer,
)
from recsys_sharding._adapters.tbe import ShardedTBE, find_sharded_tbes
from recsys_sharding._checkpoint.files.format import (
    StateDict,
    canonical,
    section_template,
    tensor_entry,
)
from recsys_sharding._checkpoint.state.matching import USE_WEIGHTS_ONLY, Matcher

logger = logging.getLogger("recsys_sharding")

Optimizers = Optimizer | Sequence[Optimizer] | None
ParamGroup = dict[str, Any]

# These return only `state` and `param_groups`.
_KNOWN_STATE_DICTS = {
    kind.state_dict
    for kind in (Optimizer, KeyedOptimizer, OptimizerWrapper, ZeroRedundancyOptimizer)
}


# Finding optimizers and their state.


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    """Return the value of an `optimizer` argument as a list."""
    items = optimizers if isinstance(optimizers, Sequence) else [optimizers]
    return [optimizer for optimizer in items if optimizer is not None]


def fused_optimizers(optimizers: Optimizers) -> Iterator[FusedOptimizer]:
    """Yield the fused optimizers that `optimizers` step."""
    for optimizer in as_list(optimizers):
        if isinstance(optimizer, FusedOptimizer):
            yield optimizer
        elif isinstance(optimizer, CombinedOptimizer):
            yield from fused_optimizers([child for _, child in optimizer.optimizers])
        elif isinstance(optimizer, OptimizerWrapper):
            yield from fused_optimizers(wrapped_optimizer(optimizer))


def fused_tbes(model: nn.Module) -> list[ShardedTBE]:
    """Return this rank's TBEs that have a fused optimizer."""
    return [tbe for tbe in find_sharded_tbes(model) if tbe.is_fused]


def table_keys(tbe: ShardedTBE) -> list[str]:
    """Return the keys of a TBE's tables in the header. They do not depend on the plan."""
    return [f"{canonical(tbe.path)}/{name}" for name in tbe.table_names]


@dataclass
class StateEntry:
    """One entry of an optimizer's `state`, which is `states[key]`. It may not exist yet."""

    states: MutableMapping[Tensor, StateDict]
    key: Tensor  # A parameter, or a placeholder for a wrapper's own state, such as a warm-up's.
    parameter_name: str = ""  # Empty for a wrapper's own state.
    is_step_on_device: bool = False
    # The first release left out wrappers' own state, ZeRO's, and that of in-backward optimizers.
    is_in_every_checkpoint: bool = False


@dataclass
class DenseGroup:
    """A parameter group of a dense optimizer."""

    names: list[str]  # Of its parameters' state entries, including other ranks'.
    param_group: ParamGroup
    optimizer: Optimizer  # The innermost one, which steps it.


class OptimizerTree:
    """The dense state of `optimizers`, and of those that `apply_optimizer_in_backward` attached.

    The constructor raises `ValueError` for an optimizer whose state a checkpoint would lose.

    Attributes:
        entries: this rank's state entries, by their names in the checkpoint.
        groups: the parameter groups that have dense parameters.
        class_names: those of the optimizers that step the groups, joined by "and". One inside a
            `KeyedOptimizerWrapper` goes by the wrapper's.
    """

    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self.entries: dict[str, StateEntry] = {}
        self.groups: list[DenseGroup] = []
        self._sharded_names = set(map(canonical, sharded_model.sharded_parameter_names(model)))
        self._parameter_names = {id(p): canonical(name) for name, p in model.named_parameters()}
        self._name_counts: Counter[str] = Counter()
        self._known_keys: set[Hashable] = set()
        self._visited: list[Optimizer] = []
        self._classes: set[str] = set()
        for optimizer in as_list(optimizers):
            self._visit(optimizer)
        self.class_names = " and ".join(sorted(self._classes))
        for _, parameter in model.named_parameters():
            if not is_fused(parameter):
                for optimizer in in_backward_optimizers(parameter):
                    self._visit(optimizer, suffix=" in backward")
        for optimizer in self._visited:
            if any(key not in self._known_keys for key in optimizer.state):
                reason = "it has state under a key that is not among its params"
                raise _unsupported(optimizer, reason)

    def is_sharded(self, entry: StateEntry) -> bool:
        """Return whether the entry's parameter is this rank's part of a sharded table."""
        return entry.parameter_name in self._sharded_names

    def _visit(self, node: Optimizer, class_name: str | None = None, suffix: str = "") -> list[str]:
        """Add the entries and groups under `node`, and return its dense parameters' entry names."""
        if isinstance(node, FusedOptimizer):
            self._known_keys.update(node.params.values())
            return []
        if isinstance(node, CombinedOptimizer):  # Its `state` is a copy of its children's.
            children = [child for _, child in node.optimizers]
            return [name for child in children for name in self._visit(child, class_name)]
        if any(node is visited for visited in self._visited):
            return []
        _require_reachable_state(node)
        self._visited.append(node)
        if isinstance(node, OptimizerWrapper):
            names = self._visit(wrapped_optimizer(node), class_name)
        elif isinstance(node, KeyedOptimizerWrapper):
            names = self._visit(wrapped_optimizer(node), class_name or type(node).__name__)
        else:
            names = self._add_groups(node, suffix)
            if names:
                self._classes.add(class_name or type(node).__name__)
        # Wrappers may share one `state`. An entry belongs to the innermost that lists its key.
        keys = node.params if isinstance(node, KeyedOptimizer) else {}
        for label, key in keys.items():
            if key not in self._known_keys and id(key) not in self._parameter_names:
                self._known_keys.add(key)
                name = self._unique(f"{label} of {min(names, default='the tables')}")
                self.entries[name] = StateEntry(node.state, key)
        return names

    def _add_groups(self, node: Optimizer, suffix: str) -> list[str]:
        # ZeRO lists every rank's parameters, and its inner optimizer only this rank's.
        inner = node.optim if isinstance(node, ZeroRedundancyOptimizer) else node
        if inner is not node:
            self._visited.append(inner)
        local = {parameter for group in inner.param_groups for parameter in group["params"]}
        is_always_saved = inner is node and not suffix
        all_names = []
        for group in node.param_groups:
            # torch.optim keeps step counts on the CPU unless its update runs on the device only.
            on_device = bool(group.get("capturable") or group.get("fused"))
            names = []
            for parameter in group["params"]:
                self._known_keys.add(parameter)
                if is_fused(parameter):  # It never gets a gradient.
                    continue
                name = self._name_of(parameter)
                names.append(self._unique(name + suffix))
                if parameter in local and (parameter.numel() or name not in self._sharded_names):
                    entry = StateEntry(inner.state, parameter, name, on_device, is_always_saved)
                    self.entries[names[-1]] = entry
            if names:
                self.groups.append(DenseGroup(sorted(names), group, inner))
            all_names += names
        return all_names

    def _name_of(self, parameter: Tensor) -> str:
        if id(parameter) not in self._parameter_names:
            raise ValueError("the optimizer has a parameter that is not the model's")
        return self._parameter_names[id(parameter)]

    def _unique(self, name: str) -> str:
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name} #{self._name_counts[name]}"


def _require_reachable_state(optimizer: Optimizer) -> None:
    if isinstance(optimizer, ZeroRedundancyOptimizer) and overlaps_with_ddp(optimizer):
        raise _unsupported(optimizer, "overlap_with_ddp=True hides its state")
    if optimizer.state is not optimizer.state:
        raise _unsupported(optimizer, "its `state` is a copy")
    if type(optimizer).state_dict not in _KNOWN_STATE_DICTS and (
        extra := optimizer.state_dict().keys() - {"state", "param_groups"}
    ):
        raise _unsupported(optimizer, f"it keeps {sorted(extra)} outside its `state`")


def _unsupported(optimizer: Optimizer, reason: str) -> ValueError:
    return ValueError(
        f"a checkpoint cannot hold the state of {type(optimizer).__name__}: {reason}. Leave it out "
        "of optimizer=, and save its state_dict() yourself"
    )


# Saving and loading the dense state.


def collect_dense_state(tree: OptimizerTree) -> StateDict:
    """Return this rank's state by entry name. A parameter that was never stepped has none."""
    return {
        name: dict(entry.states[entry.key])
        for name, entry in tree.entries.items()
        if entry.states.get(entry.key)
    }


def as_sharded(
    state: StateDict, tree: OptimizerTree, model: nn.Module, weights: StateDict
) -> StateDict:
    """Return `state` as a checkpoint stores it: a sharded table's as `ShardedTensor` views.

    Args:
        state: from `collect_dense_state` or `allocate_dense_state`.
        tree: the optimizers that it belongs to.
        model: the model that they train.
        weights: its state dict, with canonical names.
    """
    env = sharded_model.environment_2d(model)
    has_replicas = env is not None and env.replica_pg.size() > 1
    sharded = dict(state)
    for name, values in state.items():
        if tree.is_sharded(entry := tree.entries[name]):
            weight = None if has_replicas else weights.get(entry.parameter_name)
            sharded[name] = _map_tensors(functools.partial(_shard_like, entry, weight), values)
    return sharded


def match_dense_state(
    tree: OptimizerTree, matcher: Matcher, saved_classes: Mapping[str, str], saved_class_names: str
) -> None:
    """Remove from `tree` the entries and groups that the checkpoint cannot fill.

    Args:
        tree: the optimizers to load into.
        matcher: reports each mismatch, or raises. It has matched the weights already.
        saved_classes: by entry name, the class of the optimizer that it was saved from.
        saved_class_names: the saved `OptimizerTree.class_names`, for entries that those lack.
    """
    saved, report = section_template(matcher.index, "optimizer"), matcher.report
    were_fused = section_template(matcher.index, "fused_optimizer").get("state", {})
    without_weights = {*report.new, *report.mismatched}
    skipped = {name for name, e in tree.entries.items() if e.parameter_name in without_weights}

    def skip(name: str, reason: str, remedy: str = "") -> None:
        if name not in skipped and name not in without_weights:
            matcher.skip_state(name, reason, remedy)
        skipped.add(name)

    for name, entry in tree.entries.items():
        if (weight := entry.parameter_name) in were_fused:
            reason = (
                f"{weight!r} was saved with fused optimizer state, but this plan leaves it to the "
                "dense optimizer"
            )
            skip(name, reason, USE_WEIGHTS_ONLY)
        elif weight in report.grown and name in saved:
            skip(name, "the table has grown, and has no fused optimizer")
        elif not matcher.strict and not weight and name not in saved:
            skip(name, "the checkpoint has none")
    for group in tree.groups:
        for name in group.names:
            old, new = saved_class_names, tree.class_names
            if name in saved_classes:
                old, new = saved_classes[name], type(group.optimizer).__name__
            if new not in ("", old):
                reason = (
                    f"the checkpoint was saved with {old or 'no optimizer'}, so it has no state "
                    f"for {new}"
                )
                skip(name, reason, "Leave out optimizer= to start it afresh.")
    tree.entries = {name: entry for name, entry in tree.entries.items() if name not in skipped}
    tree.groups = [group for group in tree.groups if not skipped.issuperset(group.names)]


def allocate_dense_state(tree: OptimizerTree, weights: StateDict, index: Metadata) -> StateDict:
    """Return empty values, by entry name, to read this rank's saved state into.

    Args:
        tree: the optimizers to load into.
        weights: the model's state dict, with canonical names.
        index: the checkpoint's index.
    """
    saved, state = section_template(index, "optimizer"), {}
    for name, entry in tree.entries.items():
        if name in saved:
            weight = weights[entry.parameter_name] if tree.is_sharded(entry) else None
            key, saved_dtype = f"model.{entry.parameter_name}", None
            if key in index.state_dict_metadata:
                saved_dtype = tensor_entry(index, key).properties.dtype
            allocate = functools.partial(_allocate, entry, weight, saved_dtype)
            state[name] = _map_tensors(allocate, saved[name])
    return state


def install_dense_state(
    tree: OptimizerTree, state: StateDict, sharded: StateDict, has_all_state: bool
) -> None:
    """Put the loaded state into the optimizers.

    Args:
        tree: the optimizers to load into.
        state: from `allocate_dense_state`.
        sharded: `as_sharded(state)`, after the checkpoint was read into it.
        has_all_state: False for a checkpoint of the first release, which left some state out.
    """
    unsaved = []
    for name, entry in tree.entries.items():
        if name in sharded:
            for key, value in sharded[name].items():
                is_view = isinstance(value, ShardedTensor)
                _set_state(entry, key, state[name][key] if is_view else value)
        elif has_all_state or entry.is_in_every_checkpoint:
            entry.states.pop(entry.key, None)  # It had never been stepped when it was saved.
        else:
            unsaved.append(name)
    if unsaved:
        logger.warning(
            "The release that saved this checkpoint left out the optimizer state %s, so that "
            "stays as it is.",
            unsaved,
        )


def _shard_like(entry: StateEntry, weight: ShardedTensor | None, local: Tensor) -> Tensor:
    if local.dim() == 0:
        return local
    if not isinstance(weight, ShardedTensor) or local.shape != entry.key.shape:
        raise ValueError(
            f"{entry.parameter_name!r} is sharded but has no fused optimizer, so its optimizer "
            "state can be saved and loaded only if it has the table's shape and one replica; plan "
            "it with compute_kernel='fused', or leave the optimizer out"
        )
    return shard_like(weight, entry.key, local)


def _allocate(
    entry: StateEntry,
    sharded_weight: ShardedTensor | None,
    saved_weight_dtype: torch.dtype | None,
    saved: Tensor,
) -> Tensor:
    # State that had its parameter's dtype takes the present one. A scalar is a step count.
    follows_weight = saved.dim() > 0 and saved.dtype == saved_weight_dtype
    dtype = entry.key.dtype if follows_weight else saved.dtype
    if sharded_weight is not None and saved.size() == sharded_weight.size():
        return torch.zeros(entry.key.shape, dtype=dtype, device=entry.key.device)
    return torch.empty_like(saved, dtype=dtype, device="cpu")


def _set_state(entry: StateEntry, key: str, value: object) -> None:
    state = entry.states.setdefault(entry.key, {})
    if isinstance(value, Tensor) and isinstance(state.get(key), Tensor):
        state[key].copy_(value)  # In place, since a CUDA graph may have captured its address.
    elif key == "step" and not entry.is_step_on_device:
        state[key] = value
    else:
        state[key] = _map_tensors(lambda tensor: tensor.to(entry.key.device), value)


def _map_tensors(function: Callable[[Tensor], Tensor], value: object) -> object:
    """Map over dicts and lists only, as DCP does. Unlike pytree, it leaves tuples as they are."""
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value
