"""Saves and loads state that differs between ranks: a manager's `objects`, and a model's metrics.

Each rank stores the `torch.save` of its own state as a tensor of bytes, under a key that ends in
its rank. DCP then neither flattens that state nor keeps only one rank's copy of it.
"""

import functools
import io
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters.serialization import unpickle_value
from recsys_sharding._checkpoint.files import reading
from recsys_sharding._checkpoint.files.folders import VerifiedCheckpoint
from recsys_sharding._checkpoint.files.format import (
    StateDict,
    canonical,
    section_template,
    tensor_entry,
)
from recsys_sharding._checkpoint.state import learning_rates, metrics
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    from_first_rank,
    gather,
    rank_and_size,
    scatter,
)

logger = logging.getLogger("recsys_sharding")

OBJECTS, METRICS = "objects", "metrics"  # Their sections in a checkpoint.
_ReadRank = Callable[[int], StateDict]  # Returns the state that a rank saved.


def check_objects(objects: Mapping[str, Stateful]) -> None:
    """Raise `TypeError` unless `objects` is a valid argument of `CheckpointManager`."""
    for name, value in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of objects must be text, not {name!r}")
        if not all(callable(getattr(value, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(f"object {name!r} needs state_dict() and load_state_dict()")
        if isinstance(value, torch.optim.Optimizer):
            raise TypeError(f"object {name!r} is an optimizer: pass optimizer=[first, second]")


def collect_objects(objects: Mapping[str, Stateful], model: DistributedModelParallel) -> StateDict:
    """Return this rank's part of the section `OBJECTS`. Collective."""
    section = {}
    for name, value in sorted(objects.items()):
        with failing_together():
            if isinstance(value, LRScheduler):
                state = learning_rates.collect_scheduler(value, model)
            elif isinstance(value, nn.Module) and metrics.has_metrics(value):
                state = metrics.collect_state(value)
            else:
                state = value.state_dict()
        if isinstance(value, LRScheduler):
            learning_rates.gather_scheduler_groups(state)
        with failing_together():
            section[name] = _as_bytes_of_rank(state, f"the state_dict() of {name!r}")
    return section


def collect_model_metrics(model_metrics: metrics.ModelMetrics) -> dict[str, Tensor]:
    """Return this rank's part of the section `METRICS`, which is empty if it has no metric."""
    if not metrics.has_metrics(model_metrics):
        return {}
    return _as_bytes_of_rank(metrics.collect_state(model_metrics), "a metric of the model")


def read_objects(objects: Mapping[str, Stateful], checkpoint: VerifiedCheckpoint) -> StateDict:
    """Return this rank's state of each object by name, for `install_objects`. Collective.

    On another number of ranks, metrics are resharded and state that all ranks shared is kept. Any
    other object is left out with a warning, as is one that the checkpoint lacks.
    """
    saved = section_template(checkpoint.index, OBJECTS)
    states: StateDict = {}
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for name, value in sorted(objects.items()):
        saved_ranks, reason = len(saved.get(name, ())), None
        read = functools.partial(_read_rank, checkpoint, f"{OBJECTS}.{name}")
        if not saved_ranks:
            reason = "the checkpoint has no state for it"
        elif all(gather(metrics.has_metrics(value))) and isinstance(value, nn.Module):
            states[name] = _read_metrics(value, repr(name), list(range(saved_ranks)), read, None)
        elif saved_ranks == ranks or (
            not _has_distributed_sampler(value) and _all_ranks_equal(read, saved_ranks)
        ):
            with failing_together():
                states[name] = read(rank if saved_ranks == ranks else 0)
        else:
            reason = f"each of {saved_ranks} ranks saved its own state, and now there are {ranks}"
        if reason and rank == 0:
            logger.warning("%r is left as it is: %s.", name, reason)
    with failing_together():
        for name, state in states.items():
            if isinstance(module := objects[name], nn.Module) and _has_text_keys(state):
                states[name] = metrics.with_canonical_names(state)
                _require_no_overflow(module, states[name])
    return states


def read_model_metrics(
    model_metrics: metrics.ModelMetrics,
    checkpoint: VerifiedCheckpoint,
    old_keys: list[str],
    group: Ranks,
) -> StateDict | None:
    """Return this rank's state of the model's metrics, or None if there is none. Collective.

    Args:
        model_metrics: the metrics to load into.
        checkpoint: what to read.
        old_keys: the keys of metric states among the weights. Older checkpoints have one rank's.
        group: the ranks that load together.
    """

    def read_old(_rank: int) -> StateDict:
        return reading.read_nested(checkpoint, old_keys).get("model", {})

    if saved_ranks := sorted(map(int, section_template(checkpoint.index, METRICS))):
        read = functools.partial(_read_rank, checkpoint, METRICS)
        return _read_metrics(model_metrics, "the model", saved_ranks, read, group)
    if any(gather(bool(old_keys), group)):
        return _read_metrics(model_metrics, "the model", [0], read_old, group)
    return None


def install_objects(
    objects: Mapping[str, Stateful], states: StateDict, model: DistributedModelParallel
) -> None:
    """Load the `states` that `read_objects` gave into the objects. Collective."""
    for name, state in states.items():
        with failing_together():
            if isinstance(value := objects[name], LRScheduler):
                learning_rates.install_scheduler(value, state, model)
            elif isinstance(value, nn.Module) and _has_text_keys(state):
                metrics.install_state(value, state)
            else:
                value.load_state_dict(state)


def _has_distributed_sampler(value: object) -> bool:
    """Return whether `value` is a `DistributedSampler`, or a loader with one.

    Its position is equal on all ranks, but counts within one rank's part of the data. On more
    ranks, that position would skip rows.
    """
    owners = value, getattr(value, "batch_sampler", None)
    return any(isinstance(getattr(o, "sampler", o), DistributedSampler) for o in owners)


def _has_text_keys(state: object) -> bool:
    """Return whether `state` has the usual form of a state dict, which a module may override."""
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)


def _require_no_overflow(module: nn.Module, state: StateDict) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(saved := state.get(canonical(name)), Tensor):
            reading.require_representable(name, saved, tensor.dtype)


def _read_metrics(
    module: nn.Module, owner: str, saved_ranks: list[int], read: _ReadRank, group: Ranks
) -> StateDict | None:
    """Return this rank's state of a module with metrics, or None if it has none. Collective.

    If other ranks have the metrics now, the first of them reads all states and reshards them.
    `owner` names the module in messages.
    """

    def read_checked(saved_rank: int) -> StateDict:
        saved = metrics.with_canonical_names(read(saved_rank))
        metrics.require_same_kinds(module, saved, owner)
        return saved

    rank, size = rank_and_size(group)
    ranks = [r for r, has in enumerate(gather(metrics.has_metrics(module), group)) if has]
    is_first, state = ranks[:1] == [rank], None
    pickles: list[bytes | None] = [None] * size
    with failing_together(group):
        if ranks == saved_ranks:
            state = read_checked(rank) if rank in ranks else None
        elif is_first:
            states = metrics.reshard_state(module, list(map(read_checked, saved_ranks)), len(ranks))
            for receiver, resharded in zip(ranks, states, strict=True):
                pickles[receiver] = _torch_save(resharded).getvalue()
    if ranks and ranks != saved_ranks:
        pickled = scatter(pickles, ranks[0], group)
        with failing_together(group):
            state = unpickle_value(pickled, owner) if pickled else None
    if is_first and state is not None and (changed := metrics.added_or_removed(module, state)):
        logger.warning("In %s, these metrics are new or gone, so not loaded: %s", owner, changed)
    return state


def _torch_save(state: object) -> io.BytesIO:
    torch.save(state, file := io.BytesIO())
    return file


def _as_bytes_of_rank(state: object, description: str) -> dict[str, Tensor]:
    """Return `{rank: bytes}`. Raise `ValueError` if a load would refuse to unpickle `state`."""
    file = _torch_save(state)
    unpickle_value(file.getvalue(), description, on_cpu=True)
    return {str(dist.get_rank()): torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}


def _read_rank(checkpoint: VerifiedCheckpoint, prefix: str, rank: int) -> StateDict:
    key = f"{prefix}.{rank}"
    pickled = bytearray(tensor_entry(checkpoint.index, key).size[0])
    reading.read_into(checkpoint, {key: torch.frombuffer(pickled, dtype=torch.uint8)}, {})
    return unpickle_value(bytes(pickled), repr(key))


def _all_ranks_equal(read: _ReadRank, saved_ranks: int) -> bool:
    """Return whether all ranks saved the same state. Collective."""

    def compare() -> bool:
        first = read(0)
        return all(_is_equal(first, read(rank)) for rank in range(1, saved_ranks))

    return from_first_rank(compare)


def _is_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_is_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return torch.equal(a, b) if isinstance(a, Tensor) else a == b
