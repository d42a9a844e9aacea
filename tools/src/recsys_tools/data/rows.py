"""Encoded rows: a label, numbers and hashed ids, at four bytes each."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recsys_tools.data.ids import mix

# Each row's digest is multiplied by a power of this, so that those of any cut add up alike.
DIGEST_BASE = 0x9E3779B97F4A7C15


class Widths(NamedTuple):
    dense: int
    ids: int
    bags: int

    @property
    def total(self) -> int:
        return 1 + self.dense + self.ids + self.bags


@dataclass(frozen=True)
class Rows:
    """table  [rows, widths.total], uint32: the label, numbers' bits, ids, and bags' lengths
    items  the bags' ids, row by row
    """

    widths: Widths
    table: np.ndarray
    items: np.ndarray

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        dense: np.ndarray,
        ids: np.ndarray,
        bags: list[tuple[np.ndarray, np.ndarray]],
    ) -> "Rows":
        """`dense` and `ids` are columns × rows. Each bag is its lengths and its ids."""
        # NaN has many bit patterns, and which one a missing value gets depends on the format.
        bits = np.where(np.isnan(dense), np.float32("nan"), dense).view(np.uint32)
        columns = [labels[None], bits, ids, *(lengths[None] for lengths, _ in bags)]
        table = np.concatenate(columns, dtype=np.uint32, casting="unsafe").T.copy()
        items = np.empty(sum(len(hashes) for _, hashes in bags), np.uint32)
        rows = cls(Widths(len(dense), len(ids), len(bags)), table, items)
        for bag, (lengths, hashes) in enumerate(bags):
            items[stretches(rows.starts[:, bag], lengths)] = hashes
        return rows

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def dense(self) -> np.ndarray:
        return self.table[:, 1 : 1 + self.widths.dense].view(np.float32)

    @property
    def ids(self) -> np.ndarray:
        return self.table[:, 1 + self.widths.dense : self.widths.total - self.widths.bags]

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, self.widths.total - self.widths.bags :]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where in `items` each bag of each row begins."""
        return np.cumsum(self.lengths, dtype=np.int64).reshape(self.lengths.shape) - self.lengths

    def bag(self, index: int) -> np.ndarray:
        """One multi-hot column's ids, of all rows."""
        return self.items[stretches(self.starts[:, index], self.lengths[:, index])]

    def take(self, order: np.ndarray) -> "Rows":
        table, items = self.table.take(order, axis=0), self.items
        if self.widths.bags:
            sizes = table[:, -self.widths.bags :].sum(axis=1)
            items = items[stretches(self.starts[order, 0], sizes)]
        return Rows(self.widths, table, items)

    def digest(self) -> int:
        """Tells other rows, or another order. Run folders hold it, so it must not change."""
        weights = mix(np.arange(1, self.widths.total + 1, dtype=np.uint64))
        sums = np.einsum("ij,j->i", self.table, weights)
        if self.widths.bags:
            sizes = self.lengths.sum(axis=1, dtype=np.int64)
            places = stretches(np.ones_like(sizes), sizes).astype(np.uint64)
            running = np.zeros(len(self.items) + 1, np.uint64)
            np.cumsum(mix(self.items + (places << np.uint64(32))), out=running[1:])
            sums += running[self.starts[:, 0] + sizes] - running[self.starts[:, 0]]
        return int((mix(sums) * np.full(len(self), DIGEST_BASE, np.uint64).cumprod()).sum())


def stretches(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[0]` numbers from `starts[0]` on, then `lengths[1]` from `starts[1]`, and so on."""
    lengths = lengths.astype(np.int64).ravel()
    shifts = starts.ravel() - (np.cumsum(lengths) - lengths)
    return np.repeat(shifts, lengths) + np.arange(lengths.sum())
