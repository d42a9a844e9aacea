"""The backend for GPUs: one module's plan, scripts and host tables."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from recsys_kernels._backend import Gradient, Saved, Storage
from recsys_kernels._batch import Shape, blocks_of, first_bags_of
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._options import Options
from recsys_kernels._triton import steps
from recsys_kernels._triton.backward.gradients import positions_of, weight_gradient
from recsys_kernels._triton.backward.sort import KeySorter
from recsys_kernels._triton.backward.update import rounding_seed
from recsys_kernels._triton.bounds import begin_forward, shared_alarm
from recsys_kernels._triton.dynamic import mapping
from recsys_kernels._triton.histogram import gradient_from_counts
from recsys_kernels._triton.host.tables import HostTables, tables_of
from recsys_kernels._triton.launch import Scripted
from recsys_kernels._triton.plan import FrozenTables, Plan, make_plan
from recsys_kernels._triton.reducer import TritonReducer
from recsys_kernels._triton.statistics import IdCounter

_NO_BATCH = Shape(ids=0, bags=0, samples=0, output=(0,), sizes=None)


class TritonBackend:
    """The `Backend` for GPUs. That protocol documents the methods."""

    def __init__(self, geometry: Geometry, options: Options, device: torch.device) -> None:
        self._geometry = geometry
        self._options = options
        self._device = device
        self._pooled = options.pooling != "none"
        self._plan = make_plan(geometry, options, device)
        self._sorter = KeySorter(self._plan.no_key, self._plan.key_dtype, device, self._plan.pdl)
        self.host = HostTables(geometry, self._plan, device) if geometry.host_locations else None
        self.reducer = TritonReducer(geometry, self._plan, options.rule, self._sorter, self.host)
        self._forward = steps.forward if self.host else Scripted(steps.forward)
        self._update = steps.update if self.host else Scripted(steps.update)
        self._advance, self._find_rows = Scripted(_advance_step), Scripted(mapping.look_up)
        self._assign_rows = Scripted(mapping.assign)
        self._has_trained = False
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

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        like = torch.empty(0, device=self._device)
        return steps.allocate(self._plan, like, shape, weighted, training)

    def forward(
        self,
        storage: Storage,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        rates: Tensor,
        faults: Tensor,
        training: bool,
    ) -> tuple[Tensor, Saved]:
        if training and not (self._has_trained or shape.is_deferred):
            self._has_trained = True
            self._prepare_update(storage, shape, per_sample_weights)
        blocks = None if shape.sizes is None else blocks_of(self._geometry, shape, self._device)
        batch = shape, blocks, indices, offsets, per_sample_weights
        checks = faults, self._alarm
        plan, sorter = self._plan, self._sorter
        return self._forward(plan, self.host, sorter, storage, *batch, rates, checks, training)

    def _prepare_update(self, storage: Storage, shape: Shape, weights: Tensor | None) -> None:
        """Let the backward's kernels compile while the forward's do."""
        if isinstance(self._update, Scripted) and shape.ids and shape.bags:
            plan, unread = self._plan, torch.empty(1, dtype=torch.int64, device="meta")
            grad, saved = steps.allocate(plan, unread, shape, weights is not None, True)
            constants = plan, None, self._options.rule, self._sorter, None
            seed = unread if plan.traits.stochastic_rounding else None
            self._update.prepare(*constants, storage, shape, saved, grad, weights, seed)

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        self._advance(self._plan, self._zero, self._alarm, step, rates, scalars)

    def weight_gradient(
        self, storage: Storage, shape: Shape, saved: Saved, grad: Tensor, wanted: Tensor | None
    ) -> Tensor:
        keys = saved.keys
        if wanted is not None:
            keys = keys.masked_fill(
                (wanted == 0)[self._feature_of_each_id(shape, saved)], self._plan.no_key
            )
        plan, grad = self._plan, self._loadable_gradient(grad)
        gradients = steps.output_gradient(plan, saved, grad, saved.sources, None)
        tables = tables_of(plan, storage, self.host, saved.scalars)
        kernels = partial(weight_gradient, plan, tables, keys, gradients)
        if self.host is None:
            return kernels()
        return self.host.backward(storage, saved.scalars, kernels, writes=False)

    def _feature_of_each_id(self, shape: Shape, saved: Saved) -> Tensor:
        if (first_bags := first_bags_of(self._geometry, shape, self._device)) is not None:
            ends = saved.offsets[first_bags[1:]]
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
        plan, frozen = self._plan, self._frozen
        seed = rounding_seed(grad) if plan.traits.stochastic_rounding else None
        if frozen and steps.route_of(plan, shape, per_sample_weights is not None).gather:
            saved = saved._replace(keys=frozen.keys(saved.keys))
        constants = plan, self.host, self._options.rule, self._sorter, frozen
        grad = self._loadable_gradient(grad)
        self._update(*constants, storage, shape, saved, grad, per_sample_weights, seed)

    def gradient(
        self, shape: Shape, saved: Saved, grad: Tensor, per_sample_weights: Tensor | None
    ) -> list[Gradient]:
        plan, route = self._plan, steps.route_of(self._plan, shape, per_sample_weights is not None)
        parts, frozen = [], self._frozen
        if route.histogram:
            histogram = frozen.histogram(route) if frozen else route.histogram
            counted = saved.counts, self._loadable_gradient(grad)
            parts.append(gradient_from_counts(plan, histogram, shape, *counted))
        if route.gather:
            keys, sources = frozen.keys(saved.keys) if frozen else saved.keys, saved.sources
            if not self._pooled:
                sources = sources if steps.sorts_early(plan, shape) else positions_of(keys)
                sources = (sources if grad.numel() < 2**31 else sources.long()) * plan.widest
            shares = saved.shares if plan.traits.mean else None
            parts.append(Gradient(keys, sources, grad, per_sample_weights, shares))
        return parts

    def find_rows(
        self, maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool
    ) -> None:
        self._find_rows(maps, batch, rows, counts_unknown, self._plan.pdl)

    def assign_rows(
        self,
        storage: Storage,
        maps: MapTensors,
        batch: RawBatch,
        rows: Tensor,
        pins: Pins,
        counts_times: bool,
    ) -> None:
        def assign() -> None:
            tables = tables_of(self._plan, storage, self.host), self._first_keys
            self._assign_rows(self._plan, *tables, maps, batch, rows, pins, counts_times)

        if self.host is None:
            assign()
        else:
            self.host.use_rows(storage, assign, writes=True)

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        first_bags = first_bags_of(self._geometry, shape, self._device)
        return self._counter.count(shape, first_bags, indices, offsets)

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        self._counter.prepare(shape, indices, offsets)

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


def _advance_step(
    plan: Plan, zero: Tensor, alarm: Tensor, step: Tensor, rates: Tensor, scalars: Tensor
) -> None:
    # The kernel that starts a forward does this, so run it on an empty batch.
    begin_forward(plan, _NO_BATCH, zero, rates, step, zero, alarm, Saved(scalars))
