"""Which rank holds each table, and which tables lie in host memory for want of room on its GPU."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recsys_monitoring import format_size
from recsys_tools import memory_cap
from recsys_tools.errors import UserError, listed

# The rest of a GPU is left for the dense model and the batches.
_SHARE_FOR_TABLES = 0.8
_WANTED_CACHE, _LEAST_CACHE = 0.2, 0.001
# What a GPU holds beside the weights. With a cache, ours and FBGEMM's each keep a record of it.
_STATE_BYTES, _CACHE_BYTES_A_ROW, _CACHE_BYTES_A_SLOT = 4, 12, 24
_ADVICE = "lower --table-rows or --embedding-dim, or spread the tables over more"


class Room(NamedTuple):
    """One rank's memory, in bytes."""

    host: str
    on_host: int  # Shared by the host's ranks.
    on_gpu: int | None  # None if it trains on the CPU.


class Placement(NamedTuple):
    owners: dict[str, int]  # Each table's rank within a sharding group.
    on_host: list[str]
    cache_share: float | None
    notice: str | None


def measure_rooms(device: torch.device) -> list[Room]:
    """Of every rank. Collective."""
    on_gpu = None
    if device.type == "cuda":
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        on_gpu = min(free // -(-local_ranks // torch.cuda.device_count()), allowed)
    rooms: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rooms, Room(socket.gethostname(), memory_cap.available_bytes(), on_gpu))
    return rooms


def place_tables(
    sizes: dict[str, int], width: int, group_size: int, rooms: Sequence[Room], may_spill: bool
) -> Placement:
    """`sizes` are the tables' rows. Raises if the memory will not do, on every rank alike."""
    # Whole tables, dealt out largest first, train alike on any number of ranks.
    by_size = sorted(sizes, key=sizes.__getitem__, reverse=True)
    owners = {name: place % group_size for place, name in enumerate(by_size)}
    row_bytes, gpu_rooms = 4 * width, [room.on_gpu for room in rooms if room.on_gpu is not None]
    if not gpu_rooms:
        needs = {name: rows * (row_bytes + _STATE_BYTES) for name, rows in sizes.items()}
        _require_host_memory(needs, owners, group_size, rooms)
    if not (gpu_rooms and may_spill):
        return Placement(owners, [], None, None)

    budget, on_host, share = int(min(gpu_rooms) * _SHARE_FOR_TABLES), [], 1.0
    for owner in range(group_size):
        own = by_size[owner::group_size]
        spilled, own_share = _spill([sizes[name] for name in own], row_bytes, budget)
        on_host += own[:spilled]
        share = min(share, own_share)
    if not on_host:
        return Placement(owners, [], None, None)
    needs = {name: sizes[name] * row_bytes for name in on_host}
    _require_host_memory(needs, owners, group_size, rooms)
    if share < _LEAST_CACHE:
        raise UserError(
            f"even in host memory the tables have too many rows for the {format_size(budget)} "
            f"that a GPU has for them; {_ADVICE} GPUs"
        )
    notice = (
        f"The tables do not fit the {format_size(budget)} that a GPU has for them. "
        f"{format_size(sum(needs.values()))} go to host memory, with {share:.1%} of their rows "
        f"cached: {listed(on_host, 200, 80)}"
    )
    return Placement(owners, on_host, share, notice)


def _spill(rows: list[int], row_bytes: int, budget: int) -> tuple[int, float]:
    """How many of one rank's tables, from the largest on, leave its GPU, and the cache's share."""
    if sum(rows) * (row_bytes + _STATE_BYTES) <= budget:
        return 0, 1.0
    for spilled in range(1, len(rows) + 1):
        fixed = sum(rows) * (_STATE_BYTES + _CACHE_BYTES_A_ROW) + sum(rows[spilled:]) * row_bytes
        share = (budget - fixed) / (sum(rows[:spilled]) * (row_bytes + _CACHE_BYTES_A_SLOT))
        if share >= _WANTED_CACHE:
            break
    return spilled, share


def _require_host_memory(
    needs: dict[str, int], owners: dict[str, int], group_size: int, rooms: Sequence[Room]
) -> None:
    """`needs` is each table's bytes. Ranks that are replicas of each other are consecutive."""
    by_owner: Counter[int] = Counter()
    for name, size in needs.items():
        by_owner[owners[name]] += size
    by_host: Counter[str] = Counter()
    for rank, room in enumerate(rooms):
        by_host[room.host] += by_owner[rank // (len(rooms) // group_size)]
    for room in rooms:
        if by_host[room.host] > room.on_host:
            raise UserError(
                f"the tables need {format_size(by_host[room.host])} of host memory, and "
                f"{format_size(room.on_host)} is free; {_ADVICE} hosts"
            )
