"""The statistics of dynamic tables: their fill, and how many ids came, went or got no row."""

from collections.abc import Callable

import torch

from recsys_kernels import _id_layout as layout
from recsys_kernels._dynamic.maps import IdMaps
from recsys_kernels._stats.traffic import Amounts

FILL = "tbe.fill"
EVENTS = {
    "tbe.inserted_ids": layout.INSERTED,
    "tbe.evicted_ids": layout.EVICTED,
    "tbe.turned_away_ids": layout.TURNED_AWAY,
    "tbe.unknown_ids": layout.UNKNOWN,
}


class Turnover:
    """Turns the running counts of a module's maps into amounts since the last report.

    Stored pickles name this class.
    """

    def __init__(self, maps: IdMaps) -> None:
        self._maps = maps
        # Column-wise shards have the same ids, so one stands for all.
        self._tables = {shard.name: table for table, shard in maps.shards.items()}
        self._reported: torch.Tensor | int = 0

    def take(self) -> Callable[[], Amounts]:
        """Start copying the counts to the host. Call the result once the stream has done that."""
        maps, specs = self._maps.tensors(), self._maps.specs
        totals = torch.cat([maps.counts, maps.status[:, layout.FILLED, None]], 1)
        for table in self._tables.values():
            if (spec := specs[table]).expire_after:
                stamps = maps.records.view(torch.int32)[spec.first_row :][: spec.rows, 2]
                last_expired = (maps.status[table, layout.CLOCK] - spec.expire_after).clamp(min=0)
                totals[table, -1] = (stamps > last_expired).count_nonzero()
        totals = totals.to("cpu", non_blocking=True)

        def read() -> Amounts:
            counts, self._reported = (totals - self._reported).tolist(), totals
            amounts: Amounts = {}
            for name, table in self._tables.items():
                amounts[FILL, name] = int(totals[table, -1]) / max(specs[table].rows, 1)
                amounts |= {(event, name): counts[table][at] for event, at in EVENTS.items()}
            return amounts

        return read
