"""Sizes a graph's buffers for ids, whose number differs from batch to batch."""

import math
from collections.abc import Sequence

# Unused capacity costs sorting time, so the margin starts small and widens after each overflow.
_MARGINS = (1 / 32, 1 / 8, 1 / 2)
_ALIGNMENT = 16
_FIRST_WINDOW = 256
_MAX_WASTE = 2


class Capacity:
    """Buffer sizes that cover counts which drift or jump, and that seldom change.

    Each change costs a new capture. The sizes grow at once when a count exceeds them, and shrink
    after a window of steps in which most of the capacity went unused.

    Args:
        counts: The first step's count for each buffer.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self._overflows, self._window = 0, _FIRST_WINDOW
        self._steps, self._peaks = 0, list(counts)
        self._resize(counts)

    def adapt(self, counts: Sequence[int]) -> bool:
        """Make `sizes` cover this step's `counts`, and return whether they changed."""
        self._peaks = list(map(max, self._peaks, counts))
        self._steps += 1
        if any(count > size for count, size in zip(counts, self.sizes, strict=True)):
            self._overflows += 1
            self._resize(self._peaks, at_least=self.sizes)
            return True
        if self._steps < self._window:
            return False
        if sum(self.sizes) > _MAX_WASTE * sum(map(self._size_for, self._peaks)):
            self._window *= 4  # A spike that keeps coming back will then keep its capacity.
            self._resize(self._peaks)
            return True
        self._steps, self._peaks = 0, list(counts)
        return False

    def _resize(self, counts: Sequence[int], at_least: Sequence[int] | None = None) -> None:
        self.sizes: list[int] = list(map(max, map(self._size_for, counts), at_least or counts))
        self._steps, self._peaks = 0, [0] * len(counts)

    def _size_for(self, count: int) -> int:
        margin = _MARGINS[min(self._overflows, len(_MARGINS) - 1)]
        # The square root covers the random variation of a small count.
        size = count * (1 + margin) + 4 * math.sqrt(count) + 2 * _ALIGNMENT
        return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
