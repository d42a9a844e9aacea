"""Sums a gradient by row, and applies the optimizer."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._backend import SCALE, Gradient, Storage
from recsys_kernels._cpu.keys import Keys
from recsys_kernels._cpu.sums import rows_of, stable_sort, sum_runs
from recsys_kernels._geometry import Geometry
from recsys_kernels._optimizers import Hyper, StateKind, limit_norm, on_torch
from recsys_kernels._options import Options

_UPDATED_AT_ONCE = 1 << 17  # Elements, so that a rule's temporary tensors stay in the cache.


class _Rows(NamedTuple):
    """Some rows of the weights or of an optimizer state."""

    matrix: Tensor
    numbers: Tensor

    def read(self, part: slice) -> Tensor:
        return self.matrix.index_select(0, self.numbers[part])

    def write(self, part: slice, values: Tensor) -> None:
        self.matrix.index_copy_(0, self.numbers[part], values.to(self.matrix.dtype))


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
        options, numbers = self._options, scalars.tolist()[: len(Hyper._fields) - 1]
        for keys, sums in self._sums(gradient, scale):
            dim = sums.shape[1]
            hyper, size = Hyper._make([*numbers, 1 / dim]), _UPDATED_AT_ONCE // dim
            targets = self._targets(arrays, keys, dim)
            for start in range(0, len(keys), size):
                part = slice(start, start + size)
                old, *states = (target and target.read(part) for target in targets)
                assert old is not None
                weights, *states = on_torch(options.rule)(old.float(), sums[part], *states, hyper)
                if options.limits_norm:
                    weights = on_torch(limit_norm)(weights, hyper)
                if options.stochastic_rounding:
                    weights = _round_stochastically(weights, old.dtype, noise)
                for target, values in zip(targets, (weights, *states), strict=True):
                    if target:
                        target.write(part, values)

    def _targets(
        self, arrays: Sequence[Tensor | None], keys: Tensor, dim: int
    ) -> list[_Rows | None]:
        """Return the rows of `keys` in each of the weights and the two states."""
        optimizer, elements = self._options.optimizer, self._keys.elements(keys, dim)

        def rows_in(flat: Tensor | None, kind: StateKind) -> _Rows | None:
            if flat is None:
                return None
            if kind == "row":
                return _Rows(flat[:, None], self._keys.rows(keys))
            return _Rows(rows_of(flat, dim), elements)

        kinds: tuple[StateKind, ...] = "element", optimizer.momentum1, optimizer.momentum2
        return list(map(rows_in, arrays, kinds))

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
