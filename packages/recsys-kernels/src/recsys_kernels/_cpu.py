"""The backend for tables on the CPU, written in PyTorch operations.

It views adjacent tables of one width as one matrix, a *block*. A key is a row's index among the
rows of all tables, or -1 for an id that reads no row.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from recsys_kernels import _cpu_maps
from recsys_kernels._backend import (
    BAD_IDS,
    COUNTS,
    DISTINCT_ROWS,
    IDS,
    SCALARS,
    SCALE,
    Gradient,
    Saved,
    Storage,
)
from recsys_kernels._batch import Shape, variable_layout
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._optimizers import Hyper, StateKind, limit_norm, on_torch
from recsys_kernels._options import Options, Rates

_CPU = torch.device("cpu")
# A sequential float32 sum of more rows than this loses too many digits.
_LONGEST_FLOAT32_RUN = 4096


class _Block(NamedTuple):
    """Adjacent tables of one width, which form one matrix."""

    dim: int
    rows: slice  # Among the rows of all tables.
    elements: slice  # In the flat weights.
    features: list[int]  # The features that read these tables.

    def view(self, flat: Tensor, kind: StateKind = "element") -> Tensor:
        """Return this block's part of the flat weights or of an optimizer state, as a matrix."""
        flat = flat.detach()
        return flat[self.rows, None] if kind == "row" else flat[self.elements].view(-1, self.dim)


class _Lookups(NamedTuple):
    """The ids of one block that read a row, in bag order."""

    positions: Tensor  # For each id, its index in the batch.
    rows: Tensor  # For each id, its row within the block.
    bags: Tensor  # For each id, its bag within the block.
    scales: Tensor | None  # For each id, its per-sample weight times its share of a mean.
    outputs: Tensor  # For each bag, the index in the flat output at which it starts.


class CpuBackend:
    """The `Backend` for the CPU. That protocol documents the public methods."""

    def __init__(self, geometry: Geometry, options: Options) -> None:
        self._geometry = geometry
        self._options = options
        tables = geometry.feature_tables
        # Indexed by segment: 0 is the ids before the first bag, and f + 1 the ids of feature f.
        self._limits = torch.tensor([0, *(geometry.rows[t] for t in tables)], device=_CPU)
        self._bases = torch.tensor([0, *(geometry.first_rows[t] for t in tables)], device=_CPU)
        self._columns = torch.tensor(geometry.first_columns[:-1], device=_CPU)
        self._blocks = _blocks_of(geometry)
        self.reducer = CpuReducer(geometry, options, self._blocks)
        self._frozen_rows: list[tuple[int, ...]] = []

    def freeze(self, tables: frozenset[int]) -> None:
        self._frozen_rows = [self._geometry.first_rows[table : table + 2] for table in tables]

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        saved = Saved(
            scalars=torch.empty(SCALARS, dtype=torch.float32, device=_CPU),
            keys=torch.empty(shape.ids, dtype=torch.int64, device=_CPU),
            offsets=torch.empty(shape.bags + 1, dtype=torch.int64, device=_CPU),
        )
        return torch.empty(shape.output, dtype=self._options.output_dtype, device=_CPU), saved

    def forward(
        self,
        storage: Storage,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        rates: Tensor,
        faults: Tensor,
        training: bool,
    ) -> tuple[Tensor, Saved]:
        output, saved = self.allocate(shape, per_sample_weights is not None, training)
        self.advance_step(storage.step, rates, saved.scalars)
        bad_bags = _repair_offsets(offsets, shape.ids, saved.offsets)
        _, bad_ids = self._find_keys(shape, indices, saved.offsets, saved.keys)
        faults.fill_(bad_bags + int(bad_ids.sum()))

        output.zero_()
        for block, lookups in self._lookups_by_block(shape, saved, per_sample_weights):
            table, rows = block.view(storage.weights), lookups.rows
            if table.dtype != torch.float32:
                distinct, rows = rows.unique(return_inverse=True)
                table = table[distinct].float()
            lengths = torch.bincount(lookups.bags, minlength=len(lookups.outputs))
            pooled = _sum_runs(table, rows, lengths, lookups.scales)
            _rows_of(output, block.dim)[lookups.outputs] = pooled.to(output.dtype)
        return output, saved

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        count, given = max(int(step.add_(1)), 1), Rates(*rates[: len(Rates._fields)].tolist())
        unbias = [1 / (1 - beta**count) for beta in (given.beta1, given.beta2)]
        # Through `.data`, since autograd may have saved it for a second backward.
        scalars.data[: len(given) + 2] = rates.new_tensor([*given, *unbias])

    def weight_gradient(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        wanted: Tensor | None,
    ) -> Tensor:
        result = torch.zeros(shape.ids, dtype=torch.float32, device=_CPU)
        for block, lookups in self._lookups_by_block(shape, saved, None):
            rows = block.view(storage.weights)[lookups.rows].float()
            grads = _rows_of(grad.contiguous(), block.dim)[lookups.outputs[lookups.bags]]
            dots = (rows * grads.float()).sum(1)
            result[lookups.positions] = dots if lookups.scales is None else dots * lookups.scales
        if wanted is not None:
            unwanted = torch.cat([wanted.new_zeros(1), wanted]) == 0
            ids_per_segment = self._ids_per_segment(shape, saved.offsets)
            result.masked_fill_(unwanted.repeat_interleave(ids_per_segment), 0)
        return result

    def update(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        per_sample_weights: Tensor | None,
    ) -> None:
        saved, grad = self._without_frozen(saved), grad.contiguous()
        for block, lookups in self._lookups_by_block(shape, saved, per_sample_weights):
            rows, order = lookups.rows.sort(stable=True)
            rows, lengths = rows.unique_consecutive(return_counts=True)
            bag_grads = _rows_of(grad, block.dim).index_select(0, lookups.outputs).float()
            scales = None if lookups.scales is None else lookups.scales[order]
            summed = _sum_runs(bag_grads, lookups.bags[order], lengths, scales)
            _update_rows(self._options, storage, saved.scalars, block, rows, summed)

    def gradient(
        self, shape: Shape, saved: Saved, grad: Tensor, per_sample_weights: Tensor | None
    ) -> list[Gradient]:
        saved = self._without_frozen(saved)
        has_weights = per_sample_weights is not None or self._options.pooling == "mean"
        sources = torch.zeros_like(saved.keys)
        weights = saved.scalars.new_ones(shape.ids) if has_weights else None
        for _, lookups in self._lookups_by_block(shape, saved, per_sample_weights):
            sources[lookups.positions] = lookups.outputs[lookups.bags]
            if weights is not None and lookups.scales is not None:
                weights[lookups.positions] = lookups.scales
        return [Gradient(saved.keys, sources, grad, weights)]

    def find_rows(
        self, maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool
    ) -> None:
        _cpu_maps.look_up(maps, batch, rows, counts_unknown)

    def assign_rows(
        self, storage: Storage, maps: MapTensors, batch: RawBatch, rows: Tensor, pins: Pins, _: bool
    ) -> None:
        _cpu_maps.assign(maps, batch, rows, pins, storage, self._geometry)

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        repaired = torch.empty(shape.bags + 1, dtype=torch.int64, device=_CPU)
        _repair_offsets(offsets, shape.ids, repaired)
        keys = torch.empty(shape.ids, dtype=torch.int64, device=_CPU)
        segments, bad = self._find_keys(shape, indices, repaired, keys)
        features = len(self._columns)
        counts = torch.zeros(features, COUNTS, dtype=torch.int64, device=_CPU)
        counts[:, IDS] = segments[indices != -1].bincount(minlength=features + 1)[1:]
        counts[:, BAD_IDS] = segments[bad].bincount(minlength=features + 1)[1:]
        first_rows = torch.tensor(self._geometry.first_rows, device=_CPU)
        rows_per_table = torch.searchsorted(keys.unique(), first_rows).diff()
        readers = {table: feature for feature, table in enumerate(self._geometry.feature_tables)}
        counts[[readers[table] for table in range(len(readers))], DISTINCT_ROWS] = rows_per_table
        return counts.flatten().tolist

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """There is nothing to compile."""

    def _without_frozen(self, saved: Saved) -> Saved:
        keys = saved.keys
        for first, stop in self._frozen_rows:
            keys = keys.masked_fill((keys >= first) & (keys < stop), -1)
        return saved._replace(keys=keys)

    def _first_bags(self, shape: Shape) -> list[int]:
        return list(accumulate(shape.bags_per_feature(len(self._columns)), initial=0))

    def _ids_per_segment(self, shape: Shape, repaired: Tensor) -> Tensor:
        """Return the number of ids before the first bag, followed by that of each feature."""
        starts = repaired[self._first_bags(shape)]
        return starts.diff(prepend=starts.new_zeros(1))

    def _find_keys(
        self, shape: Shape, indices: Tensor, repaired: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write each id's key to `keys`. Returns each id's segment, and which are out of range."""
        counts = self._ids_per_segment(shape, repaired)
        segments = torch.repeat_interleave(counts, output_size=shape.ids)
        limits = self._limits.index_select(0, segments)
        bad = (indices < -1) | (indices >= limits)
        torch.add(indices, self._bases.index_select(0, segments), out=keys)
        keys.masked_fill_(bad | (indices == -1), -1)
        bad[: int(counts[0])] = False
        return segments, bad

    def _lookups_by_block(
        self, shape: Shape, saved: Saved, per_sample_weights: Tensor | None
    ) -> Iterator[tuple[_Block, _Lookups]]:
        first_bags, lengths = self._first_bags(shape), saved.offsets.diff()
        first_ids = saved.offsets[first_bags].tolist()
        pooling = self._options.pooling
        if shape.sizes is not None:
            outputs = variable_layout(self._geometry, shape, _CPU).bag_outputs
        else:
            samples = torch.arange(shape.samples, device=_CPU)
            outputs = (self._columns[:, None] + samples * shape.output[-1]).flatten()

        for block in self._blocks:
            positions = _ranges(first_ids, block.features)
            scales = None if per_sample_weights is None else per_sample_weights[positions]
            if pooling == "none":
                bags = torch.arange(len(positions), device=_CPU)
                block_outputs = positions * block.dim
            else:
                members = _ranges(first_bags, block.features)
                bags = torch.repeat_interleave(lengths[members], output_size=len(positions))
                block_outputs = outputs[members]
                if pooling == "mean":
                    shares = lengths[members].float().reciprocal()[bags]
                    scales = shares if scales is None else scales * shares
            keys = saved.keys.index_select(0, positions)
            if not (reads := keys >= 0).all():
                positions, keys, bags = positions[reads], keys[reads], bags[reads]
                scales = None if scales is None else scales[reads]
            if len(keys):
                rows = keys - block.rows.start
                yield block, _Lookups(positions, rows, bags, scales, block_outputs)


class CpuReducer:
    """The `Reducer` for the CPU. That protocol documents the public methods."""

    def __init__(self, geometry: Geometry, options: Options, blocks: list[_Block]) -> None:
        self._geometry, self._options, self._blocks = geometry, options, blocks

    def sort(self, gradient: Gradient) -> Gradient:
        keys, order = gradient.keys.sort(stable=True)
        weights = None if gradient.weights is None else gradient.weights[order]
        return Gradient(keys, gradient.sources[order], gradient.values, weights)

    def rows(self, keys: Tensor) -> Tensor:
        return keys.masked_fill(keys < 0, self._geometry.first_rows[-1])

    def squared_norm(self, gradient: Gradient, scalars: Tensor) -> Tensor:
        squares = (sums.square().sum() for _, _, sums in self._sums(gradient, scalars))
        return sum(squares, scalars.new_zeros(()))

    def update(
        self, storage: Storage, gradient: Gradient, scalars: Tensor, seed: int | None
    ) -> None:
        noise = None if seed is None else torch.Generator().manual_seed(seed)
        # Write through `.data`, which leaves the tensors' versions alone, as the GPU kernels do.
        momentum1, momentum2 = (
            None if state is None else state.data
            for state in (storage.momentum1, storage.momentum2)
        )
        storage = Storage(storage.weights.data, momentum1, momentum2, storage.step)
        for block, keys, sums in self._sums(gradient, scalars):
            rows = keys - block.rows.start
            _update_rows(self._options, storage, scalars, block, rows, sums, noise)

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        dims = rows.new_tensor(self._geometry.dims).repeat_interleave(rows.new_tensor(counts))
        sources, values = dims.cumsum(0) - dims, scalars.new_zeros(int(dims.sum()))
        for block, keys, sums in self._sums(gradient, scalars) if gradient else ():
            _rows_of(values, block.dim)[sources[torch.searchsorted(rows, keys)]] = sums
        return Gradient(rows, sources, values)

    def _sums(self, gradient: Gradient, scalars: Tensor) -> Iterator[tuple[_Block, Tensor, Tensor]]:
        """Yield each block that has a gradient, its distinct keys, and their summed gradients."""
        for block in self._blocks:
            bounds = gradient.keys.new_tensor([block.rows.start, block.rows.stop])
            start, stop = torch.searchsorted(gradient.keys, bounds).tolist()
            if start < stop:
                keys, lengths = gradient.keys[start:stop].unique_consecutive(return_counts=True)
                sources, picks = gradient.sources[start:stop].unique(return_inverse=True)
                matrix = _rows_of(gradient.values, block.dim).index_select(0, sources).float()
                weights = None if gradient.weights is None else gradient.weights[start:stop]
                yield block, keys, _sum_runs(matrix, picks, lengths, weights) * scalars[SCALE]


def _blocks_of(geometry: Geometry) -> list[_Block]:
    blocks, tables = [], geometry.feature_tables
    for dim, neighbours in groupby(range(len(geometry.dims)), geometry.dims.__getitem__):
        members = list(neighbours)
        first, stop = members[0], members[-1] + 1
        rows = slice(geometry.first_rows[first], geometry.first_rows[stop])
        elements = slice(geometry.first_elements[first], geometry.first_elements[stop])
        features = [feature for feature, table in enumerate(tables) if first <= table < stop]
        blocks.append(_Block(dim, rows, elements, features))
    return blocks


def _rows_of(contiguous: Tensor, dim: int) -> Tensor:
    """Return a view whose row i is the `dim` elements that start at element i."""
    return contiguous.view(-1).unfold(0, dim, 1)


def _sum_runs(matrix: Tensor, picks: Tensor, lengths: Tensor, scales: Tensor | None) -> Tensor:
    """Sum the float32 rows `matrix[picks]`, times their `scales`, in runs of these `lengths`."""
    if int(lengths.max()) > _LONGEST_FLOAT32_RUN:
        distinct, picks = picks.unique(return_inverse=True)
        matrix, scales = matrix[distinct].double(), None if scales is None else scales.double()
    starts = lengths.cumsum(0) - lengths
    return embedding_bag(picks, matrix, starts, mode="sum", per_sample_weights=scales).float()


def _update_rows(
    options: Options,
    storage: Storage,
    scalars: Tensor,
    block: _Block,
    rows: Tensor,
    gradients: Tensor,
    noise: torch.Generator | None = None,
) -> None:
    """Apply the optimizer to distinct `rows` of the block."""
    kinds = (options.optimizer.momentum1, options.optimizer.momentum2)
    table = block.view(storage.weights)
    states = [
        None if flat is None else block.view(flat, kind)
        for flat, kind in zip((storage.momentum1, storage.momentum2), kinds, strict=True)
    ]
    numbers = scalars[: len(Hyper._fields) - 1].tolist()
    hyper = Hyper._make([*numbers, 1 / block.dim])
    old = [None if state is None else state.index_select(0, rows) for state in states]
    weights = table.index_select(0, rows).float()
    weights, *new = on_torch(options.rule)(weights, gradients, *old, hyper)
    if options.limits_norm:
        weights = on_torch(limit_norm)(weights, hyper)
    if options.stochastic_rounding:
        weights = _round_stochastically(weights, table.dtype, noise)
    for target, values in zip((table, *states), (weights, *new), strict=True):
        if target is not None:
            target.index_copy_(0, rows, values.to(target.dtype))


def _round_stochastically(
    values: Tensor, dtype: torch.dtype, noise: torch.Generator | None
) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.empty_like(values).uniform_(generator=noise) < chance, other, nearest)


def _repair_offsets(offsets: Tensor, ids: int, repaired: Tensor) -> int:
    """Write `offsets` to `repaired`, repaired as FBGEMM does on a CPU. Returns its fault count."""
    given = offsets.to(torch.int64, copy=True)
    wrong_end = int(given[-1]) != ids
    given[-1] = ids
    repaired.copy_(given.clamp(0, ids).cummax(0).values)
    changed = given != repaired
    changed[1:2] |= changed[0]
    return int(changed[1:].sum()) + wrong_end


def _ranges(bounds: list[int], members: list[int]) -> Tensor:
    """Concatenate `arange(bounds[i], bounds[i + 1])` for each `i` of the ascending `members`."""
    if members[-1] - members[0] == len(members) - 1:
        return torch.arange(bounds[members[0]], bounds[members[-1] + 1], device=_CPU)
    return torch.cat([torch.arange(bounds[i], bounds[i + 1], device=_CPU) for i in members])
