"""Groups of batches, each of which makes one update. Without `accumulate`, a group is one batch."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common.contracts import HeldGradient, ReplicaSync
from recsys_pipeline._compat import ddp, tables
from recsys_pipeline._compat.optimizers import zero_grad
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._loss_scale import LossScale, local_values
from recsys_pipeline._tables import Tables

# DDP with a static graph must see this many backward passes before it may be told to skip one.
_DDP_SETUP_PASSES = 2
_CHECKS_OVERFLOW = "under float16 it runs only if no gradient has overflowed"


class Groups:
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
        self.size, self._model, self._optimizer, self._syncs = size, model, optimizer, syncs
        self._tables, self._defers = Tables(model, device), size > 1 or clip_tables
        outside = None
        if self._defers:
            option = "clip_tables" if clip_tables else "accumulate"
            self._tables.require_deferral(option, needs_norm=clip_tables)
            outside = "it follows a group's last batch" if size > 1 else "it clips the tables too"
        clipped = [] if max_grad_norm is None else _model.replicated_parameters(model)
        self._whole_norm = max_grad_norm if clip_tables else None
        dense_norm = None if clip_tables else max_grad_norm
        self.optimization = Optimization(optimizer, dense_norm, clipped, outside)
        self._why_outside = outside
        self._parameters = list(model.parameters())
        self.loss_scale = LossScale(self._tables, self._parameters, device)
        self._is_scaled = False  # Whether this group's losses are.
        self._ddps = list(dict.fromkeys(tables.ddps_in(model)))
        self._batches = self._passes = 0  # In this group, and so far.
        self._held: list[HeldGradient] = []
        self._is_last = False
        self._skipped: list[Any] = []  # The DDPs that this batch's backward passes over.
        self._unreduced: list[Any] = []  # The DDPs whose gradients are not averaged yet.
        self._while_open = contextlib.ExitStack()
        weakref.finalize(self, self._while_open.close)

    def share_of(self, loss: Tensor) -> Tensor:
        """The scalar whose backward gives a batch's part of its group's gradients."""
        total = loss.sum() if loss.dim() else loss
        if self._is_scaled:
            total = total * self.loss_scale.factor
        return total / self.size if self.size > 1 else total

    def begin_batch(self, ends_pass: bool, is_float16: bool) -> contextlib.AbstractContextManager:
        """Run the batch's forward and backward inside the result."""
        if not self._batches:
            self._open(is_float16)
        elif is_float16 != self._is_scaled:
            raise RuntimeError(
                "float16 autocast began or ended inside a group of accumulated batches; call the "
                "pipeline's finish_group() first"
            )
        self._is_last = ends_pass or self._batches + 1 == self.size
        is_set_up = self._passes >= _DDP_SETUP_PASSES
        self._skipped = [
            each
            for each in self._ddps
            if (is_set_up or not each.static_graph)
            and (not self._is_last or ddp.reduces_nothing(each))
        ]
        return ddp.without_all_reduce(self._skipped)

    def abandon_batch(self) -> None:
        if not self._batches:
            self._while_open.close()
            if self._is_scaled:
                self._scale_gradients(1 / self.loss_scale.factor)

    def end_batch(self, bypassed: Any, has_stepped: bool) -> None:
        """A CUDA graph may have `bypassed` a DDP without averaging, or stepped the optimizer."""
        self._batches += 1
        self._passes += 1
        self._unreduced = [*self._skipped, *filter(None, [bypassed])]
        if self._is_last:
            self.finish(has_stepped)
        elif self._batches == 1:
            self._refuse_checkpoints()

    def finish(self, has_stepped: bool = False) -> None:
        batches, self._batches = self._batches, 0
        if not batches:
            return
        with self._while_open:
            for each in dict.fromkeys(self._unreduced):
                ddp.average_gradients(each, self._any_rank(each.process_group))
            if self._unscale(self.size / batches):
                self._update(has_stepped)
        for sync in self._syncs:
            sync.maybe_sync()

    def _unscale(self, factor: float) -> bool:
        """Multiply all gradients by `factor`, and undo the loss scale. False if they overflowed."""
        if factor == 1 and not self._is_scaled:
            return True
        parameters = self._having_gradients()
        grads = [local_values(each.grad) for each in parameters]  # type: ignore[arg-type]
        if self._is_scaled:
            if (inverse := self.loss_scale.decide(grads)) is None:
                for parameter in parameters:  # No optimizer may clear some, and inf would stay.
                    parameter.grad = None
                return False
            factor *= inverse
        if grads:
            torch._foreach_mul_(grads, factor)
        for held in self._held:
            held.scale(factor)
        return True

    def _update(self, has_stepped: bool) -> None:
        if self._whole_norm is not None:
            self._tables.clip_with(self.optimization.clipped, self._whole_norm)
        if not has_stepped:
            self.optimization.run()
        for held in self._held:
            # The optimizer may wrap the result of `defer_updates`.
            if not (held.is_applied or held.has_scaler):
                held.step()

    def _open(self, is_float16: bool) -> None:
        if self._optimizer is not None:
            zero_grad(self._optimizer)
        self._is_scaled = is_float16
        self.optimization.why_outside = _CHECKS_OVERFLOW if is_float16 else self._why_outside
        if is_float16:
            self._while_open.enter_context(self.loss_scale.scaling())
            # Those of another optimizer, which may be adding up several updates' gradients.
            self._scale_gradients(self.loss_scale.factor)
        elif self._defers:
            self._while_open.enter_context(self._tables.holding())
        # Claimed just now, or by `defer_updates`.
        self._held = [held for held in self._tables.held() if held.claims]
        for held in self._held:
            held.zero_grad()
            self._while_open.callback(held.zero_grad)

    def _refuse_checkpoints(self) -> None:
        for name, module in _model.named_modules(self._model):
            if not name or isinstance(module, ShardedModule):
                self._while_open.enter_context(module.register_state_dict_pre_hook(_Refusal()))

    def _scale_gradients(self, factor: Tensor) -> None:
        if grads := [local_values(each.grad) for each in self._having_gradients()]:  # type: ignore[arg-type]
            torch._foreach_mul_(grads, factor)

    def _having_gradients(self) -> list[nn.Parameter]:
        every = list(self._parameters)
        if isinstance(self._optimizer, torch.optim.Optimizer):
            every += [each for group in self._optimizer.param_groups for each in group["params"]]
        distinct = {id(each): each for each in every if isinstance(each, nn.Parameter)}
        return [each for each in distinct.values() if each.grad is not None]

    @staticmethod
    def _any_rank(group: Any) -> Callable[[list[bool]], list[int]]:
        return lambda flags: agreement_among(group).cast(*flags).result()


class _Refusal:
    """A hook on `state_dict()`. A pickle of the model meets it too."""

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "a checkpoint now would lose the gradients of a group of accumulated batches; save "
            "after a multiple of `accumulate` batches, or call the pipeline's finish_group() first"
        )

    def __reduce__(self) -> NoReturn:
        self()
