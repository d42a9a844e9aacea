"""The state of a manager's other objects. Each rank saves its own, as a tensor of bytes."""

import io
import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from recsys_sharding._agreement import failing_together, from_first_rank
from recsys_sharding._checkpoint import reading, schedulers
from recsys_sharding._checkpoint.folder import Stored
from recsys_sharding._checkpoint.format import section_template
from recsys_sharding._checkpoint.unpickling import read_value

logger = logging.getLogger("recsys_sharding")
SECTION = "objects"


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
        is_scheduler = isinstance(each, LRScheduler)
        with failing_together():
            state = schedulers.collect(each, model) if is_scheduler else each.state_dict()
        if is_scheduler:
            schedulers.add_other_ranks_groups(state)
        elif isinstance(each, torch.nn.Module) and not state and dist.get_rank() == 0:
            logger.warning(
                "The state_dict() of %r is empty. A torchmetrics metric needs .persistent(True).",
                name,
            )
        with failing_together():
            torch.save(state, file := io.BytesIO())
            read_value(file.getvalue(), f"the state_dict() of {name!r}", on_cpu=True)
        stored[name] = {str(dist.get_rank()): torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}
    return stored


def read(objects: Mapping[str, Any], stored: Stored) -> dict[str, Any]:
    """This rank's states. Collective."""
    saved, states = section_template(stored.index, SECTION), {}
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for name in sorted(objects):
        saved_ranks, reason = len(saved.get(name, ())), None
        if not saved_ranks:
            reason = "the checkpoint has no state for it"
        elif saved_ranks != ranks and not _ranks_agree(stored, name, saved_ranks):
            reason = f"each of {saved_ranks} ranks saved its own state, and now there are {ranks}"
        if reason is None:
            with failing_together():
                states[name] = _read_state(stored, name, rank if saved_ranks == ranks else 0)
        elif rank == 0:
            logger.warning("%r is left as it is: %s.", name, reason)
    return states


def install(objects: Mapping[str, Any], states: dict[str, Any], model: Any) -> None:
    """Collective."""
    for name, state in states.items():
        with failing_together():
            if isinstance(objects[name], LRScheduler):
                schedulers.install(objects[name], state, model)
            else:
                objects[name].load_state_dict(state)


def _read_state(stored: Stored, name: str, rank: int) -> Any:
    key = f"{SECTION}.{name}.{rank}"
    entry: Any = stored.index.state_dict_metadata[key]
    pickled = bytearray(entry.size[0])
    reading.fill(stored, {key: torch.frombuffer(pickled, dtype=torch.uint8)}, {})
    return read_value(bytes(pickled), repr(key))


def _ranks_agree(stored: Stored, name: str, ranks: int) -> bool:
    def compare() -> bool:
        first = _read_state(stored, name, 0)
        return all(_is_same(first, _read_state(stored, name, rank)) for rank in range(1, ranks))

    return from_first_rank(compare)


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return torch.equal(a, b) if isinstance(a, Tensor) else a == b
