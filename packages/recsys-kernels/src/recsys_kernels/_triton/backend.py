"""Which kernels a forward and a backward launch, and in what order."""

from collections.abc import Callable

import torch
from torch import Tensor

from recsys_kernels._backend import Saved, Storage
from recsys_kernels._batch import Shape, VariableLayout, variable_layout
from recsys_kernels._geometry import Geometry
from recsys_kernels._options import Options
from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.histogram import update_from_counts
from recsys_kernels._triton.backward.reduce import reduce_and_update
from recsys_kernels._triton.backward.sources import find_sources
from recsys_kernels._triton.backward.update import Tables
from recsys_kernels._triton.backward.weight_grad import row_products
from recsys_kernels._triton.faults import shared_alarm
from recsys_kernels._triton.forward.bounds import (
    begin_forward,
    check_sequence_ids,
    scalars_and_carries,
)
from recsys_kernels._triton.forward.histogram import count_and_pool
from recsys_kernels._triton.forward.pool import pool
from recsys_kernels._triton.forward.sequence import copy_rows
from recsys_kernels._triton.frozen import FrozenTables
from recsys_kernels._triton.plan import Route, make_plan
from recsys_kernels._triton.statistics import IdCounter


class TritonBackend:
    def __init__(self, geometry: Geometry, options: Options, device: torch.device) -> None:
        self._geometry = geometry
        self._options = options
        self._device = device
        self._pooled = options.pooling != "none"
        self._plan = make_plan(geometry, options, device)
        self._may_count = self._pooled and any(route.histogram for route in self._plan.routes)
        self._counter = IdCounter(self._plan, device)
        self._frozen: FrozenTables | None = None
        # Each is kept, since a CUDA graph that was captured with it may be replayed again.
        self._frozen_so_far: dict[frozenset[int], FrozenTables] = {}
        if options.bounds_check == "warning" and device.type == "cuda":
            self._alarm = shared_alarm()
        else:
            self._alarm = torch.zeros(1, dtype=torch.int64, device=device)

    def freeze(self, tables: frozenset[int]) -> None:
        if tables and tables not in self._frozen_so_far:
            self._frozen_so_far[tables] = FrozenTables(self._plan, self._geometry, tables)
        self._frozen = self._frozen_so_far.get(tables)

    def _route(self, shape: Shape, weighted: bool) -> Route:
        """Counts carry no weights, and take the same room for every feature's batch."""
        counts = self._may_count and not weighted and shape.sizes is None
        return self._plan.routes[tiles.histogram_tier(shape.ids, shape.bags) if counts else 0]

    def _layout(self, shape: Shape) -> VariableLayout | None:
        return None if shape.sizes is None else variable_layout(self._geometry, shape, self._device)

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        route, device = self._route(shape, weighted), self._device
        scalars = torch.empty(scalars_and_carries(shape.bags), dtype=torch.float32, device=device)
        keys = counts = None
        if route.gather and (training or not self._pooled):
            keys = torch.empty(shape.ids, dtype=self._plan.key_dtype, device=device)
        if route.histogram:
            bins = shape.samples * route.histogram.bins
            counts = torch.empty(bins, dtype=torch.int32, device=device)
        output = torch.empty(shape.output, dtype=self._options.output_dtype, device=device)
        return output, Saved(scalars, keys, counts)

    def forward(
        self,
        storage: Storage,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        rates: Tensor,
        faults: Tensor,
        output: Tensor,
        saved: Saved,
    ) -> None:
        plan, route = self._plan, self._route(shape, per_sample_weights is not None)
        weights, checks = storage.weights, (faults, self._alarm)
        offsets = begin_forward(plan, shape, offsets, rates, storage.step, *checks, saved)
        if not output.numel():
            return
        if not self._pooled:
            check_sequence_ids(plan, shape, indices, offsets, *checks, saved.keys)
            copy_rows(plan, weights, saved.keys, output)
            return
        if route.gather:
            inputs = self._layout(shape), weights, indices, offsets, per_sample_weights
            pool(plan, route.gather, shape, *inputs, *checks, output, saved.keys)
        if route.histogram:
            counted = weights, indices, offsets
            count_and_pool(plan, route.histogram, shape, *counted, *checks, output, saved)

    def weight_gradient(
        self,
        storage: Storage,
        shape: Shape,
        offsets: Tensor,
        saved: Saved,
        grad: Tensor,
        wanted: Tensor | None,
    ) -> Tensor:
        plan, gather, grad = self._plan, self._plan.all_features, self._readable(grad)
        wanted = None if wanted is None else wanted.contiguous()
        sources, factors = find_sources(
            plan, gather, shape, self._layout(shape), offsets, saved.scalars, grad, None, wanted
        )
        tables = self._tables(storage, saved, seed=None)
        return row_products(plan, tables, saved.keys, sources, factors, grad)

    def update(
        self,
        storage: Storage,
        shape: Shape,
        offsets: Tensor,
        saved: Saved,
        grad: Tensor,
        per_sample_weights: Tensor | None,
    ) -> None:
        plan, route = self._plan, self._route(shape, per_sample_weights is not None)
        seed = None
        if plan.traits.stochastic_rounding:
            # Drawn on the device from torch's generator, which a replayed graph advances too.
            seed = torch.empty(1, dtype=torch.int64, device=self._device).random_()
        grad, rule = self._readable(grad), self._options.rule
        tables, frozen = self._tables(storage, saved, seed), self._frozen
        if route.histogram:
            histogram = frozen.histogram(route) if frozen else route.histogram
            update_from_counts(plan, histogram, shape, rule, tables, saved.counts, grad)
        if route.gather:
            keys, order = (frozen.keys(saved.keys) if frozen else saved.keys).sort(stable=True)
            # Found after the sort, whose scratch is the peak of the step's memory.
            sources = factors = None
            if self._pooled:
                inputs = self._layout(shape), offsets, saved.scalars, grad, per_sample_weights
                sources, factors = find_sources(plan, route.gather, shape, *inputs)
            for classes in route.gather.passes:
                reduce_and_update(plan, classes, rule, tables, keys, order, sources, factors, grad)

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        layout = self._layout(shape)
        first_bags = None if layout is None else layout.first_bags
        return self._counter.count(shape, first_bags, indices, offsets)

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        self._counter.prepare(shape, indices, offsets)

    def _tables(self, storage: Storage, saved: Saved, seed: Tensor | None) -> Tables:
        state = storage.weights, storage.momentum1, storage.momentum2
        return Tables(*state, self._plan.page_table, self._plan.page_shift, saved.scalars, seed)

    def _readable(self, grad: Tensor) -> Tensor:
        """A slice of a wider gradient is read where it lies, if its rows allow wide loads."""
        rows_are_aligned = grad.dim() == 1 or grad.stride(0) % self._plan.traits.align == 0
        if grad.stride(-1) == 1 and rows_are_aligned and grad.data_ptr() % 16 == 0:
            return grad
        return grad.new_empty(grad.shape).copy_(grad)
