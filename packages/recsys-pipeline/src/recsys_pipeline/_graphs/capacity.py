"""How many ids a graph has room for."""

import math
from collections.abc import Sequence

# Spare room costs sorting time, so it starts small, and widens each time that it was too little.
_MARGINS = (1 / 32, 1 / 8, 1 / 2)
_ALIGNMENT = 16
_FIRST_WINDOW = 256
_MOST_WASTE = 2


class Capacity:
    """Sizes that hold counts which drift or jump, and that change seldom."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._overflows, self._window = 0, _FIRST_WINDOW
        self._steps, self._peaks = 0, list(counts)
        self._resize(counts)

    def adapt(self, counts: Sequence[int]) -> bool:
        """Make `sizes` hold `counts`, and return whether they changed."""
        self._peaks = list(map(max, self._peaks, counts))
        self._steps += 1
        if any(count > size for count, size in zip(counts, self.sizes, strict=True)):
            self._overflows += 1
            self._resize(self._peaks, at_least=self.sizes)
            return True
        if self._steps < self._window:
            return False
        if sum(self.sizes) > _MOST_WASTE * sum(map(self._room_for, self._peaks)):
            self._window *= 4  # so that a jump which keeps coming back is kept room for
            self._resize(self._peaks)
            return True
        self._steps, self._peaks = 0, list(counts)
        return False

    def _resize(self, counts: Sequence[int], at_least: Sequence[int] | None = None) -> None:
        self.sizes: list[int] = list(map(max, map(self._room_for, counts), at_least or counts))
        self._steps, self._peaks = 0, [0] * len(counts)

    def _room_for(self, count: int) -> int:
        margin = _MARGINS[min(self._overflows, len(_MARGINS) - 1)]
        # The root covers the chance variation of a small count.
        room = count * (1 + margin) + 4 * math.sqrt(count) + 2 * _ALIGNMENT
        return math.ceil(room / _ALIGNMENT) * _ALIGNMENT
