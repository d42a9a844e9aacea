"""Reduces a held gradient by row on the CPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from recsys_kernels._backend import SCALE, Gradient, Storage
from recsys_kernels._cpu.blocks import Block, rows_of, sum_runs, update_rows
from recsys_kernels._geometry import Geometry
from recsys_kernels._options import Options


class CpuReducer:
    """The `Reducer` for the CPU. That protocol documents the public methods."""

    def __init__(self, geometry: Geometry, options: Options, blocks: list[Block]) -> None:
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
            update_rows(self._options, storage, scalars, block, rows, sums, noise)

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        dims = rows.new_tensor(self._geometry.dims).repeat_interleave(rows.new_tensor(counts))
        sources, values = dims.cumsum(0) - dims, scalars.new_zeros(int(dims.sum()))
        for block, keys, sums in self._sums(gradient, scalars) if gradient else ():
            rows_of(values, block.dim)[sources[torch.searchsorted(rows, keys)]] = sums
        return Gradient(rows, sources, values)

    def _sums(self, gradient: Gradient, scalars: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Yield each block that has a gradient, its distinct keys, and their summed gradients."""
        for block in self._blocks:
            bounds = gradient.keys.new_tensor([block.rows.start, block.rows.stop])
            start, stop = torch.searchsorted(gradient.keys, bounds).tolist()
            if start < stop:
                keys, lengths = gradient.keys[start:stop].unique_consecutive(return_counts=True)
                sources, picks = gradient.sources[start:stop].unique(return_inverse=True)
                matrix = rows_of(gradient.values, block.dim).index_select(0, sources).float()
                weights = None if gradient.weights is None else gradient.weights[start:stop]
                yield block, keys, sum_runs(matrix, picks, lengths, weights) * scalars[SCALE]
