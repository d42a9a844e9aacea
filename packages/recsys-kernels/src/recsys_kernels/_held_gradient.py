"""Holds the gradient of one table-batched embedding module (TBE) until a deferred update."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_kernels._backend import SCALARS, SCALE, Gradient, Storage
from recsys_kernels._batch import MAX_IDS
from recsys_kernels._common.contracts import ReplicaAverage
from recsys_kernels._engine import Engine, GradientSink
from recsys_kernels._options import Rates

_RATE_COUNT = len(Rates._fields)
# Each pass's values start on a multiple of this many elements, which allows vectorized loads.
_ALIGNMENT = 8


class TableOwner(Protocol):
    """What a `ModuleGradient` uses of its `LookupModule`."""

    _engine: Engine

    def _storage(self) -> Storage: ...

    def _rates(self) -> Rates: ...


class ModuleGradient(GradientSink):
    """One TBE's `HeldGradient`. That protocol documents the public attributes and methods.

    The gradient is kept per id, as backward produced it. It is sorted by row only when a step or a
    norm needs that, and scale factors are applied only then.
    """

    def __init__(self, module: TableOwner) -> None:
        self.claims = 0
        self.average: ReplicaAverage | None = None
        self.loss_scale: Tensor | None = None
        self.seed: int | None = None
        # Weak, because a cycle would keep the tables alive until the next garbage collection.
        self._module_ref = weakref.ref(module)
        self._buffer = GradientBuffer(module._engine.geometry.share_shift)
        self._recorded: list[Callable[[], None]] | None = None
        self.zero_grad()

    @property
    def _module(self) -> TableOwner:
        module = self._module_ref()
        assert module is not None, "the module of this gradient has been freed"
        return module

    @property
    def _engine(self) -> Engine:
        return self._module._engine

    @property
    def is_on(self) -> bool:
        return self.claims > 0 or self.average is not None

    def zero_grad(self) -> None:
        self._buffer.clear()
        self.passes = 0
        self.first_step: int | None = None
        self.is_applied = self.is_averaged = self.has_scaler = False
        self._was_ever_applied = False  # Unlike `is_applied`, a further pass does not reset it.
        self._is_captured = False  # Whether the passes were added inside a CUDA graph's capture.
        self._row_sums: Gradient | None = None  # Replaces the buffer after `sum_by_row`.
        self._sorted: Gradient | None = None
        self._factors: list[Tensor | float] = []  # From `scale`, and not yet applied.
        self._last_rates: Tensor | None = None

    def before_pass(self) -> None:
        if self.passes and not self.claims and self.average is not None and self._recorded is None:
            self.average.catch_up()

    def clamp(self, grad: Tensor, limit: float) -> Tensor:
        if self.average is not None and self.average.divides:
            limit *= self.average.replicas
        if self.loss_scale is None:
            return grad.clamp(-limit, limit)
        bound = limit * self.loss_scale
        return torch.where(grad.isfinite(), grad.clamp(-bound, bound), grad)

    def add(self, parts: Sequence[Gradient], scalars: Tensor | None = None) -> None:
        if self._recorded is not None:
            self._recorded.append(functools.partial(self.add, parts, scalars))
            return
        self._check_capture()
        self.before_pass()
        if self._row_sums is not None:
            self._buffer.add(self._row_sums)
        if self._factors:
            self._buffer.scale(self._scalars()[SCALE])
        self._row_sums, self._sorted, self._factors = None, None, []
        self._last_rates = None if scalars is None else scalars[:_RATE_COUNT]
        for part in parts:
            self._buffer.add(part)
        self._pin_rows()
        self.passes += 1
        self.is_applied = self.is_averaged = False

    def _pin_rows(self) -> None:
        """Keep dynamic tables from evicting the rows of the pass that is being added."""
        if (maps := self._engine.id_maps) is not None:
            first = maps.passes.first_needed
            self.first_step = first if self.first_step is None else min(first, self.first_step)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Callable[[], None]]]:
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def scale(self, factor: Tensor | float) -> None:
        """Multiply the passes so far. A tensor's value is read when the gradient is next used."""
        self._check_capture()
        if self.passes:
            self._factors.append(factor)

    def rates(self) -> Tensor:
        if self._last_rates is None:
            rates = self._module._rates()
            self._last_rates = torch.tensor(rates, device=self._engine.device).float()
        return self._last_rates

    def step(self) -> None:
        """Update the tables: at the current rates if there is a claim, and else at `rates()`.

        With no claim, a replica sync is applying the update that backward would have made.
        """
        self._average_over_replicas()
        if not self.passes:
            return
        module, engine = self._module, self._engine
        storage = module._storage()
        with engine.on_device():
            scalars = engine.begin_step(storage, module._rates())
            self._write_scale(scalars, self._replica_factor())
            if not self.claims:
                scalars[:_RATE_COUNT] = self.rates()
            if (gradient := self._sorted_gradient()) is not None:
                engine.reducer.update(storage, gradient, scalars, self.seed)
        if self._was_ever_applied and self.average is None:
            # A replica sync tracks only the rows of the passes since it last ran, and would miss
            # this update. A new version tells it that the tables have changed in another way.
            torch.autograd.graph.increment_version(storage.weights)
            if engine.host is not None:
                engine.host.note_update()
        self.is_applied = self._was_ever_applied = True

    def squared_norm(self, replicas: dist.ProcessGroup | None = None) -> Tensor:
        self._average_over_replicas()
        engine, count = self._engine, 1 if replicas is None else replicas.size()
        with engine.on_device():
            if replicas is not None and count > 1 and self.average is None:
                return self._mean_over(replicas).square().sum() / count
            if (gradient := self._sorted_gradient()) is None:
                return torch.zeros((), dtype=torch.float32, device=engine.device)
            scalars = self._scalars(self._replica_factor())
            return engine.reducer.squared_norm(gradient, scalars) / count

    def rows(self) -> Tensor:
        self._check_capture()
        if (gradient := self._row_sums or self._buffer.gradient()) is None:
            return torch.empty(0, dtype=torch.int64, device=self._engine.device)
        return self._engine.reducer.rows(gradient.keys)

    def sum_by_row(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        with self._engine.on_device():
            sums = self._sum_by_row(rows, counts)
        self._buffer.clear()
        self._row_sums = self._sorted = sums if len(rows) else None
        self._factors = []
        self._pin_rows()
        self.passes = max(self.passes, 1)  # A pass on another replica makes this one step too.
        return sums.values

    def _sum_by_row(self, rows: Tensor, counts: Sequence[int]) -> Gradient:
        gradient = self._sorted_gradient()
        return self._engine.reducer.sum_by_row(gradient, self._scalars(), rows, counts)

    def _average_over_replicas(self) -> None:
        self._check_capture()
        if self.average is not None and self.claims:
            self.average.compute()

    def _mean_over(self, replicas: dist.ProcessGroup) -> Tensor:
        """Return the replicas' mean gradient for each row that any of them has. Collective.

        Replicas that average their weights need this for the norm. Their own gradients stay.
        """
        own_rows = self.rows().unique().cpu()
        rows_by_replica = [own_rows] * replicas.size()
        dist.all_gather_object(rows_by_replica, own_rows, replicas)
        rows = torch.cat(rows_by_replica).unique()
        starts = torch.searchsorted(rows, rows.new_tensor(self._engine.geometry.first_rows))
        sums = self._sum_by_row(rows[: starts[-1]].to(self._engine.device), starts.diff().tolist())
        dist.all_reduce(sums.values, dist.ReduceOp.AVG, replicas)
        return sums.values

    def _sorted_gradient(self) -> Gradient | None:
        if self._sorted is None and (gradient := self._buffer.gradient()) is not None:
            self._sorted = self._engine.reducer.sort(gradient)
        return self._sorted

    def _replica_factor(self) -> int:
        """Return the factor that turns the replicas' mean into the gradient of 1D sharding."""
        return 1 if self.average is None or self.average.divides else self.average.replicas

    def _scalars(self, factor: int = 1) -> Tensor:
        """Return kernel scalars with only the scale set, which is all that a reduction reads."""
        scalars = torch.zeros(SCALARS, dtype=torch.float32, device=self._engine.device)
        self._write_scale(scalars, factor)
        return scalars

    def _write_scale(self, scalars: Tensor, factor: int) -> None:
        scalars[SCALE].fill_(math.prod(self._factors, start=factor))

    def _check_capture(self) -> None:
        """Raise if passes from outside a CUDA graph's capture are used inside it, or the reverse.

        A replay runs no Python, so this object would never learn of the replayed passes.
        """
        is_cuda = self._engine.device.type == "cuda"
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        if self.passes and is_capturing != self._is_captured:
            raise RuntimeError(
                "deferred gradients cannot enter or leave a CUDA graph: call zero_grad() first, "
                "and capture all of a step's backward passes together with its step(). A "
                "ModelParallel2D needs average='weights' inside a graph of your own"
            )
        self._is_captured = is_capturing


class GradientBuffer:
    """Concatenates the gradients of several backward passes into the gradient of one batch.

    It copies each one, because the caller or a CUDA graph may overwrite the original.
    """

    def __init__(self, share_shift: int) -> None:
        self._share_shift = share_shift
        self._vectors = [_GrowingVector() for _ in range(5)]
        self._keys, self._sources, self._values, self._weights, self._shares = self._vectors

    def add(self, part: Gradient) -> None:
        """Append `part`. Raises `ValueError` if the buffer would then have too many ids."""
        # A pass also starts on a multiple of `1 << share_shift`, to keep its shares apart.
        first_id, unit = self._keys.size, max(_ALIGNMENT, 1 << self._share_shift)
        first_value = -(-self._values.size // unit) * unit
        ids, values = first_id + len(part.keys), first_value + part.values.numel()
        if ids > MAX_IDS:
            raise ValueError(f"a module holds the gradients of at most {MAX_IDS:,} ids")
        self._keys.extend(first_id, ids, part.keys).copy_(part.keys)
        sources = part.sources if values < 2**31 else part.sources.long()
        torch.add(sources, first_value, out=self._sources.extend(first_id, ids, sources))
        new_values = self._values.extend(first_value, values, part.values)
        new_values.view(part.values.shape).copy_(part.values)
        self._weights.extend_factors(first_id, ids, part.weights)
        shift = self._share_shift
        self._shares.extend_factors(first_value >> shift, values >> shift, part.shares)

    def scale(self, factor: Tensor) -> None:
        """Multiply the passes so far, and not later ones, by a float32 scalar."""
        if self._weights.size:
            self._weights.contents().mul_(factor)
        elif self._keys.size:
            self._weights.extend(0, self._keys.size, factor).copy_(factor)

    def gradient(self) -> Gradient | None:
        """Return the passes as one gradient that shares the buffer's memory, or None if empty."""
        if not self._keys.size:
            return None
        return Gradient(
            self._keys.contents(),
            self._sources.contents(),
            self._values.contents(),
            self._weights.contents() if self._weights.size else None,
            self._shares.contents() if self._shares.size else None,
        )

    def clear(self) -> None:
        """Drop the passes and free their memory."""
        for vector in self._vectors:
            vector.clear()


class _GrowingVector:
    """A 1D tensor that grows at its end.

    After `clear` it starts with enough capacity for its previous size, so it is seldom moved.
    """

    def __init__(self) -> None:
        self.size = self._expected_size = 0
        self._data: Tensor | None = None

    def contents(self) -> Tensor:
        assert self._data is not None
        return self._data[: self.size]

    def extend(self, start: int, stop: int, like: Tensor) -> Tensor:
        """Grow to `stop` elements, and return those from `start` on, to be filled.

        The vector's dtype is promoted if it cannot represent the values of `like`.
        """
        data = self._data
        if data is None:
            data = like.new_empty(max(stop, self._expected_size))
        elif stop > len(data) or data.dtype != torch.promote_types(data.dtype, like.dtype):
            capacity = len(data) if stop <= len(data) else max(stop, 2 * len(data))
            data = data.new_empty(capacity, dtype=torch.promote_types(data.dtype, like.dtype))
            data[: self.size] = self.contents()
        self._data, self.size = data, stop
        return data[start:stop]

    def extend_factors(self, start: int, stop: int, factors: Tensor | None) -> None:
        """Append a pass's factors. None means ones, which are not stored while all are ones."""
        if factors is not None:
            previous_size = self.size
            self.extend(start, stop, factors).copy_(factors)
            if previous_size < start:
                self.contents()[previous_size:start] = 1
        elif self.size:
            self.extend(start, stop, self.contents()).fill_(1)

    def clear(self) -> None:
        if self.size:
            self._expected_size = self.size + self.size // 16  # Jagged batches differ a little.
        self._data, self.size = None, 0
