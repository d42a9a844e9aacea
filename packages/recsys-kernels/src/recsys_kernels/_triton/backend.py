"""Launches the kernels of a forward and a backward, in order."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from recsys_kernels._backend import SCALARS, Gradient, Saved, Storage
from recsys_kernels._batch import Shape, VariableLayout, variable_layout
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._options import Options
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.gradients import OutputGradient, positions_of, weight_gradient
from recsys_kernels._triton.backward.reduce import reduce_and_update
from recsys_kernels._triton.backward.sort import KeySorter
from recsys_kernels._triton.backward.update import rounding_seed
from recsys_kernels._triton.bounds import (
    allocate_offsets,
    begin_forward,
    check_sequence_ids,
    shared_alarm,
)
from recsys_kernels._triton.dynamic import mapping
from recsys_kernels._triton.forward import copy_rows, pool
from recsys_kernels._triton.histogram import (
    count_and_pool,
    gradient_from_counts,
    update_from_counts,
)
from recsys_kernels._triton.host.slots import Ids
from recsys_kernels._triton.host.tables import HostTables, tables_of
from recsys_kernels._triton.plan import FrozenTables, Route, make_plan
from recsys_kernels._triton.reducer import TritonReducer
from recsys_kernels._triton.statistics import IdCounter

_Result = TypeVar("_Result")
_NO_BATCH = Shape(ids=0, bags=0, samples=0, output=(0,), sizes=None)


class TritonBackend:
    """The `Backend` for GPUs. That protocol documents the methods."""

    def __init__(self, geometry: Geometry, options: Options, device: torch.device) -> None:
        self._geometry = geometry
        self._options = options
        self._device = device
        self._pooled = options.pooling != "none"
        self._plan = make_plan(geometry, options, device)
        self._may_count = self._pooled and any(route.histogram for route in self._plan.routes)
        self._sorter = KeySorter(self._plan.no_key, self._plan.key_dtype, device)
        self.host = HostTables(geometry, self._plan, device) if geometry.host_locations else None
        self.reducer = TritonReducer(geometry, self._plan, options.rule, self._sorter, self.host)
        self._counter = IdCounter(self._plan, device)
        self._first_keys = torch.tensor(self._plan.first_keys, device=device)
        self._frozen: FrozenTables | None = None
        # Each is kept, since a CUDA graph that was captured with it may be replayed again.
        self._frozen_so_far: dict[frozenset[int], FrozenTables] = {}
        # An empty batch's one offset, and its count of faults.
        self._zero = torch.zeros(1, dtype=torch.int64, device=device)
        if options.bounds_check == "warning" and device.type == "cuda":
            self._alarm = shared_alarm()
        else:
            self._alarm = torch.zeros(1, dtype=torch.int64, device=device)

    def freeze(self, tables: frozenset[int]) -> None:
        if tables and tables not in self._frozen_so_far:
            self._frozen_so_far[tables] = FrozenTables(self._plan, self._geometry, tables)
        self._frozen = self._frozen_so_far.get(tables)

    def _route(self, shape: Shape, weighted: bool) -> Route:
        """Choose which features to count. Counts cannot carry per-sample weights, and need the
        same batch size for every feature."""
        counts = self._may_count and not weighted and shape.sizes is None
        return self._plan.routes[tiles.histogram_tier(shape.ids, shape.bags) if counts else 0]

    def _layout(self, shape: Shape) -> VariableLayout | None:
        return None if shape.sizes is None else variable_layout(self._geometry, shape, self._device)

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        route, device = self._route(shape, weighted), self._device
        scalars = torch.empty(SCALARS, dtype=torch.float32, device=device)
        keys = sources = shares = counts = offsets = None
        if route.gather and (training or not self._pooled):
            keys = torch.empty(shape.ids, dtype=self._plan.key_dtype, device=device)
        if route.gather and training and self._pooled:
            elements = math.prod(shape.output)
            source_dtype = torch.int32 if elements < 2**31 else torch.int64
            sources = torch.empty(shape.ids, dtype=source_dtype, device=device)
            if self._plan.traits.mean:
                shares = scalars.new_empty(elements // (1 << self._plan.share_shift))
            if weighted:
                offsets = allocate_offsets(shape, device)
        if route.histogram:
            bins = shape.samples * route.histogram.bins
            counts = torch.empty(bins, dtype=torch.int32, device=device)
        output = torch.empty(shape.output, dtype=self._options.output_dtype, device=device)
        return output, Saved(scalars, keys, sources, shares, counts, offsets)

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
        checks, tables = (faults, self._alarm), self._tables(storage, saved, seed=None)
        offsets = begin_forward(plan, shape, offsets, rates, storage.step, *checks, saved)
        if not output.numel():
            return
        layout = self._layout(shape)
        if self.host:
            ids = Ids(shape, indices, offsets, layout.first_bags if layout else None)
            self.host.begin_forward(storage, saved.scalars, ids)
        if not self._pooled:
            check_sequence_ids(plan, shape, indices, offsets, *checks, saved.keys)
            copy_rows(plan, tables, saved.keys, output)
            return
        if route.gather:
            inputs = layout, tables, indices, offsets, per_sample_weights
            for pool_pass in route.gather.pool_passes:
                pool(plan, pool_pass, shape, *inputs, *checks, output, saved)
        if route.histogram:
            counted = storage.weights, indices, offsets
            count_and_pool(plan, route.histogram, shape, *counted, *checks, output, saved)

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        # The kernel that starts a forward does this, so run it on an empty batch.
        zero, saved = self._zero, Saved(scalars)
        begin_forward(self._plan, _NO_BATCH, zero, rates, step, zero, self._alarm, saved)

    def weight_gradient(
        self, storage: Storage, shape: Shape, saved: Saved, grad: Tensor, wanted: Tensor | None
    ) -> Tensor:
        keys = saved.keys
        if wanted is not None:
            keys = keys.masked_fill(
                (wanted == 0)[self._feature_of_each_id(shape, saved)], self._plan.no_key
            )
        gradients = self._output_gradient(saved, self._loadable_gradient(grad), saved.sources, None)
        tables = self._tables(storage, saved, seed=None)
        kernels = partial(weight_gradient, self._plan, tables, keys, gradients)
        return self._run_backward(storage, saved, kernels, writes=False)

    def _feature_of_each_id(self, shape: Shape, saved: Saved) -> Tensor:
        if layout := self._layout(shape):
            ends = saved.offsets[layout.first_bags[1:]]
        else:
            ends = saved.offsets[shape.samples : shape.bags + 1 : shape.samples].contiguous()
        return torch.bucketize(positions_of(saved.keys), ends, right=True, out_int32=True)

    def update(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        per_sample_weights: Tensor | None,
    ) -> None:
        plan, route = self._plan, self._route(shape, per_sample_weights is not None)
        seed = rounding_seed(grad) if plan.traits.stochastic_rounding else None
        grad, rule = self._loadable_gradient(grad), self._options.rule
        tables, frozen = self._tables(storage, saved, seed), self._frozen
        if route.histogram:
            histogram = frozen.histogram(route) if frozen else route.histogram
            update_from_counts(plan, histogram, shape, rule, tables, saved.counts, grad)
        if route.gather:
            keys = frozen.keys(saved.keys) if frozen else saved.keys
            sources = saved.sources if self._pooled else None
            if sources is not None and per_sample_weights is None and sources.dtype == torch.int32:
                (keys, payload), sources = self._sorter.sort(keys, sources), None
            else:
                keys, payload = self._sorter.sort(keys, positions_of(keys))
            gradients = self._output_gradient(saved, grad, sources, per_sample_weights)
            passes = route.gather.reduce_passes
            kernels = partial(
                reduce_and_update, plan, passes, rule, tables, keys, payload, gradients
            )
            self._run_backward(storage, saved, kernels, writes=True)

    def gradient(
        self, shape: Shape, saved: Saved, grad: Tensor, per_sample_weights: Tensor | None
    ) -> list[Gradient]:
        plan, route = self._plan, self._route(shape, per_sample_weights is not None)
        parts, frozen = [], self._frozen
        if route.histogram:
            histogram = frozen.histogram(route) if frozen else route.histogram
            counted = saved.counts, self._loadable_gradient(grad)
            parts.append(gradient_from_counts(plan, histogram, shape, *counted))
        if route.gather:
            keys, sources = frozen.keys(saved.keys) if frozen else saved.keys, saved.sources
            if not self._pooled:
                sources = positions_of(keys)
                sources = (sources if grad.numel() < 2**31 else sources.long()).mul_(plan.widest)
            shares = saved.shares if plan.traits.mean else None
            parts.append(Gradient(keys, sources, grad, per_sample_weights, shares))
        return parts

    def find_rows(
        self, maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool
    ) -> None:
        mapping.look_up(maps, batch, rows, counts_unknown)

    def assign_rows(
        self,
        storage: Storage,
        maps: MapTensors,
        batch: RawBatch,
        rows: Tensor,
        pins: Pins,
        counts_times: bool,
    ) -> None:
        start = mapping.assign(maps, batch, rows, pins, counts_times)

        def start_rows() -> None:
            start(tables_of(self._plan, storage, self.host), self._first_keys, self._plan.traits)

        if self.host is None:
            start_rows()
        else:
            self.host.use_rows(storage, start_rows, writes=True)

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        layout = self._layout(shape)
        first_bags = None if layout is None else layout.first_bags
        return self._counter.count(shape, first_bags, indices, offsets)

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        self._counter.prepare(shape, indices, offsets)

    def _tables(self, storage: Storage, saved: Saved, seed: Tensor | None) -> TableTensors:
        return tables_of(self._plan, storage, self.host, saved.scalars, seed)

    def _run_backward(
        self, storage: Storage, saved: Saved, kernels: Callable[[], _Result], writes: bool
    ) -> _Result:
        if self.host is None:
            return kernels()
        return self.host.backward(storage, saved.scalars, kernels, writes)

    def _output_gradient(
        self, saved: Saved, grad: Tensor, sources: Tensor | None, weights: Tensor | None
    ) -> OutputGradient:
        width = grad.shape[-1]
        gap = grad.stride(0) - width if grad.dim() == 2 else 0
        shares = saved.shares if self._plan.traits.mean else None
        return OutputGradient(grad, width, gap, sources, weights, shares, self._plan.share_shift)

    def _loadable_gradient(self, grad: Tensor) -> Tensor:
        """Return `grad`, or a contiguous copy if kernels cannot read it where it is. They can read
        a slice of a wider gradient, if its rows allow wide loads and an int32 reaches them."""
        stride = grad.stride(0)
        if grad.dim() == 1 or stride == grad.shape[1]:
            rows_are_aligned = True
        else:
            rows_are_aligned = stride % self._plan.traits.align == 0 and stride * len(grad) < 2**31
        if rows_are_aligned and grad.stride(-1) == 1 and grad.data_ptr() % 16 == 0:
            return grad
        return grad.new_empty(grad.shape).copy_(grad)
