"""The tables whose updates are put off until the optimizer's step."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recsys_pipeline import _model
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common.contracts import HeldGradient, held_gradient
from recsys_pipeline._compat import optimizers, tables


class Tables:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._kernels = list({id(each.module): each for each in tables.kernels_in(model)}.values())
        self._model, self._device, self._group = model, device, _model.find_group(model)

    def require_deferral(self, option: str, needs_norm: bool) -> None:
        """Raise on every rank if a table or a parameter cannot do what `option` asks."""
        problem = None
        others = [each for each in self._kernels if held_gradient(each.module) is None]
        if names := {n for each in others if each.is_fused or needs_norm for n in each.tables}:
            problem = (
                f"{option} needs tables {sorted(names)} on recsys-kernels; call "
                "recsys_kernels.accelerate(model) first, and see its result's `skipped`"
            )
        elif any(map(optimizers.is_updated_in_backward, _model.replicated_parameters(self._model))):
            problem = f"{option} cannot put off a dense parameter's apply_optimizer_in_backward"
        self._raise_together(problem)

    def require_wide_gradients(self) -> None:
        """Raise on every rank if a table must be given its unscaled gradient in float16."""
        early = self.updating_in_backward()
        narrow = [k for k in self._kernels if k.module in early and tables.gives_float16(k.module)]
        problem = None
        if names := {name for kernel in narrow for name in kernel.tables}:
            problem = (
                f"under float16 autocast, the gradients of tables {sorted(names)} would underflow; "
                "call recsys_kernels.accelerate(model) first, or give them another output_dtype"
            )
        self._raise_together(problem)

    def _raise_together(self, problem: str | None) -> None:
        ranks = agreement_among(self._group)
        (last,) = ranks.cast((ranks.rank + 1) * (problem is not None)).result()
        if last:
            raise ValueError(problem if ranks.size == 1 else ranks.broadcast(problem, last - 1))

    def held(self) -> list[HeldGradient]:
        return [*filter(None, (held_gradient(kernel.module) for kernel in self._kernels))]

    def updating_in_backward(self) -> list[nn.Module]:
        """The kernels that cannot hold a gradient, as FBGEMM's cannot."""
        fused = (kernel.module for kernel in self._kernels if kernel.is_fused)
        return [each for each in fused if not held_gradient(each) and tables.has_optimizer(each)]

    @contextlib.contextmanager
    def holding(self, loss_scale: Tensor | None = None) -> Iterator[None]:
        """Inside it, backward updates no table that can hold its gradient."""
        every = self.held()
        for held in every:
            held.before_pass()
            held.claims += 1
            held.loss_scale = loss_scale
        try:
            yield
        finally:
            for held in every:
                held.claims -= 1
                held.loss_scale = None

    def squared_norm(self, total: Tensor, of_mean: bool) -> Tensor:
        """Add the held gradients' squares to `total`, and sum that over all ranks.

        Replicas that average their weights exchange their gradients only for the norm `of_mean`.
        """
        for kernel in self._kernels:
            if (held := held_gradient(kernel.module)) is not None:
                total += held.squared_norm(kernel.replicas if of_mean else None).to(self._device)
        if self._group is not None and self._group.size() > 1:
            dist.all_reduce(total, group=self._group)
        return total

    def clip_with(self, parameters: Sequence[Tensor], most: float) -> None:
        """Clip by the norm of the tables' gradients on all ranks and the replicated parameters'."""
        zero = torch.zeros((), dtype=torch.float32, device=self._device)
        squares = self.squared_norm(zero, of_mean=True)
        grads = [each.grad for each in parameters if each.grad is not None]
        norm = (squares + nn.utils.get_total_norm(grads).float().square()).sqrt()
        nn.utils.clip_grads_with_norm_(parameters, most, norm)
        factor = (most / (norm + 1e-6)).clamp(max=1)  # As torch's own.
        for held in self.held():
            held.scale(factor)
