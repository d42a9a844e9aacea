"""State dicts with FBGEMM's keys, so that either module loads the other's."""

from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from recsys_kernels._geometry import Geometry

_MEMORIES = ("dev", "host", "uvm")
# FBGEMM's numbers for the two places that a table can be in.
_PLACEMENTS = {"dev": 0, "host": 3}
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


def cache_counters(record_cache_metrics: Any, gather_uvm_cache_stats: Any) -> tuple[str, ...]:
    """The counters that FBGEMM saves under these options, even with no cache to count."""
    misses = getattr(record_cache_metrics, "record_tablewise_cache_miss", False)
    names = ("uvm_cache_stats", "local_uvm_cache_stats") if gather_uvm_cache_stats else ()
    return (*names, "table_wise_cache_miss") if misses else names


def to_fbgemm(
    geometry: Geometry,
    flats: dict[str, tuple[Tensor, str]],
    counters: tuple[str, ...],
    device: torch.device,
) -> dict[str, Tensor]:
    """FBGEMM's entries for flat tensors, each given with its kind: "row" or "element"."""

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
        "lxu_cache_weights": vector([], torch.float32).view(0, 0),
    }
    for name in counters:
        size = len(geometry.feature_tables) if name == "table_wise_cache_miss" else _CACHE_STATS
        entries[name] = vector([0] * size)
    home = "host" if device.type == "cpu" else "dev"
    for name, (flat, kind) in flats.items():
        starts = geometry.first_rows if kind == "row" else geometry.first_elements
        entries[f"{name}_offsets"] = vector(per_feature(starts))
        placements = [_PLACEMENTS[home]] * len(geometry.feature_tables)
        entries[f"{name}_placements"] = vector(placements, torch.int32)
        for memory in _MEMORIES:
            entries[f"{name}_{memory}"] = flat if memory == home else flat.new_empty(0)
    if _installed_fbgemm().startswith("1.6."):
        for name, (shape, dtype) in _STREAMING_BUFFERS.items():
            entries[name] = torch.zeros(shape, dtype=dtype, device=device)
    return entries


def from_fbgemm(given: dict[str, Any], own: dict[str, Tensor], names: list[str]) -> dict[str, Any]:
    """`given`, with the flat tensors under their plain `names` and no other entry of `own`.

    Raises ValueError if it is for other tables. It may come from either kind of device.
    """
    for key in _SHAPE_KEYS:
        if key in given and not (given[key].is_meta or own[key].is_meta):
            theirs, ours = given[key].tolist(), own[key].tolist()
            if theirs != ours:
                raise ValueError(f"{key} is {theirs} in the checkpoint, and {ours} in this module")
    result = {k: v for k, v in given.items() if k not in own and k not in _STREAMING_BUFFERS}
    for name in names:
        parts = [given[key] for memory in _MEMORIES if (key := f"{name}_{memory}") in given]
        filled = [part for part in parts if part.numel()]
        if len(filled) > 1:
            raise ValueError(f"the checkpoint spreads {name} over several kinds of memory")
        if parts:
            result[name] = (filled or parts)[0]
    return result


@cache
def _installed_fbgemm() -> str:
    for distribution in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""
