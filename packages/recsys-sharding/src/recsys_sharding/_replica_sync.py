"""Decide when a model's replicas sync, and run the exchange for each group of them."""

import logging
from typing import Any

import torch
from torchrec.distributed.model_parallel import DMPCollection

from recsys_sharding import _adapter, _agreement
from recsys_sharding._adapter import AllReduceHook, Kernel
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._exchange import RowExchange, SyncStats

logger = logging.getLogger("recsys_sharding")


def sync_settings(sync_every: int, touched_rows: bool, hook: AllReduceHook | None) -> dict:
    """Check the options of a sync, and return what all ranks must agree on."""
    if isinstance(sync_every, bool) or not isinstance(sync_every, int) or sync_every < 1:
        raise ValueError(f"sync_every must be a positive integer, not {sync_every!r}")
    check_hook(hook)
    return {
        "sync_every": sync_every,
        "touched_rows": bool(touched_rows),
        "whether there is an all_reduce_hook": hook is not None,
    }


def replicated_kernels(model: Any) -> list[Kernel]:
    """The model's kernels that have replicas. Raises if any cannot be synced."""
    kernels = [k for k in _adapter.find_kernels(model) if k.env.replica_pg.size() > 1]
    if kernels or _adapter.environment_2d(model).replica_pg.size() > 1:
        _adapter.check_modules_can_sync(model)
    for kernel in kernels:
        kernel.check_can_sync()
        if not kernel.is_fused:
            logger.warning(
                "Tables %r have no fused optimizer: every sync moves them whole, and the state of "
                "the optimizer that trains them is not synced. Plan them with "
                "compute_kernel='fused'.",
                kernel.table_names,
            )
    return kernels


class Syncer:
    """The step count and the exchanges behind ModelParallel2D and ReplicaSync."""

    def __init__(
        self, kernels: list[Kernel], device: torch.device, sync_every: int, touched_rows: bool
    ) -> None:
        by_group: dict[Any, list[Kernel]] = {}
        for kernel in kernels:
            by_group.setdefault(kernel.env.replica_pg, []).append(kernel)
        self.exchanges = [
            RowExchange(members, group, device, touched_rows) for group, members in by_group.items()
        ]
        self._sync_every = sync_every
        self._steps = 0
        self._state_was_skipped = False

    @property
    def out_of_sync(self) -> bool:
        """Whether training has moved the replicas apart. All of them answer alike, unasked."""
        trained = any(exchange.touched.trained for exchange in self.exchanges)
        return trained or self._steps > 0 or self._state_was_skipped

    def step_is_due(self) -> bool:
        self._steps += 1
        return self._steps >= self._sync_every

    def sync(self, with_state: bool, dense: bool, hook: AllReduceHook | None) -> SyncStats:
        stats = SyncStats()
        with torch.no_grad(), torch.profiler.record_function("recsys_sharding.sync"):
            for exchange in self.exchanges:
                # A sync without optimizer state spent the record of which states had changed.
                if dense or (with_state and self._state_was_skipped):
                    exchange.touched.mark_whole()
                stats += exchange.sync(with_state, hook)
        self._steps = 0
        self._state_was_skipped = not with_state
        return stats


class ReplicaSync:
    """Touched-rows sync for a stock `DMPCollection`: call this object's `sync` in place of its own.

    Building it is collective. It compares the replicas once, so the model may have trained
    already. The options are those of `ModelParallel2D`; without an `all_reduce_hook` it uses the
    model's custom reducer, if there is one.
    """

    def __init__(
        self,
        model: DMPCollection,
        *,
        sync_every: int = 1,
        touched_rows: bool = True,
        all_reduce_hook: AllReduceHook | None = None,
    ) -> None:
        env = _adapter.environment_2d(model)
        if env is None:
            raise TypeError(
                f"ReplicaSync needs a DMPCollection; this {type(model).__name__} has no replicas"
            )
        if hasattr(model, "maybe_sync"):
            raise TypeError("a ModelParallel2D syncs touched rows itself: call its sync()")
        with _agreement.failing_together(env.process_group):
            settings = sync_settings(sync_every, touched_rows, all_reduce_hook)
            kernels = replicated_kernels(model)
        _agreement.require_same(settings, env.process_group)
        self._model = model
        self._hook = all_reduce_hook
        for kernel in kernels:
            kernel.expose_tables()
        self._syncer = Syncer(kernels, self._model.device, sync_every, touched_rows)
        if touched_rows:
            for exchange in self._syncer.exchanges:
                exchange.mark_differences()

    def sync(self, include_optimizer_state: bool = True, *, dense: bool = False) -> SyncStats:
        """Average the replicas now; `dense` moves every row. Collective."""
        hook = self._hook or _adapter.stock_all_reduce_hook(self._model)
        return self._syncer.sync(include_optimizer_state, dense, hook)

    def maybe_sync(self) -> SyncStats | None:
        """Count one step, and sync if it is the `sync_every`th since the last sync."""
        return self.sync() if self._syncer.step_is_due() else None

    def set_all_reduce_hook(self, reduce_hook: AllReduceHook | None) -> None:
        """Average with `reduce_hook(group, tensors)`, in place; None restores the default."""
        check_hook(reduce_hook)
        self._hook = reduce_hook
