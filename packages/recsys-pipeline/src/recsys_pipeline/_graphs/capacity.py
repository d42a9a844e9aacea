"""Sizes a graph's buffers for counts that differ from batch to batch."""

import math
import operator
from collections.abc import Collection, Sequence

import numpy as np

# Unused capacity is sorted and sent, so the margin starts small and widens after each overflow.
_MARGINS = (1 / 32, 1 / 8, 1 / 2)
_ALIGNMENT = 16
_FIRST_WINDOW, _CHUNK = 256, 64
# A new capture is worth it only if it saves this share of the capacity, and this many elements.
_LEAST_SAVING, _LEAST_SAVED = 0.05, 128


class Capacity:
    """Buffer sizes that cover counts which drift or jump, and that seldom change.

    Each change costs a new capture. The sizes grow at once when a count exceeds them. After a
    window of steps they shrink to what the counts' spread in that window needs.

    Args:
        counts: The first step's count for each buffer.
        pins: Whether a buffer has no spare capacity for as long as its count stays the same.

    Attributes:
        sizes: The capacity of each buffer.
        pinned: The count of each buffer that has no spare capacity, by index.
    """

    def __init__(self, counts: Sequence[int], pins: bool = False) -> None:
        self.pinned = {index: count for index, count in enumerate(counts) if pins and count}
        self._overflows, self._window = 0, _FIRST_WINDOW
        self._latest = counts
        self._start_window()
        self._set_sizes([*map(self._size_for, counts)])

    def adapt(self, counts: Sequence[int]) -> bool:
        """Make `sizes` cover this step's `counts`, and return whether they changed."""
        self._latest = counts
        self._recent.append(counts)
        moved = [index for index, count in self.pinned.items() if counts[index] != count]
        if moved or not all(map(operator.le, counts, self.sizes)):
            self._overflows += not moved
            self._grow(moved)
            return True
        if len(self._recent) < _CHUNK:
            return False
        self._summarise()
        return self._steps >= self._window and self._shrink()

    def unpin(self, indices: Collection[int]) -> bool:
        """Give these buffers spare capacity, and return whether any had none."""
        if indices := self.pinned.keys() & indices:
            self._grow(indices)
        return bool(indices)

    def mean(self) -> list[float]:
        """Return each buffer's mean count in the current window."""
        self._summarise()
        return (self._sums / self._steps).tolist() if self._steps else list(self._latest)

    def _grow(self, unpinned: Collection[int]) -> None:
        self._summarise()
        for index in unpinned:
            del self.pinned[index]
        peaks = np.maximum(self._peaks, self._latest).tolist()
        self._set_sizes([*map(max, map(self._size_for, peaks), self.sizes)])
        self._start_window()

    def _shrink(self) -> bool:
        mean = self._sums / self._steps
        deviation = np.sqrt(np.maximum(self._squares / self._steps - mean**2, 0))
        needed = np.maximum(mean + 6 * deviation, self._peaks + (self._peaks - mean) / 4)
        sizes = [*map(min, map(_aligned, needed + 1), self.sizes)]
        self._start_window()
        if sum(self.sizes) - sum(sizes) < max(_LEAST_SAVING * sum(self.sizes), _LEAST_SAVED):
            return False
        self._window *= 4  # A spike that keeps coming back will then keep its capacity.
        self._set_sizes(sizes)
        return True

    def _set_sizes(self, sizes: list[int]) -> None:
        self.sizes = [self.pinned.get(index, size) for index, size in enumerate(sizes)]

    def _size_for(self, count: float) -> int:
        margin = _MARGINS[min(self._overflows, len(_MARGINS) - 1)]
        # The square root covers the random variation of a small count.
        return _aligned(count * (1 + margin) + 4 * math.sqrt(max(count, 0)) + 2 * _ALIGNMENT)

    def _start_window(self) -> None:
        self._recent: list[Sequence[int]] = []
        self._steps = 0
        self._sums = self._squares = self._peaks = np.zeros(len(self._latest))

    def _summarise(self) -> None:
        """Add the recent steps to the window's statistics. Each step would be too slow."""
        if self._recent:
            counts, self._recent = np.array(self._recent, dtype=np.float64), []
            self._steps += len(counts)
            self._sums = self._sums + counts.sum(0)
            self._squares = self._squares + (counts**2).sum(0)
            self._peaks = np.maximum(self._peaks, counts.max(0))


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
