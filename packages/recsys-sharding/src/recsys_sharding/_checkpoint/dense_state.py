"""The state of the dense optimizers, kept under their parameters' names."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torchrec.distributed.types import ShardedTensor

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import shard_like
from recsys_sharding._checkpoint.fit import WEIGHTS_ONLY_OFFER, Fit
from recsys_sharding._checkpoint.format import section_template
from recsys_sharding._checkpoint.optimizer_tree import OptimizerTree, Slot

logger = logging.getLogger("recsys_sharding")


def collect(tree: OptimizerTree) -> dict[str, Any]:
    return {
        name: dict(slot.states[slot.key])
        for name, slot in tree.slots.items()
        if slot.states.get(slot.key)
    }


def keep_what_fits(
    tree: OptimizerTree, fit: Fit, saved_groups: list[dict[str, Any]], kinds: str
) -> None:
    """Take out of `tree` the slots and groups that stay as they are.

    A parameter that no saved group names is held against `kinds`, the outermost classes.
    """
    saved, report = section_template(fit.index, "optimizer"), fit.report
    were_fused = section_template(fit.index, "fused_optimizer").get("state", {})
    without_weights = {*report.new, *report.mismatched}
    left = {name for name, slot in tree.slots.items() if slot.parameter_name in without_weights}

    def leave(name: str, reason: str, cure: str = "") -> None:
        if name not in left and name not in without_weights:
            fit.leave_state(name, reason, cure)
        left.add(name)

    for name, slot in tree.slots.items():
        if (weight := slot.parameter_name) in were_fused:
            reason = f"{weight!r} was saved with fused optimizer state, but this plan leaves it to "
            leave(name, reason + "the dense optimizer", WEIGHTS_ONLY_OFFER)
        elif weight in report.grown and name in saved:
            leave(name, "the table has grown, and has no fused optimizer")
        elif not fit.strict and not weight and name not in saved:
            leave(name, "the checkpoint has none")
    class_of = {name: group["class"] for group in saved_groups for name in group["params"]}
    for group in tree.groups:
        for name in group.names:
            before, now = kinds, tree.kinds
            if name in class_of:
                before, now = class_of[name], type(group.optimizer).__name__
            if now not in ("", before):
                reason = f"the checkpoint was saved with {before or 'no optimizer'}, so it has no "
                leave(name, reason + f"state for {now}", "Leave out optimizer= to start it afresh.")
    tree.slots = {name: slot for name, slot in tree.slots.items() if name not in left}
    tree.groups = [group for group in tree.groups if not left.issuperset(group.names)]


def template(tree: OptimizerTree, weights: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    """Empty values for what the checkpoint has of this rank's slots."""
    saved, state = section_template(metadata, "optimizer"), {}
    for name, slot in tree.slots.items():
        if name in saved:
            weight = weights[slot.parameter_name] if _is_shard(tree, slot) else None
            allocate = functools.partial(_allocate, slot, weight, _dtypes(slot, metadata))
            state[name] = _map_tensors(allocate, saved[name])
    return state


def _dtypes(slot: Slot, metadata: Metadata) -> dict[torch.dtype, torch.dtype]:
    """State that had its parameter's type takes the type that the parameter has now."""
    weight: Any = metadata.state_dict_metadata.get(f"model.{slot.parameter_name}")
    return {weight.properties.dtype: slot.key.dtype} if weight else {}


def _allocate(slot: Slot, weight: Any, dtypes: dict[Any, Any], saved: Tensor) -> Tensor:
    dtype = dtypes.get(saved.dtype, saved.dtype) if saved.dim() else saved.dtype  # Not a count.
    if weight is not None and saved.size() == weight.size():
        return torch.zeros(slot.key.shape, dtype=dtype, device=slot.key.device)
    return torch.empty_like(saved, dtype=dtype, device="cpu")


def as_stored(
    state: dict[str, Any], tree: OptimizerTree, model: Any, weights: dict[str, Any]
) -> dict[str, Any]:
    """`state`, where that of a sharded table is viewed as its part of the whole table's."""
    env = sharded_model.environment_2d(model)
    has_replicas = env is not None and env.replica_pg.size() > 1
    stored = dict(state)
    for name, of_slot in state.items():
        if _is_shard(tree, slot := tree.slots[name]):
            weight = weights.get(slot.parameter_name)
            place = functools.partial(_place, slot, None if has_replicas else weight)
            stored[name] = _map_tensors(place, of_slot)
    return stored


def _is_shard(tree: OptimizerTree, slot: Slot) -> bool:
    return slot.parameter_name in tree.sharded_names


def _place(slot: Slot, weight: Any, local: Tensor) -> Tensor:
    if local.dim() == 0:
        return local
    if not isinstance(weight, ShardedTensor) or local.shape != slot.key.shape:
        raise ValueError(
            f"{slot.parameter_name!r} is sharded but has no fused optimizer, so its optimizer "
            "state can be saved and loaded only if it has the table's shape and one replica; plan "
            "it with compute_kernel='fused', or leave the optimizer out"
        )
    return shard_like(weight, slot.key, local)


def install(
    tree: OptimizerTree, state: dict[str, Any], stored: dict[str, Any], is_complete: bool
) -> None:
    """`stored` is `as_stored(state)`, loaded. `is_complete` is False for a first release's."""
    unsaved = []
    for name, slot in tree.slots.items():
        if name in stored:
            for key, value in stored[name].items():
                _set(slot, key, state[name][key] if isinstance(value, ShardedTensor) else value)
        elif is_complete or slot.is_in_every_checkpoint:
            slot.states.pop(slot.key, None)  # it had not been trained when it was saved
        else:
            unsaved.append(name)
    if unsaved:
        logger.warning(
            "The release that saved this checkpoint left out the optimizer state %s, so that "
            "stays as it is.",
            unsaved,
        )


def _set(slot: Slot, key: str, value: Any) -> None:
    state = slot.states.setdefault(slot.key, {})
    if isinstance(value, Tensor) and isinstance(state.get(key), Tensor):
        state[key].copy_(value)  # a captured CUDA graph may hold its address
    elif key == "step" and not slot.steps_on_device:
        state[key] = value
    else:
        state[key] = _map_tensors(lambda tensor: tensor.to(slot.key.device), value)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value
