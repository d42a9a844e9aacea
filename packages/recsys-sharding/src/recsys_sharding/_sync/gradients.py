"""Average the gradients that replicas hold, so that each applies the same update."""

import functools
import operator
import random
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor

from recsys_sharding._all_reduce import Piece
from recsys_sharding._sync.watch import Watch

_LAST_BIT = 59  # Kernels from here on share a bit of the mask.


class HeldGradients:
    """The gradients that one exchange averages: those of the kernels that hold theirs."""

    def __init__(self, watches: list[Watch]) -> None:
        self.held = {watch: held for watch in watches if (held := watch.averaged_gradient)}
        self.tables = {table for watch in self.held for table in watch.tables}
        self._bits = {watch: 1 << min(place, _LAST_BIT) for place, watch in enumerate(self.held)}
        self._pending = {w: h for w, h in self.held.items() if h.passes and not h.is_averaged}
        self.mask = sum({self._bits[watch] for watch in self._pending})  # Of those with a new pass.

    def were_expected(self, passes: dict[Watch, int]) -> bool:
        """Whether these are exactly the held passes. A row that none reached must not change."""
        return all(
            passes.get(watch, 0) == (watch in self._pending) * held.passes
            and not watch.has_unexpected_pass
            for watch, held in self.held.items()
        )

    def rows(self) -> list[Tensor]:
        """The row of each id that has a new gradient."""
        return [watch.held_rows(held) for watch, held in self._pending.items()]

    def sums(
        self,
        rows: Tensor,
        cuts: list[int],
        masks: list[int],
        group: dist.ProcessGroup,
        noise: random.Random,
    ) -> Iterator[Piece]:
        """Sum each gradient by the agreed `rows`, to be averaged in place. Collective.

        Table t's rows are `rows[cuts[t] : cuts[t + 1]]`, and `masks` has each replica's `mask`.
        """
        anywhere = functools.reduce(operator.or_, masks)
        for watch, held in self.held.items():
            if not anywhere & self._bits[watch]:
                continue
            has_pass = [bool(mask & self._bits[watch]) for mask in masks]
            if not all(has_pass):  # A replica with no pass may have moved on to another rate.
                dist.broadcast(held.rates(), group=group, group_src=has_pass.index(True))
            own_rows = rows[cuts[watch.tables.start] : cuts[watch.tables.stop]]
            counts = [cuts[table + 1] - cuts[table] for table in watch.tables]
            sums = held.sum_by_row(own_rows - watch.own_rows.start, counts)
            held.seed = noise.getrandbits(63)
            yield Piece(sums)
