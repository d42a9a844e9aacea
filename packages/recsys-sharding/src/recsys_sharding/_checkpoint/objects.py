"""The state of a manager's other objects and of a model's metrics.

Each rank saves its own, as a tensor of bytes.
"""

import functools
import io
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from recsys_sharding._checkpoint import metrics, reading, schedulers
from recsys_sharding._checkpoint.folder import Stored
from recsys_sharding._checkpoint.format import section_template
from recsys_sharding._checkpoint.metrics import ModelMetrics
from recsys_sharding._checkpoint.names import plain
from recsys_sharding._checkpoint.unpickling import read_value
from recsys_sharding._object_collectives import (
    failing_together,
    from_first_rank,
    gather,
    rank_and_size,
    scatter,
)

logger = logging.getLogger("recsys_sharding")
SECTION, METRICS = "objects", "metrics"


def check(objects: Mapping[str, Any]) -> None:
    for name, each in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of objects must be text, not {name!r}")
        if not all(callable(getattr(each, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(f"object {name!r} needs state_dict() and load_state_dict()")
        if isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"object {name!r} is an optimizer: pass optimizer=[first, second]")


def collect(objects: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Collective."""
    stored = {}
    for name, each in sorted(objects.items()):
        with failing_together():
            if isinstance(each, LRScheduler):
                state = schedulers.collect(each, model)
            else:
                state = metrics.collect(each) if metrics.has_metrics(each) else each.state_dict()
        if isinstance(each, LRScheduler):
            schedulers.add_other_ranks_groups(state)
        with failing_together():
            stored[name] = _packed(state, f"the state_dict() of {name!r}")
    return stored


def collect_model_metrics(own: ModelMetrics) -> dict[str, Tensor]:
    return (
        _packed(metrics.collect(own), "a metric of the model") if metrics.has_metrics(own) else {}
    )


def read(objects: Mapping[str, Any], stored: Stored) -> dict[str, Any]:
    """This rank's states. Collective."""
    saved, states = section_template(stored.index, SECTION), {}
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for name, each in sorted(objects.items()):
        saved_ranks, reason = len(saved.get(name, ())), None
        read_rank = functools.partial(_read_state, stored, f"{SECTION}.{name}")
        if not saved_ranks:
            reason = "the checkpoint has no state for it"
        elif all(gather(metrics.has_metrics(each))):
            states[name] = _share(each, repr(name), list(range(saved_ranks)), read_rank, None)
        elif saved_ranks == ranks or (not _is_split(each) and _ranks_agree(read_rank, saved_ranks)):
            with failing_together():
                states[name] = read_rank(rank if saved_ranks == ranks else 0)
        else:
            reason = f"each of {saved_ranks} ranks saved its own state, and now there are {ranks}"
        if reason and rank == 0:
            logger.warning("%r is left as it is: %s.", name, reason)
    with failing_together():
        for name, state in states.items():
            if _is_modules(objects[name], state):
                states[name] = metrics.with_plain_names(state)
                _require_values_fit(objects[name], states[name])
    return states


def read_model_metrics(own: ModelMetrics, stored: Stored, keys: list[str], group: Any) -> Any:
    """This rank's state, or None. Collective.

    `keys` are those of an older checkpoint, which has one rank's metrics among the weights.
    """
    if saved_ranks := sorted(map(int, section_template(stored.index, METRICS))):
        read_rank: Any = functools.partial(_read_state, stored, METRICS)
        return _share(own, "the model", saved_ranks, read_rank, group)
    if any(gather(bool(keys), group)):
        return _share(own, "the model", [0], lambda _: _old_metrics(stored, keys), group)
    return None


def install(objects: Mapping[str, Any], states: dict[str, Any], model: Any) -> None:
    """Collective."""
    for name, state in states.items():
        with failing_together():
            if isinstance(objects[name], LRScheduler):
                schedulers.install(objects[name], state, model)
            elif _is_modules(objects[name], state):
                metrics.install(objects[name], state)
            else:
                objects[name].load_state_dict(state)


def _is_split(each: Any) -> bool:
    """Whether it is a loader or sampler whose position, though equal on all ranks, counts in
    this rank's part of the data. On more ranks that position would skip rows."""
    parts = each, getattr(each, "batch_sampler", None)
    return any(isinstance(getattr(part, "sampler", part), DistributedSampler) for part in parts)


def _is_modules(each: Any, state: Any) -> bool:
    """Whether `state` is a module's state dict of the usual form."""
    is_usual = isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
    return is_usual and isinstance(each, nn.Module)


def _require_values_fit(module: nn.Module, state: Mapping[str, Any]) -> None:
    for name, own in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(saved := state.get(plain(name)), Tensor):
            reading.require_values_fit(name, saved, own.dtype)


def _share(
    module: nn.Module, what: str, saved_ranks: list[int], read: Callable[[int], Any], group: Any
) -> Any:
    """This rank's part of the saved metrics, or None if it has no metric. Collective."""
    rank, ranks = rank_and_size(group)
    holders = [r for r, has in enumerate(gather(metrics.has_metrics(module), group)) if has]
    state = None
    shares: list[Any] = [None] * ranks

    def checked(saved_rank: int) -> Any:
        metrics.check(module, saved := metrics.with_plain_names(read(saved_rank)), what)
        return saved

    with failing_together(group):
        if holders == saved_ranks:
            state = checked(rank) if rank in holders else None
        elif [rank] == holders[:1]:
            dealt = metrics.deal(module, list(map(checked, saved_ranks)), len(holders))
            for holder, share in zip(holders, dealt, strict=True):
                shares[holder] = _saved(share).getvalue()
    if holders and holders != saved_ranks:
        share = scatter(shares, holders[0], group)
        with failing_together(group):
            state = share and read_value(share, what)
    if [rank] == holders[:1] and (changed := metrics.new_or_gone(module, state)):
        logger.warning("In %s, these metrics are new or gone, so not loaded: %s", what, changed)
    return state


def _old_metrics(stored: Stored, keys: list[str]) -> dict[str, Any]:
    return reading.read_nested(stored, keys).get("model", {})


def _saved(state: Any) -> io.BytesIO:
    torch.save(state, file := io.BytesIO())
    return file


def _packed(state: Any, what: str) -> dict[str, Tensor]:
    file = _saved(state)
    read_value(file.getvalue(), what, on_cpu=True)  # Refuse now what could not be loaded later.
    return {str(dist.get_rank()): torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}


def _read_state(stored: Stored, prefix: str, rank: int) -> Any:
    key = f"{prefix}.{rank}"
    entry: Any = stored.index.state_dict_metadata[key]
    pickled = bytearray(entry.size[0])
    reading.fill(stored, {key: torch.frombuffer(pickled, dtype=torch.uint8)}, {})
    return read_value(bytes(pickled), repr(key))


def _ranks_agree(read: Callable[[int], Any], ranks: int) -> bool:
    def compare() -> bool:
        first = read(0)
        return all(_is_same(first, read(rank)) for rank in range(1, ranks))

    return from_first_rank(compare)


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return torch.equal(a, b) if isinstance(a, Tensor) else a == b
