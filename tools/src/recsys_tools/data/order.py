"""Which rows train and which test, and which rank gets each at which step.

A step holds the same rows for any number of ranks, so a run can resume on another number.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys_tools.data.ids import mix
from recsys_tools.data.spool import BLOCK_ROWS, Spool, concatenate

# Rows are shuffled within a window of randomly drawn blocks, which is all that is in memory.
_WINDOW_BLOCKS, _WINDOW_VALUES = 256, 12_000_000


class Share(NamedTuple):
    """One rank's rows of a step; it may have none."""

    rows: pa.RecordBatch
    step_rows: int


@dataclass(frozen=True)
class Part:
    """The training rows or the test rows of a spool."""

    spool: Spool
    test: bool
    test_fraction: float
    random_split: bool = False
    seed: int = 0

    @property
    def rows(self) -> int:
        test_rows = self._test_rows_before(self.spool.rows)
        return test_rows if self.test else self.spool.rows - test_rows

    def blocks(self) -> list[int]:
        return [block for block in range(self.spool.blocks) if self._count(block)]

    def read(self, blocks: list[int]) -> Iterator[pa.RecordBatch]:
        with self.spool.open() as file:
            for block in blocks:
                rows, span = file.get_batch(block), self.spool.span(block)
                if self._count(block) < len(span):
                    places = np.arange(len(span))
                    if self.random_split:
                        places = _permutation(len(span), self.seed, 0, block)
                    first_test = len(span) - self._test_count(block)
                    rows = rows.filter(pa.array((places >= first_test) == self.test))
                yield rows

    def steps(self, batch_size: int, epochs: int = 1) -> int:
        return sum(steps for _, steps in self._windows(batch_size, epochs))

    def shares(
        self, batch_size: int, rank: int = 0, ranks: int = 1, epochs: int = 1, first_step: int = 0
    ) -> Iterator[Share]:
        """This rank's rows for each step: training rows shuffled, test rows in file order."""
        for number, (blocks, steps) in enumerate(self._windows(batch_size, epochs)):
            if first_step < steps:
                window = concatenate(list(self.read(blocks)))
                size = len(window)
                order = np.arange(size) if self.test else _permutation(size, self.seed, 1, number)
                # Steps are even, since a last step of a few rows would be a noisy update.
                for step in range(first_step, steps):
                    chosen = order[size * step // steps : size * (step + 1) // steps]
                    yield Share(window.take(chosen[rank::ranks]), len(chosen))
                del window
            first_step = max(first_step - steps, 0)

    def _windows(self, batch_size: int, epochs: int) -> Iterator[tuple[list[int], int]]:
        """The blocks of each window, and its number of steps."""
        blocks = np.array(self.blocks())
        fitting = min(_WINDOW_BLOCKS, _WINDOW_VALUES * self.spool.blocks // self.spool.values)
        windows = -(-len(blocks) // max(fitting, 8 * batch_size // BLOCK_ROWS, 1))
        for epoch in range(epochs):
            drawn = blocks if self.test else blocks[_permutation(len(blocks), self.seed, 2, epoch)]
            edges = [len(blocks) * window // windows for window in range(windows + 1)]
            for start, stop in itertools.pairwise(edges):
                window = drawn[start:stop].tolist()
                yield window, -(-sum(map(self._count, window)) // batch_size)

    def _count(self, block: int) -> int:
        test_rows = self._test_count(block)
        return test_rows if self.test else len(self.spool.span(block)) - test_rows

    def _test_count(self, block: int) -> int:
        span = self.spool.span(block)
        return self._test_rows_before(span.stop) - self._test_rows_before(span.start)

    def _test_rows_before(self, row: int) -> int:
        if self.random_split:
            return round(row * self.test_fraction)
        return max(0, row - self.spool.rows + round(self.spool.rows * self.test_fraction))


def _permutation(count: int, *keys: int) -> np.ndarray:
    """Made from our own hash, since NumPy may change its generators between releases."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = mix(state + np.uint64(key + 1))
    return np.argsort(mix(state + np.arange(count, dtype=np.uint64)))
