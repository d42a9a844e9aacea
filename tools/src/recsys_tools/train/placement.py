"""Assign each table to a rank, and move the largest to host memory if they do not fit the GPU."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from recsys_monitoring import format_size
from recsys_tools import memory_cap
from recsys_tools.errors import UserError, listed
from recsys_tools.train.tables import Table

# The rest of a GPU's memory is left for the dense model and the batches.
_GPU_FRACTION_FOR_TABLES = 0.8
_TARGET_LOAD_FACTOR, _MIN_LOAD_FACTOR = 0.2, 0.001
# GPU bytes beside the weights: Adagrad's state, and the indexes of our cache and of FBGEMM's.
_STATE_BYTES_PER_ROW, _CACHE_BYTES_PER_ROW, _CACHE_BYTES_PER_SLOT = 4, 12, 24
_MAP_BYTES_PER_ROW = 24  # A dynamic table's map of ids stays on the GPU too.
_ADVICE = "lower --table-rows or --embedding-dim, or spread the tables over more"


class FreeMemory(NamedTuple):
    """The memory that one rank can use.

    Attributes:
        host: The name of its host.
        on_host: Bytes of host memory, which the host's ranks share.
        on_gpu: Bytes of GPU memory, or None if it trains on the CPU.
    """

    host: str
    on_host: int
    on_gpu: int | None


class Placement(NamedTuple):
    """Where the tables go.

    Attributes:
        owners: Each table's rank within a sharding group.
        on_host: The tables that are in host memory.
        cache_load_factor: The fraction of those tables' rows that the GPU caches.
        notice: A note for the user, if any table is in host memory.
    """

    owners: dict[str, int]
    on_host: list[str]
    cache_load_factor: float | None
    notice: str | None


def measure_free_memory(device: torch.device) -> list[FreeMemory]:
    """Return the free memory of every rank, given this rank's `device`. Collective."""
    on_gpu = None
    if device.type == "cuda":
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        ranks_per_gpu = -(-local_ranks // torch.cuda.device_count())
        on_gpu = min(free // ranks_per_gpu, allowed)
    own = FreeMemory(socket.gethostname(), memory_cap.available_bytes(), on_gpu)
    by_rank = [own] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    return by_rank


def place_tables(
    tables: Sequence[Table],
    embedding_dim: int,
    group_size: int,
    memory: Sequence[FreeMemory],
    may_spill: bool,
) -> Placement:
    """Decide where each table goes. Every rank reaches the same decision.

    Args:
        tables: The model's tables.
        embedding_dim: The width of all tables.
        group_size: The number of ranks in a sharding group.
        memory: The free memory of every rank.
        may_spill: Whether tables may move from a GPU to host memory.

    Raises:
        UserError: The tables do not fit.
    """
    # Table-wise sharding trains the same model on any number of ranks.
    sizes = {table.name: table.rows for table in tables}
    state_bytes = _STATE_BYTES_PER_ROW + _MAP_BYTES_PER_ROW * any(t.is_dynamic for t in tables)
    by_size = sorted(sizes, key=sizes.__getitem__, reverse=True)
    owners = {name: index % group_size for index, name in enumerate(by_size)}
    row_bytes = 4 * embedding_dim
    gpu_bytes = [free.on_gpu for free in memory if free.on_gpu is not None]
    if not gpu_bytes:
        needs = {name: rows * (row_bytes + state_bytes) for name, rows in sizes.items()}
        _require_host_memory(needs, owners, group_size, memory)
    if not (gpu_bytes and may_spill):
        return Placement(owners, [], None, None)

    budget, on_host, load_factor = int(min(gpu_bytes) * _GPU_FRACTION_FOR_TABLES), [], 1.0
    for owner in range(group_size):
        owned = by_size[owner::group_size]
        spilled, owners_factor = _spill(
            [sizes[name] for name in owned], row_bytes, state_bytes, budget
        )
        on_host += owned[:spilled]
        load_factor = min(load_factor, owners_factor)
    if not on_host:
        return Placement(owners, [], None, None)
    needs = {name: sizes[name] * row_bytes for name in on_host}
    _require_host_memory(needs, owners, group_size, memory)
    if load_factor < _MIN_LOAD_FACTOR:
        raise UserError(
            f"even in host memory the tables have too many rows for the {format_size(budget)} "
            f"that a GPU has for them; {_ADVICE} GPUs"
        )
    notice = (
        f"The tables do not fit the {format_size(budget)} that a GPU has for them. "
        f"{format_size(sum(needs.values()))} go to host memory, with {load_factor:.1%} of their "
        f"rows cached: {listed(on_host, 200, 80)}"
    )
    return Placement(owners, on_host, load_factor, notice)


def _spill(rows: list[int], row_bytes: int, state_bytes: int, budget: int) -> tuple[int, float]:
    """Return how many of a rank's tables go to host memory, and the load factor of their cache.

    `rows` has the tables' sizes, largest first, and they leave the GPU in that order.
    """
    if sum(rows) * (row_bytes + state_bytes) <= budget:
        return 0, 1.0
    overhead = sum(rows) * (state_bytes + _CACHE_BYTES_PER_ROW)
    for spilled in range(1, len(rows) + 1):
        for_cache = budget - overhead - sum(rows[spilled:]) * row_bytes
        load_factor = for_cache / (sum(rows[:spilled]) * (row_bytes + _CACHE_BYTES_PER_SLOT))
        if load_factor >= _TARGET_LOAD_FACTOR:
            break
    return spilled, load_factor


def _require_host_memory(
    needs: dict[str, int], owners: dict[str, int], group_size: int, memory: Sequence[FreeMemory]
) -> None:
    """Raise unless every host has the memory for its ranks' tables, whose bytes are `needs`."""
    by_owner: Counter[int] = Counter()
    for name, size in needs.items():
        by_owner[owners[name]] += size
    by_host: Counter[str] = Counter()
    replicas = len(memory) // group_size
    for rank, free in enumerate(memory):
        by_host[free.host] += by_owner[rank // replicas]  # A shard's replicas are consecutive.
    for free in memory:
        if by_host[free.host] > free.on_host:
            raise UserError(
                f"the tables need {format_size(by_host[free.host])} of host memory, and "
                f"{format_size(free.on_host)} is free; {_ADVICE} hosts"
            )
