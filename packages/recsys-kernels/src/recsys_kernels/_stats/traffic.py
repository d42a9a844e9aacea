"""The cache statistics of host tables: the hit rate, and the bytes that crossed PCIe."""

from collections.abc import Callable

import torch

from recsys_kernels._backend import LOOKUPS, MISSES, WRITTEN_BACK
from recsys_kernels._engine import Engine

HIT_RATE = "tbe.cache_hit_rate"
FETCHED, WRITTEN = "tbe.fetched_bytes", "tbe.written_back_bytes"

Amounts = dict[tuple[str, str], float]  # By event name and table name.


class Traffic:
    """Turns a module's cumulative cache counters into amounts since the last report.

    `shards` maps each table name to the indices of its column-wise shards, which are added up.
    Stored pickles name this class.
    """

    def __init__(self, engine: Engine, shards: dict[str, list[int]]) -> None:
        self._engine, self._shards = engine, shards
        self._reported: torch.Tensor | int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Traffic, (self._engine, self._shards)  # A copy's counts start from zero.

    def take(self) -> Callable[[], Amounts]:
        """Start copying the counters to the host, and return a function that gives the amounts.

        Call that function once, after the stream has done the copy.
        """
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
