"""Sums a gradient by row, and applies the optimizer."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from recsys_kernels._backend import SCALE, Gradient, Storage
from recsys_kernels._cpu.keys import Keys
from recsys_kernels._cpu.sums import rows_of, stable_sort, sum_runs
from recsys_kernels._geometry import Geometry
from recsys_kernels._optimizers import Hyper, limit_norm, on_torch
from recsys_kernels._options import Options

_UPDATED_AT_ONCE = 1 << 17  # Elements, so that a rule's temporary tensors stay in the cache.


class CpuReducer:
    """The `Reducer` for the CPU. That protocol documents its methods."""

    def __init__(self, geometry: Geometry, options: Options, keys: Keys) -> None:
        self._geometry, self._options, self._keys = geometry, options, keys

    def sort(self, gradient: Gradient) -> Gradient:
        keys, order = stable_sort(gradient.keys)
        weights = None if gradient.weights is None else gradient.weights.index_select(0, order)
        return Gradient(keys, gradient.sources.index_select(0, order), gradient.values, weights)

    def rows(self, keys: Tensor) -> Tensor:
        return self._keys.rows(keys).masked_fill(keys < 0, self._geometry.first_rows[-1])

    def squared_norm(self, gradient: Gradient, scalars: Tensor) -> Tensor:
        squares = (sums.square().sum() for _, sums in self._sums(gradient, scalars[SCALE]))
        return sum(squares, scalars.new_zeros(()))

    def update(
        self, storage: Storage, gradient: Gradient, scalars: Tensor, seed: int | None
    ) -> None:
        noise = None if seed is None else torch.Generator().manual_seed(seed)
        # Write through `.data`, which leaves the tensors' versions alone, as the GPU kernels do.
        arrays = [None if array is None else array.data for array in storage[:3]]
        self.apply(arrays, gradient, scalars, scalars[SCALE], noise)

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        keys = self._keys.of_rows(rows).sort().values
        dims = self._keys.dims(keys)
        sources, values = dims.cumsum(0) - dims, scalars.new_zeros(int(dims.sum()))
        for own, sums in self._sums(gradient, scalars[SCALE]) if gradient else ():
            rows_of(values, sums.shape[1])[sources[torch.searchsorted(keys, own)]] = sums
        return Gradient(keys, sources, values)

    def apply(
        self,
        arrays: Sequence[Tensor | None],
        gradient: Gradient,
        scalars: Tensor,
        scale: Tensor | None = None,
        noise: torch.Generator | None = None,
    ) -> None:
        """Apply the optimizer to the flat weights and its two states, given a sorted gradient."""
        optimizer, numbers = self._options.optimizer, scalars.tolist()[: len(Hyper._fields) - 1]
        kinds = "element", optimizer.momentum1, optimizer.momentum2
        for keys, sums in self._sums(gradient, scale):
            dim, rows = sums.shape[1], self._keys.rows(keys) if "row" in kinds else keys
            elements, size = self._keys.elements(keys, dim), _UPDATED_AT_ONCE // sums.shape[1]
            targets = [
                None
                if flat is None
                else (flat[:, None], rows)
                if kind == "row"
                else (rows_of(flat, dim), elements)
                for flat, kind in zip(arrays, kinds, strict=True)
            ]
            for start in range(0, len(keys), size):
                part = slice(start, start + size)
                own = [target and (target[0], target[1][part]) for target in targets]
                self._update_rows(own, sums[part], Hyper._make([*numbers, 1 / dim]), noise)

    def _update_rows(
        self,
        targets: list[tuple[Tensor, Tensor] | None],
        gradients: Tensor,
        hyper: Hyper,
        noise: torch.Generator | None,
    ) -> None:
        """Update distinct rows. Each target is a matrix, and which of its rows they are."""
        old, *states = (target and target[0].index_select(0, target[1]) for target in targets)
        assert old is not None
        weights, *states = on_torch(self._options.rule)(old.float(), gradients, *states, hyper)
        if self._options.limits_norm:
            weights = on_torch(limit_norm)(weights, hyper)
        if self._options.stochastic_rounding:
            weights = _round_stochastically(weights, old.dtype, noise)
        for target, values in zip(targets, (weights.to(old.dtype), *states), strict=True):
            if target:
                target[0].index_copy_(0, target[1], values)

    def _sums(self, gradient: Gradient, scale: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """For each width that has a gradient, yield its distinct keys and their summed terms."""
        bounds = torch.searchsorted(gradient.keys, self._keys.width_bounds).tolist()
        for width, (start, stop) in zip(self._keys.widths, pairwise(bounds), strict=True):
            if start < stop:
                keys, lengths = gradient.keys[start:stop].unique_consecutive(return_counts=True)
                weights = None if gradient.weights is None else gradient.weights[start:stop]
                sources = gradient.sources[start:stop]
                sums = sum_runs(gradient.values, width.dim, sources, lengths, weights)
                yield keys, sums if scale is None else sums.mul_(scale)


def _round_stochastically(
    values: Tensor, dtype: torch.dtype, noise: torch.Generator | None
) -> Tensor:
    """Round float32 `values` up or down to ones that `dtype` has, so that the mean is exact."""
    limits = torch.finfo(dtype)
    # Drawing a number for each element would take longer than the rest of the step.
    by_row, by_column = (
        torch.empty(size, dtype=torch.int32, device=values.device).random_(generator=noise)
        for size in values.shape
    )
    spare_bits = 23 + round(math.log2(limits.eps))
    hashes = (by_row[:, None] ^ by_column).mul_(0x2C1B3C6D) >> 32 - spare_bits
    shares = hashes.bitwise_and_(2**spare_bits - 1).float()
    powers = (
        (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(limits.tiny, 2.0**127)
    )
    units = (values / powers).div_(limits.eps).add_(shares, alpha=2.0**-spare_bits)
    return units.floor_().mul_(limits.eps).mul_(powers)
