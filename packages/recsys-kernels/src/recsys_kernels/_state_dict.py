"""Converts to and from FBGEMM's state dict, so that either module loads the other's."""

import math
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._geometry import Geometry, Location

# FBGEMM splits each array over three tensors, such as `weights_dev`, and saves each table's
# placement. That is a `Location`, or `_ON_CPU`, and `_MEMORY_OF` maps it to the tensor's suffix.
_MEMORIES = ("dev", "host", "uvm")
_ON_CPU = 3
_MEMORY_OF = ("dev", "uvm", "uvm", "host")
# What FBGEMM saves of its cache, whose rows may be newer than the saved tables.
_CACHE_KEYS = (
    *("lxu_cache_weights", "lxu_cache_state", "lxu_state", "lxu_cache_locking_counter"),
    *("cache_hash_size_cumsum", "cache_index_table_map", "cache_miss_counter"),
)
_CACHE_STATS = 6  # The length of `uvm_cache_stats`.
# Only FBGEMM 1.6 saves these buffers, and a strict load there requires them.
_STREAMING_BUFFERS = {
    "res_indices": ((0,), torch.int64),
    "res_weights": ((0, 0), torch.float32),
    "res_identities": ((0, 1), torch.int64),
    "res_runtime_meta": ((0, 1), torch.int64),
    "res_count": ((1,), torch.int32),
    "res_copy_done": ((1,), torch.int32),
}
# These give the tables' shapes. FBGEMM would load a state dict of other shapes, and misread it.
_SHAPE_KEYS = ("rows_per_table", "feature_dims", "hash_size_cumsum")


class FlatArray(NamedTuple):
    """The weights of all tables, or one of their optimizer states, as flat tensors."""

    kind: str  # Whether it has a value for each "row" or each "element".
    on_device: Tensor
    on_host: Tensor | None

    def starts(self, geometry: Geometry) -> tuple[int, ...]:
        """Return where each table starts in its flat tensor."""
        return geometry.first_rows if self.kind == "row" else geometry.first_elements

    def split(self, geometry: Geometry) -> list[Tensor]:
        """Return a view of each table's part: `[rows, dim]`, or `[rows]` for a row-wise state."""
        views = []
        tables = self.starts(geometry), geometry.rows, geometry.dims, geometry.locations
        for start, rows, dim, location in zip(*tables, strict=False):
            flat = self.on_host if location and self.on_host is not None else self.on_device
            shape = (rows,) if self.kind == "row" else (rows, dim)
            views.append(flat.detach()[start : start + math.prod(shape)].view(shape))
        return views


def cache_counters(
    record_cache_metrics: object, gather_uvm_cache_stats: bool | None
) -> tuple[str, ...]:
    """Return the keys of the counters that FBGEMM saves under these options, even with no cache."""
    misses = getattr(record_cache_metrics, "record_tablewise_cache_miss", False)
    names = ("uvm_cache_stats", "local_uvm_cache_stats") if gather_uvm_cache_stats else ()
    return (*names, "table_wise_cache_miss") if misses else names


def to_fbgemm(
    geometry: Geometry,
    arrays: dict[str, FlatArray],
    counters: tuple[str, ...],
    device: torch.device,
) -> dict[str, Tensor]:
    """Return the entries that FBGEMM would save for these arrays, except those of its cache."""

    def per_feature(values: tuple[int, ...]) -> list[int]:
        return [values[table] for table in geometry.feature_tables]

    def vector(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    entries = {
        "D_offsets": vector(geometry.first_columns, torch.int32),
        "hash_size_cumsum": vector([*per_feature(geometry.first_rows), geometry.first_rows[-1]]),
        "rows_per_table": vector(per_feature(geometry.rows)),
        "feature_dims": torch.tensor(geometry.feature_dims, device="cpu"),
        "table_wise_cache_miss": vector([]),
    }
    if not geometry.tables_in(Location.CACHED):
        entries["lxu_cache_weights"] = vector([], torch.float32).view(0, 0)
    for name in counters:
        size = len(geometry.feature_tables) if name == "table_wise_cache_miss" else _CACHE_STATS
        entries[name] = vector([0] * size)
    on_device = _ON_CPU if device.type == "cpu" else Location.DEVICE
    for name, array in arrays.items():
        in_use = {_MEMORY_OF[on_device]: array.on_device, "uvm": array.on_host}
        placements = tuple(
            _placement(name, array, location, on_device) for location in geometry.locations
        )
        entries[f"{name}_offsets"] = vector(per_feature(array.starts(geometry)))
        entries[f"{name}_placements"] = vector(per_feature(placements), torch.int32)
        for memory in _MEMORIES:
            values = in_use.get(memory)
            values = array.on_device.new_empty(0) if values is None else values
            entries[f"{name}_{memory}"] = values.detach()
    if _fbgemm_version().startswith("1.6."):
        for name, (shape, dtype) in _STREAMING_BUFFERS.items():
            entries[name] = torch.zeros(shape, dtype=dtype, device=device)
    return entries


def _placement(name: str, array: FlatArray, location: Location, on_device: int) -> int:
    if not location or array.on_host is None:
        return on_device
    return location if name == "weights" else Location.HOST  # FBGEMM caches only the weights.


def from_fbgemm(
    given: dict[str, Tensor],
    own: dict[str, Tensor],
    geometry: Geometry,
    arrays: dict[str, FlatArray],
) -> dict[str, Tensor]:
    """Convert a state dict with FBGEMM's keys into one that `nn.Module` can load into our buffers.

    It may come from a CPU or a GPU. If it or this module has host tables, the tables are copied
    here, one by one, and the result has our own tensors in their place.

    Args:
        given: The state dict to load, without its prefix. Unknown keys pass through.
        own: What `to_fbgemm` returns for this module.
        geometry: This module's geometry.
        arrays: This module's weights and optimizer states, by the names of their buffers.

    Raises:
        ValueError: If `given` is for tables of other shapes.
    """
    for key in _SHAPE_KEYS:
        if key in given and not (given[key].is_meta or own[key].is_meta):
            theirs, ours = given[key].tolist(), own[key].tolist()
            if theirs != ours:
                raise ValueError(f"{key} is {theirs} in the checkpoint, and {ours} in this module")
    known = {*own, *_STREAMING_BUFFERS, *_CACHE_KEYS}
    result = {k: v for k, v in given.items() if k not in known}
    copies: list[tuple[Tensor, Tensor]] = []
    for name, array in arrays.items():
        parts = {m: given[key] for m in _MEMORIES if (key := f"{name}_{m}") in given}
        filled = {memory: part for memory, part in parts.items() if part.numel()}
        if filled and ("uvm" in filled or array.on_host is not None):
            saved = _saved_tables(given, name, array, geometry)
            copies += zip(array.split(geometry), saved, strict=True)
            result[name] = array.on_device
        elif parts:
            result[name] = next(iter((filled or parts).values()))
    for table, values in copies:
        table.copy_(values)
    if copies and "lxu_cache_state" in given:
        _copy_cached_rows(given, arrays["weights"].split(geometry), geometry)
    return result


def _saved_tables(
    given: dict[str, Tensor], name: str, array: FlatArray, geometry: Geometry
) -> list[Tensor]:
    """Return a view of each table's part of one array in a state dict, whatever its placement."""
    if not {f"{name}_offsets", f"{name}_placements"} <= given.keys():
        raise ValueError(f"{name}_offsets or {name}_placements is missing")
    positions = zip(
        given[f"{name}_placements"].tolist(), given[f"{name}_offsets"].tolist(), strict=True
    )
    by_table = dict(zip(geometry.feature_tables, positions, strict=True))
    sizes, spans = dict.fromkeys(_MEMORIES, 0), []
    for table, own in enumerate(array.split(geometry)):
        placement, start = by_table[table]
        sizes[_MEMORY_OF[placement]] += own.numel()
        spans.append((f"{name}_{_MEMORY_OF[placement]}", start, own))
    for memory, size in sizes.items():
        if (found := len(given.get(f"{name}_{memory}", ()))) != size:
            raise ValueError(f"{name}_{memory} has {found} elements, where its tables have {size}")
    return [given[key].detach()[at : at + own.numel()].view(own.shape) for key, at, own in spans]


def _copy_cached_rows(given: dict[str, Tensor], tables: list[Tensor], geometry: Geometry) -> None:
    """Copy the rows of a saved FBGEMM cache into `tables`. Its `state_dict()` does not flush."""
    cached_rows, values = given["lxu_cache_state"].flatten(), given["lxu_cache_weights"]
    firsts = zip(geometry.feature_tables, given["cache_hash_size_cumsum"].tolist(), strict=False)
    for number, first in dict(firsts).items():
        table = tables[number]
        if first >= 0:
            chosen = (cached_rows >= first) & (cached_rows < first + len(table))
            rows = (cached_rows[chosen] - first).to(table.device)
            table[rows] = values[chosen, : table.shape[1]].to(table)


@cache
def _fbgemm_version() -> str:
    """Return the installed FBGEMM's version without importing it, or "" if there is none."""
    for distribution in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""
