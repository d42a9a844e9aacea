"""One module's gradient, between its backward passes and its step."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_kernels._backend import SCALARS, SCALE, Gradient
from recsys_kernels._common.contracts import ReplicaAverage
from recsys_kernels._deferred.pile import Pile
from recsys_kernels._options import Rates

_RATES = len(Rates._fields)


class HeldGradient:
    """recsys-pipeline and recsys-sharding reach it through a module's `held_gradient`.

    Backward adds to it, in place of updating the tables, while it has a claim or an `average`.
    """

    def __init__(self, module: Any) -> None:
        self.claims = 0  # How many owners will call `step`.
        self.average: ReplicaAverage | None = None
        self.loss_scale: Tensor | None = None  # What the passes' losses are multiplied by.
        self.seed: int | None = None  # Of the next step's rounding, where replicas must share it.
        # Weak, since a cycle would keep the tables until a collection.
        self._module: Callable[[], Any] = weakref.ref(module)
        self._pile = Pile(self._engine.geometry.share_shift)
        self._recorded: list[Callable[[], None]] | None = None
        self.zero_grad()

    @property
    def _engine(self) -> Any:
        return self._module()._engine

    @property
    def is_on(self) -> bool:
        return self.claims > 0 or self.average is not None

    def zero_grad(self) -> None:
        self._pile.clear()
        self.passes = 0  # Backward passes that it holds.
        self.is_applied = self._was_applied = False  # Since the last pass, and since any.
        self.has_scaler = False  # Whether a `GradScaler` has seen it, and so may skip its step.
        self._by_row: Gradient | None = None  # From `sum_by_row`, in place of the pile.
        self._sorted: Gradient | None = None
        self._factors: list[Tensor | float] = []
        self._rates: Tensor | None = None  # Of the last pass.
        self.is_averaged = self._is_captured = False

    def before_pass(self) -> None:
        """Call it before a forward or a backward, so that no update is left waiting behind it."""
        if self.passes and not self.claims and self.average is not None and self._recorded is None:
            self.average.catch_up()

    def clamp(self, grad: Tensor, limit: float) -> Tensor:
        """Clamp an output's gradient as with one replica and no loss scale. An overflow stays."""
        if self.average is not None and self.average.divides:
            limit *= self.average.replicas
        if self.loss_scale is None:
            return grad.clamp(-limit, limit)
        bound = limit * self.loss_scale
        return torch.where(grad.isfinite(), grad.clamp(-bound, bound), grad)

    def add(self, parts: Sequence[Gradient], scalars: Tensor | None = None) -> None:
        """Hold one backward pass. `scalars` are those that its forward saved."""
        if self._recorded is not None:
            self._recorded.append(functools.partial(self.add, parts, scalars))
            return
        self._check_capture()
        self.before_pass()
        if self._by_row is not None:
            self._pile.add(self._by_row)
        if self._factors:
            self._pile.scale(self._scalars()[SCALE])
        self._by_row, self._sorted, self._factors = None, None, []
        self._rates = None if scalars is None else scalars[:_RATES]
        for part in parts:
            self._pile.add(part)
        self.passes += 1
        self.is_applied = self.is_averaged = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Callable[[], None]]]:
        """Wrap a CUDA graph's capture. Call each function of its list after every replay."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def scale(self, factor: Tensor | float) -> None:
        """Multiply the passes so far. A tensor is read when the gradient is next used."""
        self._check_capture()
        if self.passes:
            self._factors.append(factor)

    def rates(self) -> Tensor:
        """The learning rate and the other numbers with which the last pass would have updated."""
        if self._rates is None:
            self._rates = torch.tensor(self._module()._rates(), device=self._engine.device).float()
        return self._rates

    def step(self) -> None:
        """Update the tables: for an owner at the current rates, and for a sync at `rates()`."""
        self._average()
        if not self.passes:
            return
        module = self._module()
        storage = module._storage()
        with self._engine.on_device():
            scalars = self._engine.begin_step(storage, module._rates())
            self._with_scale(scalars, self._gain())
            if not self.claims:
                scalars[:_RATES] = self.rates()
            if (gradient := self._gradient()) is not None:
                self._engine.reducer.update(storage, gradient, scalars, self.seed)
        if self._was_applied and self.average is None:
            # A replica sync knows only the rows of the passes since it last ran.
            torch.autograd.graph.increment_version(storage.weights)
            if self._engine.host is not None:
                self._engine.host.note_update()
        self.is_applied = self._was_applied = True

    def squared_norm(self, replicas: dist.ProcessGroup | None = None) -> Tensor:
        """With `replicas`, this rank's equal share of that of their mean gradient. Collective."""
        self._average()
        count = 1 if replicas is None else replicas.size()
        with self._engine.on_device():
            if count > 1 and self.average is None:
                return self._mean_over(replicas).square().sum() / count
            if (gradient := self._gradient()) is None:
                return torch.zeros((), dtype=torch.float32, device=self._engine.device)
            return self._engine.reducer.squared_norm(gradient, self._scalars(self._gain())) / count

    def rows(self) -> Tensor:
        """Each held id's row among all the module's rows, or their number if it reads none."""
        self._check_capture()
        if (gradient := self._by_row or self._pile.joined()) is None:
            return torch.empty(0, dtype=torch.int64, device=self._engine.device)
        return self._engine.reducer.rows(gradient.keys)

    def sum_by_row(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Become one float32 sum for each of `rows`, and return them, to be averaged in place.

        `rows` ascend and include all that are held, and `counts` is how many each table has.
        """
        with self._engine.on_device():
            sums = self._engine.reducer.sum_by_row(self._gradient(), self._scalars(), rows, counts)
        self._pile.clear()
        self._by_row = self._sorted = sums if len(rows) else None
        self._factors = []
        self.passes = max(self.passes, 1)  # Another replica's counts as a step here too.
        return sums.values

    def _average(self) -> None:
        self._check_capture()
        if self.average is not None and self.claims:
            self.average.compute()

    def _mean_over(self, replicas: Any) -> Tensor:
        """For replicas that average their weights, and so never see each other's gradient."""
        gathered: list[Any] = [None] * replicas.size()
        dist.all_gather_object(gathered, self.rows().unique().cpu(), replicas)
        rows = torch.cat(gathered).unique()
        cuts = torch.searchsorted(rows, rows.new_tensor(self._engine.geometry.first_rows))
        rows, counts = rows[: cuts[-1]].to(self._engine.device), cuts.diff().tolist()
        sums = self._engine.reducer.sum_by_row(self._gradient(), self._scalars(), rows, counts)
        dist.all_reduce(sums.values, dist.ReduceOp.AVG, replicas)
        return sums.values

    def _gradient(self) -> Gradient | None:
        if self._sorted is None and (joined := self._pile.joined()) is not None:
            self._sorted = self._engine.reducer.sort(joined)
        return self._sorted

    def _gain(self) -> int:
        """What turns the replicas' mean into the gradient of 1D sharding."""
        return 1 if self.average is None or self.average.divides else self.average.replicas

    def _scalars(self, gain: int = 1) -> Tensor:
        device = self._engine.device
        return self._with_scale(torch.zeros(SCALARS, dtype=torch.float32, device=device), gain)

    def _with_scale(self, scalars: Tensor, gain: int) -> Tensor:
        scalars[SCALE].fill_(math.prod(self._factors, start=gain))
        return scalars

    def _check_capture(self) -> None:
        """A replay runs no Python, so nothing outside its graph would hear of its passes."""
        is_cuda = self._engine.device.type == "cuda"
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        if self.passes and is_capturing != self._is_captured:
            raise RuntimeError(
                "deferred gradients cannot enter or leave a CUDA graph: call zero_grad() first, "
                "and capture all of a step's backward passes together with its step(). A "
                "ModelParallel2D needs average='weights' inside a graph of your own"
            )
        self._is_captured = is_capturing
