"""The sizes of the tables of ids, from a sample of the training rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recsys_tools.data.features import SAMPLE_BLOCKS
from recsys_tools.data.order import Split
from recsys_tools.data.spool import BLOCK_ROWS

_BITMAP_SIZE = 1 << 20
MOST_HASHED_ROWS = 1 << 18  # Unless the user gives another limit.
# About one id in this many shares its hashed row with another, until a table reaches its limit.
_HASHED_ROWS_PER_ID = 16
_FEWEST_HASHED_ROWS = 8192  # So that a few dozen ids are unlikely to collide.
# A dynamic table evicts nothing until it is full, so this margin only covers the estimate's error.
_DYNAMIC_ROWS_PER_ID = 1.25
_FEWEST_DYNAMIC_ROWS, _MOST_DYNAMIC_ROWS = 1024, 1 << 30


class IdCount(NamedTuple):
    """A table's distinct ids."""

    sampled: float
    at_most: float  # In all rows, since new ids only ever get rarer.


def count_ids(train: Split, tables: Sequence[Sequence[int]]) -> list[IdCount]:
    """Estimate the distinct ids of each table, which has these sparse columns, by their numbers."""
    seen, rows_seen = np.zeros((len(tables), _BITMAP_SIZE), bool), 0
    half_rows, at_half = 0, np.zeros(len(tables))
    wanted_half = min(train.rows, SAMPLE_BLOCKS * BLOCK_ROWS // 2) // 2
    for rows in train.sample(SAMPLE_BLOCKS):
        if not half_rows and rows_seen >= wanted_half:
            half_rows, at_half = rows_seen, _distinct(seen)
        columns = [*rows.ids.T, *map(rows.bag, range(rows.widths.bags))]
        for bitmap, own in zip(seen, tables, strict=True):
            for column in own:
                bitmap[columns[column] % _BITMAP_SIZE] = True
        rows_seen += len(rows)
    sampled = _distinct(seen)
    unseen = (sampled - at_half) / (rows_seen - half_rows) * (train.rows - rows_seen)
    return list(map(IdCount, sampled.tolist(), (sampled + unseen).tolist()))


def _distinct(bitmaps: np.ndarray) -> np.ndarray:
    """Linear counting: the share of a bitmap that stays empty gives the number of distinct ids."""
    empty = np.maximum(_BITMAP_SIZE - np.count_nonzero(bitmaps, axis=1), 1) / _BITMAP_SIZE
    return -_BITMAP_SIZE * np.log(empty)


def hashed_rows(ids: float) -> int:
    """Return the size, a power of two, of a hashed table for so many distinct ids."""
    return 1 << int(np.ceil(np.log2(max(ids * _HASHED_ROWS_PER_ID, _FEWEST_HASHED_ROWS))))


def dynamic_rows(new_ids: float, known_ids: int = 0) -> int:
    """Return the size of a dynamic table that has `known_ids`, and gets about so many more."""
    rows = max(known_ids + new_ids * _DYNAMIC_ROWS_PER_ID, _FEWEST_DYNAMIC_ROWS)
    return min(math.ceil(rows / _FEWEST_DYNAMIC_ROWS) * _FEWEST_DYNAMIC_ROWS, _MOST_DYNAMIC_ROWS)


def largest_fitting(sizes: Sequence[int], total: int) -> int:
    """Return the highest limit on each of `sizes` under which they add up to at most `total`."""
    for smaller, size in enumerate(sorted(sizes)):
        if size * (others := len(sizes) - smaller) > total:
            return max(total // others, _FEWEST_DYNAMIC_ROWS)
        total -= size
    return max(sizes, default=0)
