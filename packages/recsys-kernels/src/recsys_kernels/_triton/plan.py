"""A module's geometry in the form that kernels read. It is made once, and never changes.

Every row has a key, and sorting the ids' keys brings a row's lookups together. With one width the
key is the row's number among all rows. With several, tables are ordered by width class, so that
each class is one stretch of the sorted keys, and each starts on a page, so that a key's page says
where its table lies.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import triton.language as tl
from torch import Tensor

from recsys_kernels._geometry import Geometry
from recsys_kernels._options import Options
from recsys_kernels._triton import tiles

_PAGES = 4096
# A feature's record, in int64 fields.
RECORD = tl.constexpr(8)
FEATURE, ROWS, DIM, FIRST_ELEMENT, FIRST_KEY, COLUMN, FIRST_BIN, FIRST_SUM = map(
    tl.constexpr, range(8)
)
# Bins are padded so that a bag's counts start on a 32-byte sector.
BIN_ALIGN = tl.constexpr(8)


@dataclass(frozen=True)
class Pass:
    """Width classes that one backward launch covers."""

    widths: tuple[int, ...]
    first_keys: Tensor  # Of each class, then the key past the last.
    elements: int  # Of one program's tile.
    warps: int


@dataclass(frozen=True)
class GatherPlan:
    """The features whose ids are looked up one by one, and sorted in backward."""

    records: Tensor
    features: int
    widths: tuple[int, ...]  # Forward tiles. A wider row takes several of the widest.
    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class HistogramPlan:
    """The features whose ids are counted. Those of one table are neighbours."""

    records: Tensor
    features: int
    first_features: Tensor  # Of each table, then the number of features.
    tables: int
    most_rows: int
    widest: int
    bins: int  # Of all features.
    elements: int  # Of all features' tables.


@dataclass(frozen=True)
class Route:
    gather: GatherPlan | None
    histogram: HistogramPlan | None


@dataclass(frozen=True)
class Plan:
    style: tiles.Style
    key_dtype: torch.dtype
    no_key: int  # For an id that reads no row. It sorts last.
    pages: Tensor | None  # For each page: element and row of key 0, width, padding.
    page_shift: int
    widest: int
    routes: tuple[Route, ...]  # By histogram tier.
    starts_early: bool


def make_plan(geometry: Geometry, options: Options, device: torch.device) -> Plan:
    first_keys, no_key, pages, page_shift = _assign_keys(geometry)
    key_dtype = torch.int32 if no_key < 2**31 else torch.int64
    length_bins = BIN_ALIGN.value if options.pooling == "mean" else 0
    planner = _Planner(geometry, device, first_keys, no_key, key_dtype, length_bins)
    row_limits = [0, *(rows for _, rows in tiles.HISTOGRAM_TIERS)]
    style = tiles.shared_style(
        dim=geometry.shared_dim or 0,
        align=math.gcd(4, *geometry.dims),
        mean=options.pooling == "mean",
        momentum1=options.optimizer.momentum1 or "",
        momentum2=options.optimizer.momentum2 or "",
        limits_norm=options.limits_norm,
        stochastic_rounding=options.stochastic_rounding,
    )
    return Plan(
        style=style,
        key_dtype=key_dtype,
        no_key=no_key,
        pages=planner.upload(pages) if geometry.shared_dim is None else None,
        page_shift=page_shift,
        widest=max(geometry.dims),
        routes=tuple(map(planner.route, row_limits)),
        starts_early=can_start_early(device),
    )


def can_start_early(device: torch.device) -> bool:
    """From Hopper on, a kernel may start while the one before it runs, and wait for it inside.
    That hides the gaps between launches, which are a seventh of a small batch's forward."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def _assign_keys(geometry: Geometry) -> tuple[list[int], int, list[list[int]], int]:
    *first_rows, total_rows = geometry.first_rows
    if geometry.shared_dim is not None:
        return first_rows, total_rows, [], 0
    shift = (total_rows // _PAGES).bit_length()
    first_keys = [0] * len(first_rows)
    pages: list[list[int]] = []
    for table in sorted(range(len(first_rows)), key=geometry.dims.__getitem__):
        key, dim = len(pages) << shift, geometry.dims[table]
        first_keys[table] = key
        page = [geometry.first_elements[table] - key * dim, first_rows[table] - key, dim, 0]
        pages += [page] * max(1, tiles.ceil_div(geometry.rows[table], 1 << shift))
    return first_keys, len(pages) << shift, pages, shift


@dataclass(frozen=True)
class _Planner:
    geometry: Geometry
    device: torch.device
    first_keys: list[int]
    no_key: int
    key_dtype: torch.dtype
    length_bins: int  # Room after a feature's counts for its bags' lengths, which a mean needs.

    def upload(self, values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def route(self, most_counted_rows: int) -> Route:
        gathered: list[int] = []
        counted: list[int] = []
        for feature, table in enumerate(self.geometry.feature_tables):
            small = 0 < self.geometry.rows[table] <= most_counted_rows
            (counted if small else gathered).append(feature)
        return Route(
            self._gather(gathered) if gathered else None,
            self._histogram(counted) if counted else None,
        )

    def _record(self, feature: int, first_bin: int = 0, first_sum: int = 0) -> list[int]:
        geometry, table = self.geometry, self.geometry.feature_tables[feature]
        shape = geometry.rows[table], geometry.dims[table]
        place = geometry.first_elements[table], self.first_keys[table]
        return [feature, *shape, *place, geometry.first_columns[feature], first_bin, first_sum]

    def _gather(self, features: list[int]) -> GatherPlan:
        widths = sorted({tiles.width_class(self.geometry.feature_dims[f]) for f in features})
        passes = tuple(
            self._pass(tuple(members), warps)
            for warps, members in groupby(
                widths, lambda w: tiles.ceil_div(w, tiles.WIDEST_ROW_PER_WARP)
            )
        )
        return GatherPlan(
            records=self.upload([self._record(feature) for feature in features]),
            features=len(features),
            widths=tuple(sorted({min(width, tiles.WARP_ELEMENTS) for width in widths})),
            passes=passes,
        )

    def _pass(self, widths: tuple[int, ...], warps: int) -> Pass:
        def first_key(width: int) -> int:
            classes = map(tiles.width_class, self.geometry.dims)
            keys = [k for k, c in zip(self.first_keys, classes, strict=True) if c >= width]
            return min(keys, default=self.no_key)

        bounds = self.upload([*map(first_key, widths), first_key(widths[-1] + 1)], self.key_dtype)
        return Pass(widths, bounds, max(widths[-1], tiles.WARP_ELEMENTS), warps)

    def _histogram(self, features: list[int]) -> HistogramPlan:
        geometry = self.geometry
        features = sorted(features, key=geometry.feature_tables.__getitem__)
        tables = [geometry.feature_tables[feature] for feature in features]
        rows = [geometry.rows[table] for table in tables]
        dims = [geometry.dims[table] for table in tables]
        *first_bins, bins = _starts(_padded(count) + self.length_bins for count in rows)
        *first_sums, elements = _starts(map(int.__mul__, rows, dims))
        first_features = _starts(len(list(sharers)) for _, sharers in groupby(tables))
        return HistogramPlan(
            records=self.upload(list(map(self._record, features, first_bins, first_sums))),
            features=len(features),
            first_features=self.upload(first_features),
            tables=len(first_features) - 1,
            most_rows=max(rows),
            widest=max(dims),
            bins=bins,
            elements=elements,
        )


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, initial=0))


def _padded(rows: int) -> int:
    return tiles.ceil_div(rows, BIN_ALIGN.value) * BIN_ALIGN.value
