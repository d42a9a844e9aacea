"""The CPU's keys. They number the rows with the tables in order of width, so that each width is one
range of sorted keys. An id that reads no row has the key -1."""

from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._geometry import Geometry

CPU = torch.device("cpu")


class Width(NamedTuple):
    """The tables of one width."""

    dim: int
    features: list[int]  # Those that read them.


class Keys:
    """Converts between keys, rows and elements.

    Attributes:
        firsts: Each table's first key.
        widths: In ascending order.
        width_bounds: The first key of each width, and then the number of keys.
    """

    def __init__(self, geometry: Geometry) -> None:
        dims, features = geometry.dims, geometry.feature_dims
        order = sorted(range(len(dims)), key=dims.__getitem__)
        bounds = list(accumulate((geometry.rows[table] for table in order), initial=0))
        self.firsts = [first for _, first in sorted(zip(order, bounds, strict=False))]
        by_width = groupby(
            sorted(range(len(features)), key=features.__getitem__), features.__getitem__
        )
        self.widths = [Width(dim, list(members)) for dim, members in by_width]
        first_tables = (dims.index(width.dim) for width in self.widths)
        self.width_bounds = _tensor([*(self.firsts[table] for table in first_tables), bounds[-1]])

        self._is_plain = geometry.shared_dim is not None  # A key is then a row's number.
        self._key_ends, self._row_ends = _tensor(bounds[1:-1]), _tensor(geometry.first_rows[1:-1])
        self._to_keys = _tensor(self.firsts) - _tensor(geometry.first_rows[:-1])
        self._to_rows, self._dims = -self._to_keys[order], _tensor(dims)[order]
        firsts = _tensor(geometry.first_elements)[order]
        self._to_elements = firsts - _tensor(bounds[:-1]) * self._dims

    def of_rows(self, rows: Tensor) -> Tensor:
        return rows + self._to_keys[torch.bucketize(rows, self._row_ends, right=True)]

    def rows(self, keys: Tensor) -> Tensor:
        """Return each key's number among the rows of all tables."""
        return keys if self._is_plain else keys + self._of_table(self._to_rows, keys)

    def dims(self, keys: Tensor) -> Tensor:
        return self._of_table(self._dims, keys)

    def elements(self, keys: Tensor, dim: int) -> Tensor:
        """Return where in the flat weights the rows of these keys start, which are `dim` wide."""
        if self._is_plain:
            return keys * dim
        return self._of_table(self._to_elements, keys).add_(keys, alpha=dim)

    def _of_table(self, values: Tensor, keys: Tensor) -> Tensor:
        return values.index_select(0, torch.bucketize(keys, self._key_ends, right=True))


def _tensor(numbers: list[int] | tuple[int, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=CPU)
