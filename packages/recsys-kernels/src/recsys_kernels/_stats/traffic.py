"""How well the cache serves each table in host memory, since the last report."""

from collections.abc import Callable

import torch

from recsys_kernels._backend import LOOKUPS, MISSES, WRITTEN_BACK
from recsys_kernels._engine import Engine

HIT_RATE = "tbe.cache_hit_rate"
FETCHED, WRITTEN = "tbe.fetched_bytes", "tbe.written_back_bytes"

Amounts = dict[tuple[str, str], float]  # By the event's name, and its table's.


class Traffic:
    def __init__(self, engine: Engine, shards: dict[str, list[int]]) -> None:
        """`shards` has the positions of each name's column-wise shards, which are added up."""
        self._engine, self._shards = engine, shards
        self._reported: torch.Tensor | int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Traffic, (self._engine, self._shards)  # A copy's counts start from zero.

    def take(self) -> Callable[[], Amounts]:
        """Call the result once, when the stream has got this far."""
        assert self._engine.host is not None
        totals = self._engine.host.traffic.to("cpu", non_blocking=True, copy=True)

        def read() -> Amounts:
            counts, self._reported = totals - self._reported, totals
            return self._amounts(counts.tolist())

        return read

    def _amounts(self, counts: list[list[int]]) -> Amounts:
        geometry, options = self._engine.geometry, self._engine.options
        states = options.optimizer.momentum1, options.optimizer.momentum2
        element_bytes = options.weights_dtype.itemsize + 4 * states.count("element")
        amounts: Amounts = {}
        for name, tables in self._shards.items():
            if not any(geometry.locations[table] for table in tables):
                continue
            ids, misses = (sum(counts[t][kind] for t in tables) for kind in (LOOKUPS, MISSES))
            if ids:
                amounts[HIT_RATE, name] = max(ids - misses, 0) / ids
            for event, kind in ((FETCHED, MISSES), (WRITTEN, WRITTEN_BACK)):
                elements = sum(counts[t][kind] * geometry.dims[t] for t in tables)
                amounts[event, name] = elements * element_bytes
        return amounts
