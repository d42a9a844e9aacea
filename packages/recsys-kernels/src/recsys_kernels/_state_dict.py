"""State dicts with FBGEMM's keys, so that either module loads the other's."""

import math
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys_kernels._geometry import Geometry, Location

_MEMORIES = ("dev", "host", "uvm")
# FBGEMM's number for a table on the CPU, and the memory of each number. The others are `Location`s.
_ON_CPU = 3
_MEMORY_OF = ("dev", "uvm", "uvm", "host")
# What FBGEMM saves of its cache. The lines may be newer than their tables.
_CACHE_KEYS = (
    *("lxu_cache_weights", "lxu_cache_state", "lxu_state", "lxu_cache_locking_counter"),
    *("cache_hash_size_cumsum", "cache_index_table_map", "cache_miss_counter"),
)
_CACHE_STATS = 6
# FBGEMM 1.6 alone saves its streaming buffers, and a strict load there asks for them.
_STREAMING_BUFFERS = {
    "res_indices": ((0,), torch.int64),
    "res_weights": ((0, 0), torch.float32),
    "res_identities": ((0, 1), torch.int64),
    "res_runtime_meta": ((0, 1), torch.int64),
    "res_count": ((1,), torch.int32),
    "res_copy_done": ((1,), torch.int32),
}
# These say which tables a state dict is for. FBGEMM would load one of another shape and misread it.
_SHAPE_KEYS = ("rows_per_table", "feature_dims", "hash_size_cumsum")


class Flat(NamedTuple):
    """The weights of all tables, or one of their states."""

    kind: str  # "row" or "element"
    on_device: Tensor
    on_host: Tensor | None

    def starts(self, geometry: Geometry) -> tuple[int, ...]:
        return geometry.first_rows if self.kind == "row" else geometry.first_elements

    def split(self, geometry: Geometry) -> list[Tensor]:
        """A view of each table."""
        views = []
        tables = self.starts(geometry), geometry.rows, geometry.dims, geometry.locations
        for start, rows, dim, location in zip(*tables, strict=False):
            flat = self.on_host if location and self.on_host is not None else self.on_device
            shape = (rows,) if self.kind == "row" else (rows, dim)
            views.append(flat.detach()[start : start + math.prod(shape)].view(shape))
        return views


def cache_counters(record_cache_metrics: Any, gather_uvm_cache_stats: Any) -> tuple[str, ...]:
    """The counters that FBGEMM saves under these options, even with no cache to count."""
    misses = getattr(record_cache_metrics, "record_tablewise_cache_miss", False)
    names = ("uvm_cache_stats", "local_uvm_cache_stats") if gather_uvm_cache_stats else ()
    return (*names, "table_wise_cache_miss") if misses else names


def to_fbgemm(
    geometry: Geometry,
    flats: dict[str, Flat],
    counters: tuple[str, ...],
    device: torch.device,
) -> dict[str, Tensor]:
    """FBGEMM's entries, but for those of a cache."""

    def per_feature(values: tuple[int, ...]) -> list[int]:
        return [values[table] for table in geometry.feature_tables]

    def vector(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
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
    own = _ON_CPU if device.type == "cpu" else Location.DEVICE
    for name, flat in flats.items():
        in_use = {_MEMORY_OF[own]: flat.on_device, "uvm": flat.on_host}
        placements = tuple(_placement(name, flat, where, own) for where in geometry.locations)
        entries[f"{name}_offsets"] = vector(per_feature(flat.starts(geometry)))
        entries[f"{name}_placements"] = vector(per_feature(placements), torch.int32)
        for memory in _MEMORIES:
            values = in_use.get(memory)
            values = flat.on_device.new_empty(0) if values is None else values
            entries[f"{name}_{memory}"] = values.detach()
    if _installed_fbgemm().startswith("1.6."):
        for name, (shape, dtype) in _STREAMING_BUFFERS.items():
            entries[name] = torch.zeros(shape, dtype=dtype, device=device)
    return entries


def _placement(name: str, flat: Flat, location: Location, on_device: int) -> int:
    if not location or flat.on_host is None:
        return on_device
    return location if name == "weights" else Location.HOST  # FBGEMM caches no state.


def from_fbgemm(
    given: dict[str, Any], own: dict[str, Tensor], geometry: Geometry, flats: dict[str, Flat]
) -> dict[str, Any]:
    """`given`, with what is left to load of `flats` under their names, and no other entry of `own`.

    Raises ValueError if it is for other tables. It may come from either kind of device. Where it
    or this module has tables in host memory, they are copied here, one by one.
    """
    for key in _SHAPE_KEYS:
        if key in given and not (given[key].is_meta or own[key].is_meta):
            theirs, ours = given[key].tolist(), own[key].tolist()
            if theirs != ours:
                raise ValueError(f"{key} is {theirs} in the checkpoint, and {ours} in this module")
    known = {*own, *_STREAMING_BUFFERS, *_CACHE_KEYS}
    result = {k: v for k, v in given.items() if k not in known}
    copies: list[tuple[Tensor, Tensor]] = []
    for name, flat in flats.items():
        parts = {m: given[key] for m in _MEMORIES if (key := f"{name}_{m}") in given}
        filled = {memory: part for memory, part in parts.items() if part.numel()}
        if filled and ("uvm" in filled or flat.on_host is not None):
            copies += zip(flat.split(geometry), _tables(given, name, flat, geometry), strict=True)
            result[name] = flat.on_device
        elif parts:
            result[name] = next(iter((filled or parts).values()))
    for table, values in copies:
        table.copy_(values)
    if copies and "lxu_cache_state" in given:
        _copy_cached_lines(given, flats["weights"].split(geometry), geometry)
    return result


def _tables(given: dict[str, Any], name: str, flat: Flat, geometry: Geometry) -> list[Tensor]:
    """Views of a checkpoint's tables, wherever it has placed them."""
    if not {f"{name}_offsets", f"{name}_placements"} <= given.keys():
        raise ValueError(f"{name}_offsets or {name}_placements is missing")
    places = zip(
        given[f"{name}_placements"].tolist(), given[f"{name}_offsets"].tolist(), strict=True
    )
    by_table = dict(zip(geometry.feature_tables, places, strict=True))
    sizes, spans = dict.fromkeys(_MEMORIES, 0), []
    for table, own in enumerate(flat.split(geometry)):
        placement, start = by_table[table]
        sizes[_MEMORY_OF[placement]] += own.numel()
        spans.append((f"{name}_{_MEMORY_OF[placement]}", start, own))
    for memory, size in sizes.items():
        if (found := len(given.get(f"{name}_{memory}", ()))) != size:
            raise ValueError(f"{name}_{memory} has {found} elements, where its tables have {size}")
    return [given[key].detach()[at : at + own.numel()].view(own.shape) for key, at, own in spans]


def _copy_cached_lines(given: dict[str, Any], tables: list[Tensor], geometry: Geometry) -> None:
    """FBGEMM's own `state_dict()` does not write its cache back."""
    held, lines = given["lxu_cache_state"].flatten(), given["lxu_cache_weights"]
    firsts = zip(geometry.feature_tables, given["cache_hash_size_cumsum"].tolist(), strict=False)
    for number, first in dict(firsts).items():
        table = tables[number]
        if first >= 0:
            chosen = (held >= first) & (held < first + len(table))
            rows = (held[chosen] - first).to(table.device)
            table[rows] = lines[chosen, : table.shape[1]].to(table)


@cache
def _installed_fbgemm() -> str:
    for distribution in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""
