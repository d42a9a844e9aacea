"""Which rows train and which test, and which rank gets each at which step.

A step holds the same rows for any number of ranks, so a run can resume on another number.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recsys_tools.data.ids import mix
from recsys_tools.data.spool import BLOCK_ROWS, Rows, Spool
from recsys_tools.data.workers import prefetched

# Rows are shuffled within a window of randomly drawn blocks. Two windows are in memory.
_WINDOW_BLOCKS, _WINDOW_VALUES = 256, 12_000_000
_SHARES_PER_WINDOW = 4
_SAMPLED_VALUES = 1 << 20


class RankRows(NamedTuple):
    """One rank's rows for some steps. Each step has as many, so some are repeats that fill it."""

    rows: Rows
    is_real: np.ndarray  # [steps, rows in a step]
    step_rows: np.ndarray  # [steps]: the real rows of all ranks

    def in_parts(self, parts: int) -> "RankRows":
        """Each step as several, whose mean loss is its own."""
        is_real = self.is_real.reshape(len(self.is_real) * parts, -1)
        return RankRows(self.rows, is_real, (self.step_rows / parts).repeat(parts))


@dataclass(frozen=True)
class Split:
    """The training rows or the test rows of a spool."""

    spool: Spool
    test: bool
    test_fraction: float
    random_split: bool = False
    seed: int = 0

    @property
    def rows(self) -> int:
        return int(self._counts.sum())

    @property
    def blocks_at_once(self) -> int:
        return max(self._blocks_within(_SAMPLED_VALUES), 1)

    def sample(self, most_blocks: int | None = None) -> Iterator[Rows]:
        """Blocks spread over the part, `blocks_at_once` at a time."""
        blocks = self._spread_blocks(most_blocks)
        for first in range(0, len(blocks), self.blocks_at_once):
            rows, own = self._read(blocks[first : first + self.blocks_at_once])
            yield rows.take(own)

    def spread(self, values: int = _SAMPLED_VALUES) -> Rows:
        """Blocks spread over the part, with about so many values in all."""
        rows, own = self._read(self._spread_blocks(max(self._blocks_within(values), 1)))
        return rows.take(own)

    def steps(self, batch_size: int, epochs: int = 1) -> int:
        return sum(steps for _, steps in self._windows(batch_size, epochs))

    def rank_rows(
        self,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
        epochs: int = 1,
        first_step: int = 0,
        parts: int = 1,
    ) -> Iterator[RankRows]:
        """This rank's rows: training rows shuffled, test rows in file order."""
        size = -(-min(batch_size, self.spool.rows) // (ranks * parts)) * parts
        for rows, order, edges in prefetched(self._shuffled(batch_size, epochs, first_step)):
            steps = -(-(len(edges) - 1) // _SHARES_PER_WINDOW)
            for first in range(0, len(edges) - 1, steps):
                own = edges[first : first + steps + 1, None]
                places = own[:-1] + rank + ranks * np.arange(size)
                is_real = places < own[1:]
                chosen = order[np.where(is_real, places, own[:-1])]
                yield RankRows(rows.take(chosen.ravel()), is_real, np.diff(own[:, 0])).in_parts(
                    parts
                )

    def _shuffled(
        self, batch_size: int, epochs: int, first_step: int
    ) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Each window's rows, their order, and where in that order its remaining steps begin."""
        for number, (blocks, steps) in enumerate(self._windows(batch_size, epochs)):
            if first_step < steps:
                rows, order = self._read(blocks)
                if not self.test:
                    order = order[np.argsort(_keys(len(order), self.seed, 1, number))]
                # Steps are even, since a last step of a few rows would be a noisy update.
                yield rows, order, len(order) * np.arange(first_step, steps + 1) // steps
            first_step = max(first_step - steps, 0)

    def _windows(self, batch_size: int, epochs: int) -> Iterator[tuple[np.ndarray, int]]:
        """The blocks of each window, and its number of steps."""
        blocks = np.flatnonzero(self._counts)
        fitting = min(_WINDOW_BLOCKS, self._blocks_within(_WINDOW_VALUES))
        windows = -(-len(blocks) // max(fitting, 8 * batch_size // BLOCK_ROWS, 1))
        for epoch in range(epochs):
            drawn = blocks
            if not self.test:
                drawn = blocks[np.argsort(_keys(len(blocks), self.seed, 2, epoch))]
            edges = [len(blocks) * window // windows for window in range(windows + 1)]
            for start, stop in itertools.pairwise(edges):
                window = drawn[start:stop]
                yield window, -(-int(self._counts[window].sum()) // batch_size)

    def _spread_blocks(self, most: int | None) -> np.ndarray:
        blocks = np.flatnonzero(self._counts)
        return blocks[:: -(-len(blocks) // most) if most and len(blocks) else 1]

    def _blocks_within(self, values: int) -> int:
        return values * len(self._counts) // self.spool.values

    def _read(self, blocks: np.ndarray) -> tuple[Rows, np.ndarray]:
        """The blocks' rows, and the positions of this part's among them."""
        sizes = np.minimum(self.spool.rows - blocks * BLOCK_ROWS, BLOCK_ROWS)[:, None]
        places = np.arange(BLOCK_ROWS)
        exists = places < sizes
        if self.random_split:
            keys = _keys(BLOCK_ROWS, self.seed, 0, blocks[:, None])
            places = np.argsort(np.where(exists, keys, np.iinfo(np.uint64).max))
        counts = self._counts[blocks, None]
        is_own = places >= sizes - counts if self.test else places < counts
        return self.spool.read(blocks), np.flatnonzero(is_own[exists])

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """This part's rows in each block."""
        edges, rows = self.spool.block_edges(), self.spool.rows
        if self.random_split:
            tests_before = np.rint(edges * self.test_fraction).astype(np.int64)
        else:
            tests_before = np.maximum(edges - rows + round(rows * self.test_fraction), 0)
        return np.diff(tests_before if self.test else edges - tests_before)


def _keys(count: int, *seeds: int | np.ndarray) -> np.ndarray:
    """Their order is a shuffle. It is our own, since NumPy's may change between its releases."""
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = mix(state + np.asarray(seed + 1, np.uint64))
    return mix(state + np.arange(count, dtype=np.uint64))
