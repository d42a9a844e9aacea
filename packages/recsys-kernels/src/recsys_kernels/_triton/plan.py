"""A module's geometry in the form that kernels read. It is made once, and never changes.

Every row has a key, and sorting the ids' keys brings a row's lookups together. If all tables have
one width and are on the device, the key is the row's number among all rows.

Otherwise keys are like virtual addresses: they are cut into equal pages, each table starts on a new
page, and a page table says where a key's row lies. Tables are then ordered by width, so that each
width class is one range of the sorted keys.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from recsys_kernels._geometry import Geometry
from recsys_kernels._options import Options
from recsys_kernels._triton import tiles
from recsys_kernels._triton.records import FEATURE, ROWS, Record

_PAGES = 4096
# An address has its memory's number from this bit up. See `addresses.py`.
MEMORY_SHIFT = tl.constexpr(56)
# Bins are padded so that a bag's counts start on a 32-byte sector.
BIN_ALIGN = tl.constexpr(8)


class Page(NamedTuple):
    """An entry of the page table, in int64s."""

    element_base: int  # The row of a key starts at element `element_base + key * dim`,
    row_base: int  # and is number `row_base + key` among all rows.
    dim: int
    table: int


@dataclass(frozen=True)
class PoolPass:
    """The width classes that one launch of the forward covers."""

    widths: tuple[int, ...]
    strips: Tensor  # Records: a wide feature has one for each strip of its columns.
    has_later_strips: bool
    registers: int | None
    joins: bool  # It may overlap the previous pass.
    leads: bool  # The next pass may overlap it.


@dataclass(frozen=True)
class ReducePass:
    """The width classes that one launch of the backward covers."""

    widths: tuple[int, ...]
    widths_on_device: Tensor
    first_keys: Tensor  # Of each class, then the key past the last.
    elements: int  # Of one program's tile.
    warps: int


@dataclass(frozen=True)
class GatherPlan:
    """The features whose ids are looked up one by one, and sorted in backward."""

    records: Tensor
    features: int
    pool_passes: tuple[PoolPass, ...]
    reduce_passes: tuple[ReducePass, ...]


@dataclass(frozen=True)
class HistogramPlan:
    """The features whose ids are counted. Features that share a table are adjacent."""

    records: Tensor
    features: int
    first_features: Tensor  # Of each table, then the number of features.
    tables: int
    most_rows: int
    widest: int
    columns: int  # Of all features.
    bins: int  # Of all features.
    elements: int  # Of all features' tables.


@dataclass(frozen=True)
class Route:
    """Which features of a batch are gathered, and which are counted."""

    gather: GatherPlan | None
    histogram: HistogramPlan | None


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a module's launchers need to know besides the batch and the tables' values."""

    traits: tiles.Traits
    key_dtype: torch.dtype
    output_dtype: torch.dtype
    first_keys: list[int]  # Of each table.
    no_key: int  # The key of an id that reads no row. It sorts last.
    page_table: Tensor | None  # None where a key is a row's number.
    page_shift: int  # A key's page is `key >> page_shift`.
    widest: int  # The width of the widest table.
    share_shift: int  # `Geometry.share_shift`
    routes: tuple[Route, ...]  # Indexed by the number of histogram tiers that a batch reaches.
    may_count: bool  # Some route has a histogram.
    all_features: GatherPlan  # Every feature in order, as a batch that reaches no tier takes them.
    pdl: bool  # See `supports_pdl`.


def make_plan(geometry: Geometry, options: Options, device: torch.device) -> Plan:
    """Lay out a module's tables and features, and upload the records to `device`."""
    keys = _assign_keys(geometry)
    key_dtype = torch.int32 if keys.no_key < 2**31 else torch.int64
    length_bins = BIN_ALIGN.value if options.pooling == "mean" else 0
    all_16_bit = options.weights_dtype.itemsize == options.output_dtype.itemsize == 2
    align = math.gcd(8 if all_16_bit else 4, *geometry.dims)
    planner = _Planner(
        geometry, device, keys.first_keys, keys.no_key, key_dtype, length_bins, align
    )
    all_features = planner.gather(range(len(geometry.feature_tables)))
    counting_routes = [planner.route(tier.rows) for tier in tiles.HISTOGRAM_TIERS]
    traits = tiles.shared_traits(
        dim=geometry.shared_dim or 0,
        align=align,
        pooled=options.pooling != "none",
        mean=options.pooling == "mean",
        momentum1=options.optimizer.momentum1 or "",
        momentum2=options.optimizer.momentum2 or "",
        limits_norm=options.limits_norm,
        stochastic_rounding=options.stochastic_rounding,
        on_host=bool(geometry.host_locations),
    )
    return Plan(
        traits=traits,
        key_dtype=key_dtype,
        output_dtype=options.output_dtype,
        first_keys=keys.first_keys,
        no_key=keys.no_key,
        page_table=planner.upload(keys.pages) if keys.pages else None,
        page_shift=keys.page_shift,
        widest=max(geometry.dims),
        share_shift=geometry.share_shift,
        routes=(Route(all_features, None), *counting_routes),
        may_count=traits.pooled and any(route.histogram for route in counting_routes),
        all_features=all_features,
        pdl=supports_pdl(device),
    )


def supports_pdl(device: torch.device) -> bool:
    """Return whether the device has programmatic dependent launch, as Hopper and later cards do.

    A kernel may then start while the previous one runs, and wait for it inside. That hides the
    gaps between launches, which are a seventh of a small batch's forward.
    """
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


class _KeyLayout(NamedTuple):
    first_keys: list[int]  # Of each table.
    no_key: int
    pages: list[Page]
    page_shift: int


def _assign_keys(geometry: Geometry) -> _KeyLayout:
    *first_rows, total_rows = geometry.first_rows
    if geometry.shared_dim is not None and not geometry.host_locations:
        return _KeyLayout(first_rows, total_rows, [], 0)
    shift = (total_rows // _PAGES).bit_length()
    first_keys = [0] * len(first_rows)
    pages: list[Page] = []
    for table in sorted(range(len(first_rows)), key=geometry.dims.__getitem__):
        key, dim = len(pages) << shift, geometry.dims[table]
        first_keys[table] = key
        page = Page(
            _table_address(geometry, table) - key * dim, first_rows[table] - key, dim, table
        )
        pages += [page] * max(1, tiles.ceil_div(geometry.rows[table], 1 << shift))
    return _KeyLayout(first_keys, len(pages) << shift, pages, shift)


def _table_address(geometry: Geometry, table: int) -> int:
    return geometry.first_elements[table] + (geometry.locations[table] << MEMORY_SHIFT.value)


@dataclass(frozen=True)
class _Planner:
    """Builds the plans for sets of a module's features."""

    geometry: Geometry
    device: torch.device
    first_keys: list[int]
    no_key: int
    key_dtype: torch.dtype
    length_bins: int  # Extra bins after a feature's counts for its bags' lengths, under a mean.
    align: int

    def upload(self, values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def route(self, most_counted_rows: int) -> Route:
        gathered: list[int] = []
        counted: list[int] = []
        for feature, table in enumerate(self.geometry.feature_tables):
            small = 0 < self.geometry.rows[table] <= most_counted_rows
            (counted if small and not self.geometry.locations[table] else gathered).append(feature)
        return Route(
            self.gather(gathered) if gathered else None,
            self._histogram(counted) if counted else None,
        )

    def _record(self, feature: int, first_bin: int = 0, first_sum: int = 0) -> Record:
        geometry, table = self.geometry, self.geometry.feature_tables[feature]
        return Record(
            feature=feature,
            rows=geometry.rows[table],
            dim=geometry.dims[table],
            first_element=_table_address(geometry, table),
            first_key=self.first_keys[table],
            column=geometry.first_columns[feature],
            first_bin=first_bin,
            first_sum=first_sum,
        )

    def gather(self, features: Sequence[int]) -> GatherPlan:
        widths = sorted({tiles.width_class(self.geometry.feature_dims[f]) for f in features})
        passes = tuple(
            self._reduce_pass(tuple(members), warps)
            for warps, members in groupby(
                widths, lambda w: tiles.ceil_div(w, tiles.WIDEST_ROW_PER_WARP)
            )
        )
        records = self.upload([self._record(feature) for feature in features])
        return GatherPlan(records, len(features), self._pool_passes(features, widths), passes)

    def _pool_passes(self, features: Sequence[int], classes: list[int]) -> tuple[PoolPass, ...]:
        """Group width classes into launches. Very narrow tiles get one of their own, because the
        registers that they need would slow the others."""
        widths = sorted({min(width, tiles.WARP_ELEMENTS) for width in classes})
        strips = [
            self._record(feature)._replace(strip=column)
            for feature in features
            for column in range(0, self.geometry.feature_dims[feature], tiles.WARP_ELEMENTS)
        ]
        if len(widths) > 1:
            # A narrow tile takes many bags and runs long, so wide ones should end the grid.
            strips.sort(key=lambda record: record.strip > 0)
        pool_passes: list[PoolPass] = []
        traits = self.align, bool(self.geometry.host_locations)
        for registers, group in groupby(widths, lambda w: tiles.forward_registers(w, *traits)):
            members, narrower = tuple(group), pool_passes[-1].widths[-1] if pool_passes else 0
            own_strips = [
                record
                for record in strips
                if narrower < min(record.dim - record.strip, tiles.WARP_ELEMENTS) <= members[-1]
            ]
            later = any(record.strip for record in own_strips)
            overlap = bool(pool_passes), members[-1] < widths[-1]
            pool_passes.append(
                PoolPass(members, self.upload(own_strips), later, registers, *overlap)
            )
        return tuple(pool_passes)

    def _reduce_pass(self, widths: tuple[int, ...], warps: int) -> ReducePass:
        def first_key(width: int) -> int:
            classes = map(tiles.width_class, self.geometry.dims)
            keys = [k for k, c in zip(self.first_keys, classes, strict=True) if c >= width]
            return min(keys, default=self.no_key)

        bounds = self.upload([*map(first_key, widths), first_key(widths[-1] + 1)], self.key_dtype)
        elements = max(widths[-1], tiles.WARP_ELEMENTS)
        return ReducePass(widths, self.upload(widths, torch.int32), bounds, elements, warps)

    def _histogram(self, features: list[int]) -> HistogramPlan:
        geometry = self.geometry
        features = sorted(features, key=geometry.feature_tables.__getitem__)
        tables = [geometry.feature_tables[feature] for feature in features]
        rows = [geometry.rows[table] for table in tables]
        dims = [geometry.dims[table] for table in tables]
        *first_bins, bins = _starts(_padded(count) + self.length_bins for count in rows)
        *first_sums, elements = _starts(map(int.__mul__, rows, dims))
        first_features = _starts(len(list(sharing)) for _, sharing in groupby(tables))
        return HistogramPlan(
            records=self.upload(list(map(self._record, features, first_bins, first_sums))),
            features=len(features),
            first_features=self.upload(first_features),
            tables=len(first_features) - 1,
            most_rows=max(rows),
            widest=max(dims),
            columns=sum(dims),
            bins=bins,
            elements=elements,
        )


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, initial=0))


def _padded(rows: int) -> int:
    return tiles.ceil_div(rows, BIN_ALIGN.value) * BIN_ALIGN.value


class FrozenTables:
    """Keeps a backward away from frozen tables, by changing what its kernels are given.

    A frozen table's ids get `no_key`, as padding does, and its histogram records get zero rows.
    """

    def __init__(self, plan: Plan, geometry: Geometry, tables: frozenset[int]) -> None:
        records = [Record(*fields) for fields in plan.all_features.records.tolist()]
        is_frozen = [table in tables for table in geometry.feature_tables]
        spans = {(r.first_key, r.first_key + r.rows) for r in records if is_frozen[r.feature]}
        edges = sorted(edge for span in spans for edge in span)
        device = plan.all_features.records.device
        self._edges = torch.tensor(edges, dtype=plan.key_dtype, device=device)
        self._no_key = plan.no_key
        by_feature = torch.tensor(is_frozen, device=device)
        self._histograms = {
            id(route): _without_rows(route.histogram, by_feature)
            for route in plan.routes
            if route.histogram
        }

    def keys(self, keys: Tensor) -> Tensor:
        """Return `keys` with `no_key` in place of those in frozen tables."""
        # A key is in a frozen table if it is past an odd number of those tables' edges.
        edges_passed = torch.bucketize(keys, self._edges, right=True, out_int32=True)
        return keys.masked_fill((edges_passed & 1).bool(), self._no_key)

    def histogram(self, route: Route) -> HistogramPlan:
        """Return the route's histogram plan, in which frozen tables have no rows."""
        return self._histograms[id(route)]


def _without_rows(histogram: HistogramPlan, is_frozen: Tensor) -> HistogramPlan:
    records = histogram.records.clone()
    records[:, ROWS.value].masked_fill_(is_frozen[records[:, FEATURE.value]], 0)
    return replace(histogram, records=records)
