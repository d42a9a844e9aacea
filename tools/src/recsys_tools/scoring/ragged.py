"""Many cells of text in two flat tensors, with operations that `torch.export` can trace."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Text:
    """codes  [length], int64: the bytes or code points of all cells, cell after cell
    cells  [length], int64: the cell of each
    zeros  [cells], int64: one for each cell, empty ones included
    """

    codes: Tensor
    cells: Tensor
    zeros: Tensor

    @cached_property
    def index(self) -> Tensor:
        return torch.arange(self.codes.shape[0], device=self.codes.device)

    @cached_property
    def lengths(self) -> Tensor:
        return self.by_cell(torch.ones_like(self.codes))

    @cached_property
    def places(self) -> Tensor:
        """Each code's position in its cell."""
        return self.index - (self.lengths.cumsum(0) - self.lengths)[self.cells]

    def by_cell(self, values: Tensor) -> Tensor:
        """Each cell's sum of `values`, which has one for each code."""
        return self.zeros.index_add(0, self.cells, values * 1)

    def total(self, marked: Tensor) -> Tensor:
        """For each code, how many in its cell are marked."""
        return self.by_cell(marked)[self.cells]

    def some(self, marked: Tensor) -> Tensor:
        """For each code, whether one in its cell is marked."""
        return self.total(marked) > 0

    def since(self, marked: Tensor) -> Tensor:
        """Whether each code is marked, or follows a marked one in its cell."""
        counts = self.by_cell(marked)
        return marked.cumsum(0) > (counts.cumsum(0) - counts)[self.cells]

    def until(self, marked: Tensor) -> Tensor:
        """Whether each code is marked, or comes before a marked one in its cell."""
        return marked | (self.by_cell(marked).cumsum(0)[self.cells] > marked.cumsum(0))

    def previous(self, values: Tensor) -> Tensor:
        """The value of the code before each. That of a cell's first has no meaning."""
        return values[(self.index - 1).clamp(min=0)]

    def take(self, indices: Tensor) -> "Text":
        return Text(self.codes[indices], self.cells[indices], self.zeros)

    def keep(self, marked: Tensor) -> "Text":
        return self.take(marked.nonzero().squeeze(1))

    def with_codes(self, codes: Tensor) -> "Text":
        return replace(self, codes=codes)

    def expand(self, counts: Tensor) -> tuple["Text", Tensor, Tensor]:
        """Each code `counts` times, with the index that each copy came from and its number."""
        origins = torch.repeat_interleave(counts)
        copies = self.take(origins)
        return copies, origins, copies.index - (counts.cumsum(0) - counts)[origins]
