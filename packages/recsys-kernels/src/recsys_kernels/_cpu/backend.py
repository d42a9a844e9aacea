"""Checks a batch, pools its rows one width at a time, and describes its gradient."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys_kernels._backend import (
    BAD_IDS,
    COUNTS,
    DISTINCT_ROWS,
    IDS,
    SCALARS,
    Gradient,
    Saved,
    Storage,
)
from recsys_kernels._batch import Shape, blocks_of
from recsys_kernels._cpu import maps as cpu_maps
from recsys_kernels._cpu.keys import CPU, Keys
from recsys_kernels._cpu.reducer import CpuReducer
from recsys_kernels._cpu.sums import rows_of, sum_runs
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._options import Options, Rates


class _Part(NamedTuple):
    """The ids and bags of the features of one width, as ranges of the batch's."""

    dim: int
    ids: list[slice]
    bags: list[slice]


class CpuBackend:
    """The `Backend` for the CPU. That protocol documents the public methods."""

    def __init__(self, geometry: Geometry, options: Options) -> None:
        self._geometry = geometry
        self._options = options
        self._keys, tables = Keys(geometry), geometry.feature_tables
        # Indexed by segment: 0 is the ids before the first bag, and f + 1 the ids of feature f.
        self._limits = torch.tensor([0, *(geometry.rows[t] for t in tables)], device=CPU)
        self._bases = torch.tensor([0, *(self._keys.firsts[t] for t in tables)], device=CPU)
        self._columns = torch.tensor(geometry.first_columns[:-1], device=CPU)
        self.reducer = CpuReducer(geometry, options, self._keys)
        self._frozen_keys: list[tuple[int, int]] = []

    def freeze(self, tables: frozenset[int]) -> None:
        firsts, rows = self._keys.firsts, self._geometry.rows
        self._frozen_keys = [(firsts[table], firsts[table] + rows[table]) for table in tables]

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        saved = Saved(
            scalars=torch.empty(SCALARS, dtype=torch.float32, device=CPU),
            keys=torch.empty(shape.ids, dtype=torch.int64, device=CPU),
            offsets=torch.empty(shape.bags + 1, dtype=torch.int64, device=CPU),
        )
        return torch.empty(shape.output, dtype=self._options.output_dtype, device=CPU), saved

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
        bad_ids = self._find_keys(shape, indices, saved.offsets, saved.keys)
        faults.fill_(bad_bags + (0 if bad_ids is None else int(bad_ids.sum())))
        if self._options.pooling == "none":
            self._copy_rows(storage.weights.detach(), saved.keys, bad_ids is None, output)
        elif output.numel():
            scales = self._scales(shape, saved.offsets, per_sample_weights)
            self._pool(storage.weights.detach(), shape, saved, scales, bad_ids is None, output)
        return output, saved

    def _copy_rows(self, weights: Tensor, keys: Tensor, all_read: bool, output: Tensor) -> None:
        dim = output.shape[1]
        table = weights[: self._geometry.first_elements[-1]].view(-1, dim)
        if not all_read:
            reads = (keys >= 0).nonzero().view(-1)
            output.zero_().index_copy_(
                0, reads, table.index_select(0, keys[reads]).to(output.dtype)
            )
        elif table.dtype == output.dtype:
            torch.index_select(table, 0, keys, out=output)
        else:
            output.copy_(table.index_select(0, keys))

    def _pool(
        self,
        weights: Tensor,
        shape: Shape,
        saved: Saved,
        scales: Tensor | None,
        all_read: bool,
        output: Tensor,
    ) -> None:
        keys, offsets, outputs = saved.keys, saved.offsets, self._bag_outputs(shape)
        if not all_read:
            reads = keys >= 0
            keys, offsets = keys[reads], pad(reads.cumsum(0), (1, 0))[offsets]
            scales = None if scales is None else scales[reads]
        lengths = offsets.diff()
        for dim, ids, bags in self._parts(shape, offsets):
            starts, targets = self._keys.elements(_take(keys, ids), dim), _take(outputs, bags)
            if len(starts):
                own = None if scales is None else _take(scales, ids)
                sums = sum_runs(weights, dim, starts, _take(lengths, bags), own)
                rows_of(output, dim).index_copy_(0, targets, sums.to(output.dtype))
            elif len(targets):
                rows_of(output, dim)[targets] = output.new_zeros(len(targets), dim)

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        count, given = max(int(step.add_(1)), 1), Rates(*rates.tolist()[: len(Rates._fields)])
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
        result = torch.zeros(shape.ids, dtype=torch.float32, device=CPU)
        sources, grad = self._sources(shape, saved.offsets), grad.contiguous()
        positions = torch.arange(shape.ids, device=CPU)
        for dim, ids, _ in self._parts(shape, saved.offsets):
            own = _take(positions, ids)
            if len(own := own[saved.keys[own] >= 0]):
                starts = self._keys.elements(saved.keys[own], dim)
                rows = rows_of(storage.weights.detach(), dim).index_select(0, starts).float()
                grads = rows_of(grad, dim).index_select(0, sources[own])
                result[own] = rows.mul_(grads).sum(1)
        if (shares := self._scales(shape, saved.offsets, None)) is not None:
            result *= shares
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
        (gradient,) = self.gradient(shape, saved, grad.contiguous(), per_sample_weights)
        arrays = [None if array is None else array.detach() for array in storage[:3]]
        self.reducer.apply(arrays, self.reducer.sort(gradient), saved.scalars)

    def gradient(
        self, shape: Shape, saved: Saved, grad: Tensor, per_sample_weights: Tensor | None
    ) -> list[Gradient]:
        keys = saved.keys
        for first, stop in self._frozen_keys:
            keys = keys.masked_fill((keys >= first) & (keys < stop), -1)
        scales = self._scales(shape, saved.offsets, per_sample_weights)
        return [Gradient(keys, self._sources(shape, saved.offsets), grad, scales)]

    def find_rows(
        self, maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool
    ) -> None:
        cpu_maps.look_up(maps, batch, rows, counts_unknown)

    def assign_rows(
        self, storage: Storage, maps: MapTensors, batch: RawBatch, rows: Tensor, pins: Pins, _: bool
    ) -> None:
        cpu_maps.assign(maps, batch, rows, pins, storage, self._geometry)

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        repaired = torch.empty(shape.bags + 1, dtype=torch.int64, device=CPU)
        _repair_offsets(offsets, shape.ids, repaired)
        keys = torch.empty(shape.ids, dtype=torch.int64, device=CPU)
        bad = self._find_keys(shape, indices, repaired, keys)
        segments = torch.repeat_interleave(self._ids_per_segment(shape, repaired))
        features = len(self._columns)
        counts = torch.zeros(features, COUNTS, dtype=torch.int64, device=CPU)
        counts[:, IDS] = segments[indices != -1].bincount(minlength=features + 1)[1:]
        if bad is not None:
            counts[:, BAD_IDS] = segments[bad].bincount(minlength=features + 1)[1:]
        first_rows = torch.tensor(self._geometry.first_rows, device=CPU)
        rows_per_table = torch.searchsorted(self.reducer.rows(keys).unique(), first_rows).diff()
        readers = {table: feature for feature, table in enumerate(self._geometry.feature_tables)}
        counts[[readers[table] for table in range(len(readers))], DISTINCT_ROWS] = rows_per_table
        return counts.flatten().tolist

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """There is nothing to compile."""

    def _first_bags(self, shape: Shape) -> list[int]:
        return list(accumulate(shape.bags_per_feature(len(self._columns)), initial=0))

    def _first_ids(self, shape: Shape, offsets: Tensor) -> Tensor:
        is_even = shape.sizes is None and shape.samples
        return offsets[:: shape.samples] if is_even else offsets[self._first_bags(shape)]

    def _ids_per_segment(self, shape: Shape, repaired: Tensor) -> Tensor:
        """Return the number of ids before the first bag, followed by that of each feature."""
        return self._first_ids(shape, repaired).diff(prepend=self._limits[:1])

    def _find_keys(
        self, shape: Shape, indices: Tensor, repaired: Tensor, keys: Tensor
    ) -> Tensor | None:
        """Write each id's key to `keys`. Return which are out of range; None if all read a row."""
        counts = self._ids_per_segment(shape, repaired)
        segments = torch.repeat_interleave(counts, output_size=shape.ids)
        limits = self._limits.index_select(0, segments)
        torch.add(indices, self._bases.index_select(0, segments), out=keys)
        if not shape.ids or (int(indices.min()) >= 0 and int((limits - indices).min()) > 0):
            return None
        bad = (indices < -1) | (indices >= limits)
        keys.masked_fill_(bad | (indices == -1), -1)
        bad[: int(counts[0])] = False
        return bad

    def _parts(self, shape: Shape, offsets: Tensor) -> Iterator[_Part]:
        first_bags = self._first_bags(shape)
        first_ids = self._first_ids(shape, offsets).tolist()
        for dim, features in self._keys.widths:
            spans = [(feature, feature + 1) for feature in features]
            if features[-1] - features[0] == len(features) - 1:
                spans = [(features[0], features[-1] + 1)]
            ids, bags = ([slice(at[a], at[b]) for a, b in spans] for at in (first_ids, first_bags))
            yield _Part(dim, ids, bags)

    def _bag_outputs(self, shape: Shape) -> Tensor:
        """Return the index in the flat output at which each bag starts."""
        if shape.sizes is not None:
            counts, first_bags, first_outputs, dims = blocks_of(self._geometry, shape, CPU)
            block = torch.repeat_interleave(counts, output_size=shape.bags)
            samples = torch.arange(shape.bags, device=CPU) - first_bags[block]
            return first_outputs[block] + samples * dims[block]
        samples = torch.arange(shape.samples, device=CPU)
        return torch.add(self._columns[:, None], samples, alpha=shape.output[-1]).view(-1)

    def _sources(self, shape: Shape, offsets: Tensor) -> Tensor:
        if self._options.pooling == "none":
            dim = shape.output[1]
            return torch.arange(0, shape.ids * dim, dim, device=CPU)
        return _by_id(self._bag_outputs(shape), shape, offsets)

    def _scales(self, shape: Shape, offsets: Tensor, weights: Tensor | None) -> Tensor | None:
        """Return each id's per-sample weight times its share of a mean, or None for ones."""
        weights = None if weights is None else weights.detach()
        if self._options.pooling != "mean":
            return weights
        shares = _by_id(offsets.diff().float().reciprocal_(), shape, offsets)
        return shares if weights is None else shares.mul_(weights)


def _by_id(by_bag: Tensor, shape: Shape, offsets: Tensor) -> Tensor:
    """Return the value of each id's bag, or 0 if it is in none."""
    before = int(offsets[0])
    values = by_bag.repeat_interleave(offsets.diff(), output_size=shape.ids - before)
    return pad(values, (before, 0)) if before else values


def _take(values: Tensor, ranges: list[slice]) -> Tensor:
    return values[ranges[0]] if len(ranges) == 1 else torch.cat([values[each] for each in ranges])


def _repair_offsets(offsets: Tensor, ids: int, repaired: Tensor) -> int:
    """Write `offsets` to `repaired`, repaired as FBGEMM does on a CPU. Returns its fault count."""
    given = offsets.to(torch.int64, copy=True)
    wrong_end = int(given[-1]) != ids
    given[-1] = ids
    repaired.copy_(given.clamp(0, ids).cummax(0).values)
    if torch.equal(given, repaired):
        return wrong_end
    changed = given != repaired
    changed[1:2] |= changed[0]
    return int(changed[1:].sum()) + wrong_end
