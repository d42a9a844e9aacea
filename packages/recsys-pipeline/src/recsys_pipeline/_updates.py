"""From backward passes to an update: accumulation, loss scaling, clipping and the optimizer.

A group is the micro-batches of one update. Without `accumulate`, it is one batch. A TBE (a
table-batched embedding module) on recsys-kernels holds its gradient until the group ends, if the
group has several batches, its gradients are clipped with the tables', or its loss is scaled.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common.contracts import HeldGradient, ReplicaSync, held_gradient
from recsys_pipeline._common.tables import TableGroup, add_squared_norms, find_table_groups, walk
from recsys_pipeline._compat import distributed, optimizers
from recsys_pipeline._graphs.update import Optimization

# DDP with a static graph must all-reduce in this many backward passes before it may skip one.
_DDP_SETUP_PASSES = 2
# Below this loss scale, float16 rounds even a gradient of 1 to zero.
_LOWEST_SCALE = 2.0**-24
_CHECKS_OVERFLOW = "under float16 it runs only if no gradient has overflowed"


class Accumulator:
    """Adds up the gradients of each group of `size` batches, and then makes one update.

    Wrap each batch's forward and backward in `begin_batch`, and follow them with `end_batch`, or
    with `abandon_batch` if they raised. Every rank must make the same calls.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device,
        syncs: Sequence[ReplicaSync],
        size: int,
        max_grad_norm: float | None,
        clip_tables: bool,
    ) -> None:
        self._size, self._model, self._optimizer, self._syncs = size, model, optimizer, syncs
        self._tables, self._defers = _ShardedTables(model, device), size > 1 or clip_tables
        self._why_not_captured = None
        if self._defers:
            option = "clip_tables" if clip_tables else "accumulate"
            self._tables.require_deferred_updates(option, needs_norm=clip_tables)
            self._why_not_captured = (
                "it follows a group's last batch" if size > 1 else "it clips the tables too"
            )
        clipped = [] if max_grad_norm is None else _model.replicated_parameters(model)
        self._max_norm_with_tables = max_grad_norm if clip_tables else None
        max_dense_norm = None if clip_tables else max_grad_norm
        self.optimization = Optimization(optimizer, max_dense_norm, clipped, self._why_not_captured)
        self._parameters = list(model.parameters())
        self._loss_scale = _LossScale(self._tables, self._parameters, device)
        self.scaler = self._loss_scale.scaler
        modules = [node.module for node in walk(model)]
        self._ddps = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._total_batches = 0
        # The open group.
        self._batches = 0
        self._is_scaled = self._is_last_batch = False
        self._held: list[HeldGradient] = []
        self._skipped: list[DistributedDataParallel] = []  # They skip this batch's all-reduce.
        self._unreduced: list[DistributedDataParallel] = []  # Their gradients are not averaged yet.
        self._while_open = contextlib.ExitStack()
        weakref.finalize(self, self._while_open.close)

    def scaled_loss(self, loss: Tensor) -> Tensor:
        """Return the scalar to call `backward` on: `loss` summed, scaled and divided by `size`."""
        total = loss.sum() if loss.dim() else loss
        if self._is_scaled:
            total = total * self._loss_scale.factor
        return total / self._size if self._size > 1 else total

    def begin_batch(
        self, ends_pass: bool, is_float16: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Open a group if none is open, and return the context for a forward and backward."""
        if not self._batches:
            self._open_group(is_float16)
        elif is_float16 != self._is_scaled:
            raise RuntimeError(
                "float16 autocast began or ended inside a group of accumulated batches; call the "
                "pipeline's finish_group() first"
            )
        self._is_last_batch = ends_pass or self._batches + 1 == self._size
        is_set_up = self._total_batches >= _DDP_SETUP_PASSES
        self._skipped = [
            ddp
            for ddp in self._ddps
            if (is_set_up or not ddp.static_graph)
            and (not self._is_last_batch or distributed.reduces_nothing(ddp))
        ]
        return distributed.without_all_reduce(self._skipped)

    def abandon_batch(self) -> None:
        """Close the group again if the batch that raised was its first."""
        if not self._batches:
            self._while_open.close()
            if self._is_scaled:
                _multiply_gradients(self._with_gradients(), 1 / self._loss_scale.factor)

    def end_batch(self, unreduced: Sequence[DistributedDataParallel], has_stepped: bool) -> None:
        """Count the batch, and update if it was its group's last.

        Args:
            unreduced: The DDPs that a CUDA graph bypassed without averaging their gradients.
            has_stepped: Whether a CUDA graph has stepped the optimizer already.
        """
        self._batches += 1
        self._total_batches += 1
        self._unreduced = [*self._skipped, *unreduced]
        if self._is_last_batch:
            self.finish_group(has_stepped)
        elif self._batches == 1:
            self._refuse_checkpoints()

    def finish_group(self, has_stepped: bool = False) -> None:
        """Update with the mean gradient of the open group, if there is one. Collective."""
        batches, self._batches = self._batches, 0
        if not batches:
            return
        with self._while_open:
            for ddp in dict.fromkeys(self._unreduced):
                _average_gradients(ddp)
            if self._unscale(self._size / batches):
                self._update(has_stepped)
        for sync in self._syncs:
            sync.maybe_sync()

    def _open_group(self, is_float16: bool) -> None:
        if self._optimizer is not None:
            optimizers.zero_grad(self._optimizer)
        self._is_scaled = is_float16
        self.optimization.why_outside = _CHECKS_OVERFLOW if is_float16 else self._why_not_captured
        if is_float16:
            self._while_open.enter_context(self._loss_scale.scaling())
            # The gradients that remain belong to another optimizer, which may be accumulating.
            _multiply_gradients(self._with_gradients(), self._loss_scale.factor)
        elif self._defers:
            self._while_open.enter_context(self._tables.deferring_updates())
        # These were claimed just now, or by the user's `defer_updates`.
        self._held = [held for held in self._tables.held_gradients() if held.claims]
        for held in self._held:
            held.zero_grad()
            self._while_open.callback(held.zero_grad)

    def _unscale(self, factor: float) -> bool:
        """Multiply all gradients by `factor`, and undo the loss scale. False if any overflowed."""
        if factor == 1 and not self._is_scaled:
            return True
        parameters = self._with_gradients()
        if self._is_scaled:
            if (inverse := self._loss_scale.check_and_update(parameters)) is None:
                for parameter in parameters:  # Some may have no optimizer to clear their infs.
                    parameter.grad = None
                return False
            factor *= inverse
        _multiply_gradients(parameters, factor)
        for held in self._held:
            held.scale(factor)
        return True

    def _update(self, has_stepped: bool) -> None:
        if self._max_norm_with_tables is not None:
            self._tables.clip_with(self.optimization.clipped, self._max_norm_with_tables)
        if not has_stepped:
            self.optimization.run()
        for held in self._held:
            # The user's optimizer may wrap the result of `defer_updates`, and so have stepped it.
            if not (held.is_applied or held.has_scaler):
                held.step()

    def _refuse_checkpoints(self) -> None:
        for name, module in _model.named_modules(self._model):
            if not name or isinstance(module, ShardedModule):
                hook = module.register_state_dict_pre_hook(_RefuseCheckpoint())
                self._while_open.enter_context(hook)

    def _with_gradients(self) -> list[nn.Parameter]:
        """Return the model's and the optimizer's parameters that have a gradient, each once."""
        parameters = list(self._parameters)
        if isinstance(self._optimizer, torch.optim.Optimizer):
            parameters += [p for group in self._optimizer.param_groups for p in group["params"]]
        distinct = {id(p): p for p in parameters if isinstance(p, nn.Parameter)}
        return [p for p in distinct.values() if p.grad is not None]


class _RefuseCheckpoint:
    """A `state_dict()` hook that raises. Pickling the model reaches its hooks, and raises too."""

    def __call__(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "a checkpoint now would lose the gradients of a group of accumulated batches; save "
            "after a multiple of `accumulate` batches, or call the pipeline's finish_group() first"
        )

    def __reduce__(self) -> NoReturn:
        self()


def _average_gradients(ddp: DistributedDataParallel) -> None:
    def on_any_rank(flags: list[bool]) -> list[int]:
        return agreement_among(ddp.process_group).vote(*flags).result()

    distributed.average_gradients(ddp, on_any_rank)


def _multiply_gradients(parameters: Sequence[Tensor], factor: Tensor | float) -> None:
    if grads := _local_gradients(parameters):
        torch._foreach_mul_(grads, factor)


def _local_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [_local_values(p.grad) for p in parameters if p.grad is not None]


def _local_values(grad: Tensor) -> Tensor:
    """Return the values that this rank stores of a gradient, which may be sparse or distributed."""
    if isinstance(grad, DTensor):
        return grad.to_local()
    return grad._values() if grad.is_sparse else grad


class _ShardedTables:
    """This rank's TBEs, without the data-parallel ones, whose weights are ordinary parameters."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._groups = [group for group in find_table_groups(model) if not group.is_data_parallel]
        self._model, self._device, self._ranks = model, device, _model.find_group(model)

    def require_deferred_updates(self, option: str, needs_norm: bool) -> None:
        """Raise on every rank unless all tables and parameters can do what `option` needs."""
        problem = None
        others = [group for group in self._groups if held_gradient(group.tbe) is None]
        if names := _table_names([group for group in others if needs_norm or _is_fused(group)]):
            problem = (
                f"{option} needs tables {names} on recsys-kernels, with a fused compute kernel; "
                "call recsys_kernels.accelerate(model) first, and see its result's `skipped`"
            )
        elif any(map(optimizers.is_updated_in_backward, _model.replicated_parameters(self._model))):
            problem = f"{option} cannot defer a dense parameter's apply_optimizer_in_backward"
        self._raise_on_every_rank(problem)

    def require_no_float16_gradients(self) -> None:
        """Raise on every rank if a TBE would have to take its unscaled gradient in float16."""
        problem, float16 = None, SparseType.FP16.as_int()
        groups = self.updated_in_backward()
        narrow = [group for group in groups if getattr(group.tbe, "output_dtype", None) == float16]
        if names := _table_names(narrow):
            problem = (
                f"under float16 autocast, the gradients of tables {names} would underflow; "
                "call recsys_kernels.accelerate(model) first, or give them another output_dtype"
            )
        self._raise_on_every_rank(problem)

    def _raise_on_every_rank(self, problem: str | None) -> None:
        ranks = agreement_among(self._ranks)
        (last,) = ranks.vote((ranks.rank + 1) * (problem is not None)).result()
        if last:
            raise ValueError(problem if ranks.size == 1 else ranks.broadcast(problem, last - 1))

    def held_gradients(self) -> list[HeldGradient]:
        return [*filter(None, (held_gradient(group.tbe) for group in self._groups))]

    def updated_in_backward(self) -> list[TableGroup]:
        """Return the groups whose TBE cannot hold its gradient, as FBGEMM's cannot."""
        return [
            group
            for group in self._groups
            if _is_fused(group)
            and held_gradient(group.tbe) is None
            # Without an optimizer, FBGEMM gives the weights an ordinary gradient.
            and getattr(group.tbe, "optimizer", None) is not EmbOptimType.NONE
        ]

    @contextlib.contextmanager
    def deferring_updates(self, loss_scale: Tensor | None = None) -> Iterator[None]:
        """Inside this context, each TBE that can do so holds its gradient instead of updating."""
        gradients = self.held_gradients()
        for held in gradients:
            held.before_pass()
            held.claims += 1
            held.loss_scale = loss_scale
        try:
            yield
        finally:
            for held in gradients:
                held.claims -= 1
                held.loss_scale = None

    def add_squared_norms(self, total: Tensor, of_mean: bool) -> Tensor:
        return add_squared_norms(total, self._groups, self._ranks, of_mean=of_mean)

    def clip_with(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        """Clip all ranks' tables and the replicated `parameters` by their one norm. Collective."""
        zero = torch.zeros((), dtype=torch.float32, device=self._device)
        squares = self.add_squared_norms(zero, of_mean=True)
        grads = [p.grad for p in parameters if p.grad is not None]
        norm = (squares + nn.utils.get_total_norm(grads).float().square()).sqrt()
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # The factor that torch has just used.
        for held in self.held_gradients():
            held.scale(factor)


def _is_fused(group: TableGroup) -> bool:
    return group.wrapper is None or group.wrapper.config.compute_kernel.value != "dense"


def _table_names(groups: Sequence[TableGroup]) -> list[str]:
    """Return the tables' names for a message. A bare TBE is named by its path in the model."""
    names: set[str] = set()
    for group in groups:
        is_bare = group.wrapper is None
        names.update([group.path or type(group.tbe).__name__] if is_bare else group.table_names)
    return sorted(names)


class _LossScale:
    """Scales float16 losses with a `GradScaler`. If any rank overflows, all skip the update."""

    def __init__(
        self, tables: _ShardedTables, parameters: Sequence[Tensor], device: torch.device
    ) -> None:
        self.scaler = torch.amp.GradScaler(device.type)
        with torch.inference_mode(False):
            # A CUDA graph reads the scale from this tensor.
            self.factor = torch.ones((), dtype=torch.float32, device=device)
            # NaN once a gradient that was applied during backward has overflowed, and otherwise 0.
            self._overflow = torch.zeros_like(self.factor)
        self._tables, self._parameters = tables, parameters
        self._has_checked_tables = False

    @contextlib.contextmanager
    def scaling(self) -> Iterator[None]:
        """Wrap one group's forward and backward passes, whose losses are multiplied by `factor`."""
        if not self._has_checked_tables:
            self._tables.require_no_float16_gradients()
            self._has_checked_tables = True
        self.factor.copy_(self.scaler.scale(torch.ones_like(self.factor)))
        self._overflow.zero_()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._tables.deferring_updates(self.factor))
            # Whatever updates during backward cannot wait for the check, so hooks unscale for it.
            for group in self._tables.updated_in_backward():
                before = group.tbe.register_forward_pre_hook(self._before_lookup, with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(group.tbe.register_forward_hook(self._after_lookup))
            for parameter in filter(optimizers.is_updated_in_backward, self._parameters):
                if type(parameter) is nn.Parameter and parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(self._unscale_or_zero))
            yield

    def check_and_update(self, parameters: Sequence[Tensor]) -> float | None:
        """Return the inverse of this group's scale, or None if any gradient overflowed.

        It also sets the next group's scale. Collective, and the host waits for backward.
        """
        grads = [grad for grad in _local_gradients(parameters) if grad.numel()]
        largest = nn.utils.get_total_norm(grads, float("inf"))
        local = self._overflow + largest.to(self._overflow)
        check = _FiniteCheck(self._tables.add_squared_norms(local, of_mean=False))
        is_finite = self.scaler.step(check)  # type: ignore[arg-type]
        scale = self.scaler.get_scale()
        self.scaler.update()
        if not is_finite and scale <= _LOWEST_SCALE:
            raise FloatingPointError(
                "the gradients are not finite at any loss scale, so the loss itself is not finite "
                "or overflows float16; try autocast=torch.bfloat16"
            )
        return 1 / scale if is_finite else None

    @torch.compiler.disable  # A compiled graph may lose the hook of a view.
    def _before_lookup(
        self, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Scale the gradients of the TBE's inputs again, since its output's was unscaled."""

        def rescaled(value: object, name: str = "") -> object:
            if isinstance(value, Tensor) and value.requires_grad:
                # The TBE writes into `vbe_output`. Any other input may have other readers.
                value = value if name == "vbe_output" else value.view_as(value)
                value.register_hook(self.factor.mul)
            return value

        return tuple(map(rescaled, args)), {name: rescaled(v, name) for name, v in kwargs.items()}

    @torch.compiler.disable
    def _after_lookup(self, _: nn.Module, _args: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(self._unscale_or_zero)

    def _unscale_or_zero(self, grad: Tensor) -> Tensor:
        is_finite = _local_values(grad).isfinite().all()
        self._overflow.masked_fill_(~is_finite, torch.nan)
        return grad.nan_to_num() * (is_finite / self.factor)


class _FiniteCheck:
    """An optimizer for `GradScaler.step`, which then returns True only if `value` is finite."""

    def __init__(self, value: Tensor) -> None:
        parameter = torch.empty_like(value)
        parameter.grad = value
        self.param_groups = [{"params": [parameter]}]

    def step(self) -> bool:
        return True
