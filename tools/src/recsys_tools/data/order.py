"""The order of rows: which train and which test, and which rank gets each row at which step.

A step has the same rows for any number of ranks, so a run can resume on another number.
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
_YIELDS_PER_WINDOW = 4
_SAMPLED_VALUES = 1 << 20


class RankRows(NamedTuple):
    """One rank's rows for some consecutive steps.

    Attributes:
        rows: Equally many for each step. A step with too few is filled with repeats of one row.
        is_real: `[steps, rows in a step]`: False for the filler rows.
        step_rows: `[steps]`: the number of real rows on all ranks together.
    """

    rows: Rows
    is_real: np.ndarray
    step_rows: np.ndarray

    def as_micro_batches(self, count: int) -> "RankRows":
        """Cut each step into `count` micro-batches, whose mean loss equals the step's."""
        is_real = self.is_real.reshape(len(self.is_real) * count, -1)
        return RankRows(self.rows, is_real, (self.step_rows / count).repeat(count))


@dataclass(frozen=True)
class Split:
    """The training rows or the test rows of a spool.

    Attributes:
        spool: All rows.
        test: Whether this is the test split.
        test_fraction: The fraction of the rows that are test rows.
        random_split: Whether the test rows are drawn at random. If not, they are the last ones.
        seed: Decides that draw, and the shuffling.
    """

    spool: Spool
    test: bool
    test_fraction: float
    random_split: bool = False
    seed: int = 0

    @property
    def rows(self) -> int:
        """The number of rows in this split."""
        return int(self._counts.sum())

    def sample(self, most_blocks: int | None = None) -> Iterator[Rows]:
        """Yield the rows of all blocks, or of `most_blocks` evenly spaced ones, a few at a time."""
        blocks = self._evenly_spaced_blocks(most_blocks)
        at_once = max(self._blocks_within(_SAMPLED_VALUES), 1)
        for first in range(0, len(blocks), at_once):
            rows, own = self._read(blocks[first : first + at_once])
            yield rows.take(own)

    def sample_rows(self, values: int = _SAMPLED_VALUES) -> Rows:
        """Return the rows of evenly spaced blocks, with about `values` values in all."""
        rows, own = self._read(self._evenly_spaced_blocks(max(self._blocks_within(values), 1)))
        return rows.take(own)

    def steps(self, batch_size: int, epochs: int = 1) -> int:
        """Return the number of steps in `epochs` epochs, at up to `batch_size` rows a step."""
        return sum(steps for _, steps in self._windows(batch_size, epochs))

    def rank_rows(
        self,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
        epochs: int = 1,
        first_step: int = 0,
        micro_batches: int = 1,
    ) -> Iterator[RankRows]:
        """Yield one rank's rows: training rows shuffled, and test rows in file order.

        Args:
            batch_size: The most rows in a step, on all ranks together.
            rank: This rank.
            ranks: The number of ranks.
            epochs: How many times to go through the rows.
            first_step: The number of steps to skip, when resuming.
            micro_batches: How many micro-batches to cut each step into.
        """
        # This rank's rows in a step, rounded up to fill every micro-batch.
        size = -(-min(batch_size, self.spool.rows) // (ranks * micro_batches)) * micro_batches
        for rows, order, edges in prefetched(self._shuffled(batch_size, epochs, first_step)):
            steps = -(-(len(edges) - 1) // _YIELDS_PER_WINDOW)
            for first in range(0, len(edges) - 1, steps):
                step_edges = edges[first : first + steps + 1, None]
                positions = step_edges[:-1] + rank + ranks * np.arange(size)
                is_real = positions < step_edges[1:]
                chosen = order[np.where(is_real, positions, step_edges[:-1])]
                taken = RankRows(rows.take(chosen.ravel()), is_real, np.diff(step_edges[:, 0]))
                yield taken.as_micro_batches(micro_batches)

    def _shuffled(
        self, batch_size: int, epochs: int, first_step: int
    ) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Yield each window's rows, their order, and its remaining steps' offsets in that order."""
        for number, (blocks, steps) in enumerate(self._windows(batch_size, epochs)):
            if first_step < steps:
                rows, order = self._read(blocks)
                if not self.test:
                    order = order[np.argsort(_shuffle_keys(len(order), self.seed, 1, number))]
                # Steps are of equal size, since a last step of a few rows would be a noisy update.
                yield rows, order, len(order) * np.arange(first_step, steps + 1) // steps
            first_step = max(first_step - steps, 0)

    def _windows(self, batch_size: int, epochs: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the blocks of each window, and its number of steps."""
        blocks = np.flatnonzero(self._counts)
        fitting = min(_WINDOW_BLOCKS, self._blocks_within(_WINDOW_VALUES))
        windows = -(-len(blocks) // max(fitting, 8 * batch_size // BLOCK_ROWS, 1))
        for epoch in range(epochs):
            drawn = blocks
            if not self.test:
                drawn = blocks[np.argsort(_shuffle_keys(len(blocks), self.seed, 2, epoch))]
            edges = [len(blocks) * window // windows for window in range(windows + 1)]
            for start, stop in itertools.pairwise(edges):
                window = drawn[start:stop]
                yield window, -(-int(self._counts[window].sum()) // batch_size)

    def _evenly_spaced_blocks(self, most: int | None) -> np.ndarray:
        blocks = np.flatnonzero(self._counts)
        return blocks[:: -(-len(blocks) // most) if most and len(blocks) else 1]

    def _blocks_within(self, values: int) -> int:
        """Return about how many blocks have `values` values together."""
        return values * len(self._counts) // self.spool.values

    def _read(self, blocks: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return the blocks' rows, and the positions of this split's rows among them."""
        sizes = np.minimum(self.spool.rows - blocks * BLOCK_ROWS, BLOCK_ROWS)[:, None]
        positions = np.arange(BLOCK_ROWS)
        exists = positions < sizes
        if self.random_split:
            keys = _shuffle_keys(BLOCK_ROWS, self.seed, 0, blocks[:, None])
            positions = np.argsort(np.where(exists, keys, np.iinfo(np.uint64).max))
        counts = self._counts[blocks, None]
        is_own = positions >= sizes - counts if self.test else positions < counts
        return self.spool.read(blocks), np.flatnonzero(is_own[exists])

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """The number of this split's rows in each block."""
        edges, rows = self.spool.block_edges(), self.spool.rows
        if self.random_split:
            tests_before = np.rint(edges * self.test_fraction).astype(np.int64)
        else:
            tests_before = np.maximum(edges - rows + round(rows * self.test_fraction), 0)
        return np.diff(tests_before if self.test else edges - tests_before)


def _shuffle_keys(count: int, *seeds: int | np.ndarray) -> np.ndarray:
    """Return `count` pseudo-random sort keys. NumPy's shuffle may change between its releases."""
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = mix(state + np.asarray(seed + 1, np.uint64))
    return mix(state + np.arange(count, dtype=np.uint64))
