"""Keeps a backward away from frozen tables, by changing what its kernels are given."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys_kernels._geometry import Geometry
from recsys_kernels._triton.plan import HistogramPlan, Plan, Route
from recsys_kernels._triton.records import FEATURE, ROWS, Record


class FrozenTables:
    """A frozen table's ids get `no_key`, as padding does, and its counts belong to no rows."""

    def __init__(self, plan: Plan, geometry: Geometry, tables: frozenset[int]) -> None:
        records = [Record(*fields) for fields in plan.all_features.records.tolist()]
        is_frozen = [table in tables for table in geometry.feature_tables]
        spans = {(r.first_key, r.first_key + r.rows) for r in records if is_frozen[r.feature]}
        edges = sorted(edge for span in spans for edge in span)
        device = plan.all_features.records.device
        self._edges = torch.tensor(edges, dtype=plan.key_dtype, device=device)
        self._no_key = plan.no_key
        by_feature = torch.tensor(is_frozen, device=device)
        self._histograms = {
            id(route): _without_rows(route.histogram, by_feature)
            for route in plan.routes
            if route.histogram
        }

    def keys(self, keys: Tensor) -> Tensor:
        """A key lies in a frozen table if it is past an odd number of edges."""
        edges_passed = torch.bucketize(keys, self._edges, right=True, out_int32=True)
        return keys.masked_fill((edges_passed & 1).bool(), self._no_key)

    def histogram(self, route: Route) -> HistogramPlan:
        return self._histograms[id(route)]


def _without_rows(histogram: HistogramPlan, is_frozen: Tensor) -> HistogramPlan:
    records = histogram.records.clone()
    records[:, ROWS.value].masked_fill_(is_frozen[records[:, FEATURE.value]], 0)
    return replace(histogram, records=records)
