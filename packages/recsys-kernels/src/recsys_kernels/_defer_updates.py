"""Makes a model's tables accumulate their gradients, as ordinary parameters do."""

import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recsys_kernels._lookup.module import LookupModule


class DeferredUpdates:
    """The optimizer of a model's tables. In a sharded model, every rank makes the same calls."""

    def __init__(
        self,
        replicas: dict[LookupModule, dist.ProcessGroup | None],
        group: dist.ProcessGroup | None,
        device: torch.device,
    ) -> None:
        self._replicas, self._group, self._device = replicas, group, device
        self._held = [module.held_gradient() for module in replicas]
        for held in self._held:
            held.before_pass()
            held.claims += 1

    @property
    def param_groups(self) -> list[dict[str, list[Tensor]]]:
        """What `torch.amp.GradScaler` checks and unscales. Collective.

        It is one stand-in parameter, whose gradient is 1, or NaN if a table's is not finite on any
        rank. Whatever the scaler then multiplies it by, the tables' gradients are multiplied by.
        """
        if any(module._engine.options.max_gradient is not None for module in self._replicas):
            raise ValueError(
                "GradScaler cannot unscale tables with gradient_clipping=True, which has clamped "
                "their scaled gradients; clip with grad_norm() and scale_gradients() instead"
            )
        # Only whether it is finite counts, so replicas that average weights need no exchange.
        factor = self._squared_norm([None] * len(self._held)).mul_(0).add_(1)
        for held in self._held:
            held.scale(factor)
            held.has_scaler = True
        stand_in = torch.empty_like(factor)
        stand_in.grad = factor
        return [{"params": [stand_in]}]

    def step(self) -> None:
        """Update each row that has a gradient, once and at the current learning rate."""
        for held in self._held:
            held.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients and free their memory, whatever `set_to_none` is."""
        for held in self._held:
            held.zero_grad()

    def grad_norm(self) -> Tensor:
        """The 2-norm of the tables' gradients over all ranks, as a scalar on their device."""
        return self._squared_norm(self._replicas.values()).sqrt()

    def scale_gradients(self, factor: float | Tensor) -> None:
        """Multiply the gradients by a number, or by a tensor of one element without reading it."""
        if isinstance(factor, Tensor) and factor.numel() != 1:
            raise ValueError(f"factor must have one element, not shape {tuple(factor.shape)}")
        if not isinstance(factor, Tensor | Real):
            raise TypeError(f"factor must be a number or a tensor, not {type(factor).__name__}")
        if isinstance(factor, Tensor):
            factor = factor.detach().to(torch.float32, copy=True).reshape(())
        for held in self._held:
            held.scale(factor)

    def _squared_norm(self, replicas: Iterable[dist.ProcessGroup | None]) -> Tensor:
        total = torch.zeros((), dtype=torch.float32, device=self._device)
        for held, group in zip(self._held, replicas, strict=True):
            total += held.squared_norm(group).to(self._device)
        if self._group is not None and self._group.size() > 1:
            dist.all_reduce(total, group=self._group)
        return total


def defer_updates(model: nn.Module) -> DeferredUpdates:
    """From now on backward accumulates the tables' gradients, and the result applies them.

    `model` is one that `accelerate` has switched, or holds a `TableBatchedEmbeddingBags`. If it is
    sharded, every rank makes this call. Data-parallel and unsharded TorchRec tables are ordinary
    parameters already, and stay with their own optimizer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"defer_updates takes a torch.nn.Module, not {type(model).__name__}")
    replicas: dict[LookupModule, Any] = {}
    refused: list[str] = []
    sharded = None
    if "fbgemm_gpu" in sys.modules:  # Or the model cannot hold one of its modules.
        from recsys_kernels._fbgemm.groups import find_groups, find_ranks

        sharded = find_ranks(model)
        for tables in find_groups(model):
            if isinstance(tables.module, LookupModule):
                replicas[tables.module] = tables.replicas
            elif not tables.is_parameter:
                refused += tables.tables
    for module in model.modules():
        if isinstance(module, LookupModule):
            replicas.setdefault(module, None)

    group, device = sharded or (None, None)
    if group is not None and group.size() > 1:
        of_each_rank: list[Any] = [None] * group.size()
        dist.all_gather_object(of_each_rank, refused, group)
        refused = [name for names in of_each_rank for name in names]
    if refused:
        raise ValueError(
            f"the updates of tables {sorted(set(refused))} cannot be deferred, since they are not "
            "on recsys-kernels; call accelerate(model) first, and see its result's `skipped`"
        )
    if device is None and not replicas:
        raise ValueError(f"this {type(model).__name__} has no tables on recsys-kernels")
    return DeferredUpdates(replicas, group, device or next(iter(replicas))._engine.device)
