"""Makes a model's tables accumulate gradients until a `step()`, as ordinary parameters do."""

from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recsys_kernels._accelerate import table_names
from recsys_kernels._common.contracts import HeldGradient
from recsys_kernels._common.tables import TableGroup, add_squared_norms, find_table_groups, walk
from recsys_kernels._lookup.module import LookupModule


class DeferredUpdates:
    """The optimizer of a model's tables, which `defer_updates` returns.

    In a sharded model, every rank must make the same calls in the same order.
    """

    def __init__(
        self, groups: list[TableGroup], ranks: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        self._groups, self._ranks, self._device = groups, ranks, device
        self._held: list[HeldGradient] = [group.tbe.held_gradient() for group in groups]
        for held in self._held:
            held.before_pass()
            held.claims += 1

    @property
    def param_groups(self) -> list[dict[str, list[Tensor]]]:
        """One stand-in parameter, through which `torch.amp.GradScaler` unscales the tables.

        Its gradient is 1, or NaN if any table's gradient is not finite on any rank. Whatever the
        scaler multiplies that by also multiplies the tables' gradients. Reading it is collective.

        Raises:
            ValueError: If a table has `gradient_clipping=True`.
        """
        if any(group.tbe._engine.options.max_gradient is not None for group in self._groups):
            raise ValueError(
                "GradScaler cannot unscale tables with gradient_clipping=True, which has clamped "
                "their scaled gradients; clip with grad_norm() and scale_gradients() instead"
            )
        # Only finiteness matters here, so replicas need not exchange their gradients.
        factor = self._squared_norm(of_mean=False).mul_(0).add_(1)
        for held in self._held:
            held.scale(factor)
            held.has_scaler = True
        stand_in = torch.empty_like(factor)
        stand_in.grad = factor
        return [{"params": [stand_in]}]

    def step(self) -> None:
        """Update each row that has a gradient, once and at the current learning rate.

        As in torch, the gradients stay until `zero_grad`.
        """
        for held in self._held:
            held.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients and free their memory. `set_to_none` is accepted and ignored."""
        for held in self._held:
            held.zero_grad()

    def grad_norm(self) -> Tensor:
        """Return the 2-norm of the tables' gradients over all ranks, as a scalar on their device.

        Collective. Under 2D parallelism it is the norm of the replicas' mean gradient.
        """
        return self._squared_norm(of_mean=True).sqrt()

    def scale_gradients(self, factor: float | Tensor) -> None:
        """Multiply the gradients accumulated so far by `factor`.

        Args:
            factor: A number, or a tensor of one element. The host does not wait for its value.

        Raises:
            TypeError: If `factor` is neither a number nor a tensor.
            ValueError: If it is a tensor of another size.
        """
        if isinstance(factor, Tensor) and factor.numel() != 1:
            raise ValueError(f"factor must have one element, not shape {tuple(factor.shape)}")
        if not isinstance(factor, Tensor | Real):
            raise TypeError(f"factor must be a number or a tensor, not {type(factor).__name__}")
        if isinstance(factor, Tensor):
            factor = factor.detach().to(torch.float32, copy=True).reshape(())
        for held in self._held:
            held.scale(factor)

    def _squared_norm(self, *, of_mean: bool) -> Tensor:
        total = torch.zeros((), dtype=torch.float32, device=self._device)
        return add_squared_norms(total, self._groups, self._ranks, of_mean=of_mean)


def defer_updates(model: nn.Module) -> DeferredUpdates:
    """Make backward accumulate the tables' gradients from now on, instead of applying them.

    Collective if the model is sharded. Data-parallel and unsharded TorchRec tables are ordinary
    parameters already, and stay with their own optimizer.

    Args:
        model: A model that `accelerate` has switched, or one that is or contains a
            `TableBatchedEmbeddingBags`.

    Returns:
        The tables' optimizer, whose `step()` applies the accumulated gradients.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: On every rank, if a fused table on any rank does not use our kernels. Also if
            the model is not sharded and has no table on our kernels.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"defer_updates takes a torch.nn.Module, not {type(model).__name__}")
    ours: list[TableGroup] = []
    refused: list[str] = []
    for group in find_table_groups(model):
        if isinstance(group.tbe, LookupModule):
            ours.append(group)
        elif not group.is_data_parallel:
            refused += table_names(group)

    ranks, device = _ranks_and_device(model)
    if ranks is not None and ranks.size() > 1:
        refused_by_rank: list[list[str]] = [[] for _ in range(ranks.size())]
        dist.all_gather_object(refused_by_rank, refused, ranks)
        refused = [name for names in refused_by_rank for name in names]
    if refused:
        raise ValueError(
            f"the updates of tables {sorted(set(refused))} cannot be deferred, since they are not "
            "fused tables on recsys-kernels; shard them with a fused compute kernel, call "
            "accelerate(model), and see its result's `skipped`"
        )
    if device is None and not ours:
        raise ValueError(f"this {type(model).__name__} has no tables on recsys-kernels")
    return DeferredUpdates(ours, ranks, device or ours[0].tbe._engine.device)


def _ranks_and_device(model: nn.Module) -> tuple[dist.ProcessGroup | None, torch.device | None]:
    """Return all the ranks that train `model` and this rank's device, or Nones if it is unsharded.

    They come from the `ShardingEnv` with the most ranks, because a rank may have no shard at all.
    """
    modules = (vars(node.module) for node in walk(model))
    sharded = [module for module in modules if hasattr(module.get("_env"), "process_group")]
    if not sharded:
        return None, None
    groups = [module["_env"].process_group for module in sharded]
    sizes = [0 if group is None else group.size() for group in groups]
    widest = sizes.index(max(sizes))
    device = sharded[widest].get("device") or sharded[widest]["_device"] or "cpu"
    return groups[widest], torch.device(device)
