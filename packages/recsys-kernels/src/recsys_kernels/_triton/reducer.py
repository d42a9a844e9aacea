"""Sums a held gradient by row, with the backward's kernels.

What becomes of each row's sum depends on the rule that they are given: the optimizer's, one that
stores its squared norm, or one that stores the sum itself.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from recsys_kernels._backend import Gradient, Storage
from recsys_kernels._geometry import Geometry
from recsys_kernels._optimizers import Rule, keep_gradient, keep_square
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.gradients import OutputGradient
from recsys_kernels._triton.backward.reduce import reduce_and_update
from recsys_kernels._triton.backward.sort import KeySorter
from recsys_kernels._triton.backward.update import rounding_seed
from recsys_kernels._triton.host.tables import HostTables, tables_of
from recsys_kernels._triton.plan import Page, Plan, ReducePass

_NO_OPTIMIZER = {
    "momentum1": "",
    "momentum2": "",
    "limits_norm": False,
    "stochastic_rounding": False,
    "on_host": False,
}


class TritonReducer:
    """The `Reducer` of the Triton backend. That protocol documents the methods."""

    def __init__(
        self, geometry: Geometry, plan: Plan, rule: Rule, sorter: KeySorter, host: HostTables | None
    ) -> None:
        def plan_with(**changes: object) -> Plan:
            # In a held gradient every id has a source, as under pooling.
            traits = vars(plan.traits) | {"pooled": True, "scaled": True} | changes
            return replace(plan, traits=tiles.shared_traits(**traits))

        self._geometry, self._rule, self._sorter, self._host = geometry, rule, sorter, host
        self._plan, self._sum_plan = plan_with(), plan_with(**_NO_OPTIMIZER)
        self._norm_plan = plan_with(**_NO_OPTIMIZER | {"momentum1": "row", "norm_only": True})
        device = plan.all_features.records.device
        to_keys = map(operator.sub, plan.first_keys, geometry.first_rows)
        self._row_ends = torch.tensor(geometry.first_rows[1:], device=device)
        self._to_keys = torch.tensor(list(to_keys), device=device)

    def sort(self, gradient: Gradient) -> Gradient:
        if gradient.weights is None and gradient.sources.dtype == torch.int32:
            keys, sources = self._sorter.sort(gradient.keys, gradient.sources)
            return gradient._replace(keys=keys, sources=sources)
        keys, order = self._sorter.sort(gradient.keys)
        return gradient._replace(keys=keys, order=order)

    def rows(self, keys: Tensor) -> Tensor:
        plan, rows = self._plan, keys.long()
        if plan.page_table is None:
            return rows
        rows = rows + self._page_field(rows.clamp(max=plan.no_key - 1), "row_base")
        return rows.masked_fill_(keys == plan.no_key, self._geometry.first_rows[-1])

    def keys(self, rows: Tensor) -> Tensor:
        """Return the keys of `rows`, which are numbered among all of the module's rows."""
        if self._plan.page_table is not None:
            rows = rows + self._to_keys[torch.bucketize(rows, self._row_ends, right=True)]
        return rows.to(self._plan.key_dtype)

    def squared_norm(self, gradient: Gradient, scalars: Tensor) -> Tensor:
        plan, squares = self._norm_plan, scalars.new_zeros(len(gradient.keys))
        tables = TableTensors(
            squares, squares, None, plan.page_table, plan.page_shift, scalars, None
        )
        self._reduce(plan, keep_square, tables, gradient)
        return squares.sum()

    def update(
        self, storage: Storage, gradient: Gradient, scalars: Tensor, seed: int | None
    ) -> None:
        plan, host = self._plan, self._host
        noise = rounding_seed(scalars, seed) if plan.traits.stochastic_rounding else None
        tables = tables_of(plan, storage, host, scalars, noise)
        kernels = functools.partial(self._reduce, plan, self._rule, tables, gradient)
        if host is None:
            kernels()
        else:
            host.deferred_update(storage, gradient.keys, kernels)

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        # The sums are the rows of a temporary table, whose keys are their positions in `rows`.
        plan, pages = self._sum_plan, None
        values = scalars.new_zeros(sum(map(operator.mul, counts, self._geometry.dims)))
        positions = torch.arange(len(rows), device=rows.device)
        if plan.page_table is None:
            keys, sources = self.keys(rows), positions * plan.traits.dim
        else:
            keys = self.keys(rows).sort().values
            dims = self._page_field(keys, "dim")
            sources = dims.cumsum(0) - dims
            # A page for each key. Nothing reads its row number, since there is no state.
            pages = torch.stack([sources - positions * dims, positions, dims, positions], 1)

        def position_of(wanted: Tensor) -> Tensor:
            return torch.searchsorted(keys, wanted, out_int32=keys.dtype == torch.int32)

        if gradient is not None and len(rows):
            passes = plan.all_features.reduce_passes
            passes = tuple(replace(old, first_keys=position_of(old.first_keys)) for old in passes)
            tables = TableTensors(values, None, None, pages, 0, scalars, None)
            renumbered = gradient._replace(keys=position_of(gradient.keys))
            self._reduce(plan, keep_gradient, tables, renumbered, passes)
        if len(values) < 2**31:
            return Gradient(keys, sources.int(), values)
        return Gradient(keys, sources, values, order=positions.int())

    def _page_field(self, keys: Tensor, field: str) -> Tensor:
        assert self._plan.page_table is not None
        column = self._plan.page_table[:, Page._fields.index(field)]
        return column.index_select(0, keys >> self._plan.page_shift)

    def _reduce(
        self,
        plan: Plan,
        rule: Rule,
        tables: TableTensors,
        gradient: Gradient,
        passes: tuple[ReducePass, ...] = (),
    ) -> None:
        keys, sources, values, weights, shares, order = gradient
        payload, indirect = (sources, None) if order is None else (order, sources)
        gradients = OutputGradient(values, 1, 0, indirect, weights, shares, plan.share_shift)
        passes = passes or plan.all_features.reduce_passes
        reduce_and_update(plan, passes, rule, tables, keys, payload, gradients)
