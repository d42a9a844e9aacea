"""A learning-rate scheduler's state, in a form that no plan changes.

Its `state_dict` has an entry for each parameter group, and each rank's tables make other groups. It
also lacks the current rates, from which most schedulers work out the next.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from recsys_sharding._checkpoint.groups import SCHEDULE, set_options
from recsys_sharding._checkpoint.names import plain
from recsys_sharding._checkpoint.optimizer_tree import fused_parts
from recsys_sharding._object_collectives import from_first_rank, gather

_PER_GROUP = re.compile("_last_lr|lr_lambdas|(base|min|max)_(lr|momentum)s")


def collect(scheduler: LRScheduler, model: Any) -> dict[str, Any]:
    state, groups = scheduler.state_dict(), []
    places = list(_per_group_lists(state))
    for at, (names, group) in enumerate(_named_groups(scheduler, model)):
        scheduled = {"lr", *SCHEDULE, *(("momentum", "betas") if "max_momentum" in group else ())}
        options = {key: group[key] for key in sorted(scheduled & group.keys())}
        entries = {path: owner[key][at] for path, owner, key in places if at < len(owner[key])}
        groups.append({"params": names, "options": options, "entries": entries})
    for _, owner, key in places:
        owner[key] = []
    return {"scheduler": state, "groups": groups}


def add_other_ranks_groups(state: dict[str, Any]) -> None:
    """Collective."""
    first = from_first_rank(lambda: state["groups"])
    known = {tuple(group["params"]): group for group in first}
    for part in gather([g for g in state["groups"] if tuple(g["params"]) not in known]):
        known = {tuple(group["params"]): group for group in part} | known
    state["groups"] = list(known.values())


def install(scheduler: LRScheduler, saved: dict[str, Any], model: Any) -> None:
    by_name = {plain(name): group for group in saved["groups"] for name in group["params"]}
    before = [(fused, _rates(fused)) for fused in fused_parts(scheduler.optimizer)]
    state = saved["scheduler"]
    places = list(_per_group_lists(state))
    for names, group in _named_groups(scheduler, model):
        found = next((by_name[name] for name in names if name in by_name), None)
        if found is None:
            raise ValueError(f"the saved scheduler had no parameter group with any of {names}")
        for path, owner, key in places:
            owner[key] += [found["entries"][path]] if path in found["entries"] else []
        set_options(group, found["options"])
    scheduler.load_state_dict(state)
    # A checkpoint that lacks the kernels' own rates has only these.
    for fused, rates in before:
        if rates != _rates(fused):
            fused.step()  # All it does is pass its rate to the kernel.


def _rates(optimizer: Any) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _named_groups(scheduler: LRScheduler, model: Any) -> Iterator[tuple[list[str], dict[str, Any]]]:
    fused = model.fused_optimizer.params
    names = {id(each): plain(name) for name, each in (*model.named_parameters(), *fused.items())}
    for at, group in enumerate(scheduler.optimizer.param_groups):
        known = sorted(names[id(each)] for each in group["params"] if id(each) in names)
        yield known or [f"group {at}"], group


def _per_group_lists(state: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any, str]]:
    """Each one's path, owner and key, also in the schedulers that this one is made of."""
    for key, value in state.items():
        if _PER_GROUP.fullmatch(key) and isinstance(value, list):
            yield path + key, state, key
    for at, part in enumerate(state.get("_schedulers", ())):
        yield from _per_group_lists(part, f"{path}{at}.")
