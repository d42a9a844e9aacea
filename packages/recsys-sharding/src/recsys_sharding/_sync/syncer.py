"""Decide when a model's replicas sync, and run the exchange for each group of them."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from recsys_sharding._adapters import sharded_model, torch_core
from recsys_sharding._adapters.tbe import ShardedTBE, find_sharded_tbes
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._sync.exchange import RowExchange, SyncStats
from recsys_sharding._sync.expected import Withdraw

logger = logging.getLogger("recsys_sharding")

# Backward passes with no call to sync or maybe_sync that pass without a warning.
_QUIET_PASSES = 100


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


def replicated_kernels(model: Any) -> list[ShardedTBE]:
    """The model's kernels that have replicas. Raises if any cannot be synced."""
    kernels = [k for k in find_sharded_tbes(model) if k.env.replica_pg.size() > 1]
    if kernels or sharded_model.environment_2d(model).replica_pg.size() > 1:
        sharded_model.check_modules_can_sync(model)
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
        self,
        kernels: list[ShardedTBE],
        device: torch.device,
        sync_every: int,
        touched_rows: bool,
        current_hook: Callable[[], AllReduceHook | None],
        seed: int = 0,
    ) -> None:
        by_group: dict[Any, list[ShardedTBE]] = {}
        for kernel in kernels:
            by_group.setdefault(kernel.env.replica_pg, []).append(kernel)
        self.exchanges = [
            RowExchange(members, group, device, touched_rows, self._count_pass, seed)
            for group, members in by_group.items()
        ]
        self._sync_every, self._current_hook = sync_every, current_hook
        self._steps = 0
        self._state_was_skipped = False
        self._unattended_passes = 0
        self._last_pass = -1
        self._has_warned = False

    @property
    def out_of_sync(self) -> bool:
        """Whether training has moved the replicas apart. All of them answer alike, unasked."""
        trained = any(exchange.touched.trained for exchange in self.exchanges)
        return trained or self._steps > 0 or self._state_was_skipped

    @property
    def has_waiting_update(self) -> bool:
        """Whether a kernel holds a gradient that the next sync is to apply."""
        return False

    def before_forward(self) -> None:
        """Averaging weights needs nothing here."""

    @contextlib.contextmanager
    def expecting(
        self, lookups: Sequence[tuple[nn.Module, Any]], ready: torch.cuda.Event | None
    ) -> Iterator[Withdraw]:
        with contextlib.ExitStack() as stack:
            expected = (exchange.touched.expected for exchange in self.exchanges)
            withdrawals = [stack.enter_context(each.expecting(lookups, ready)) for each in expected]

            def withdraw(module: nn.Module) -> None:
                for each in withdrawals:
                    each(module)

            yield withdraw

    def maybe_sync(self) -> SyncStats | None:
        self._steps += 1
        self._unattended_passes = 0
        return self.sync() if self._steps >= self._sync_every else None

    def sync(self, with_state: bool = True, dense: bool = False) -> SyncStats:
        for exchange in self.exchanges:
            if dense:
                exchange.touched.mark_whole()
            elif with_state and self._state_was_skipped:  # That sync spent the record of changes.
                for watch in exchange.touched.watches:
                    exchange.touched.mark_whole(() if watch.averaged_gradient else watch.tables)
        stats = self._finish(with_state)
        self._steps, self._state_was_skipped = 0, not with_state
        return stats

    def sync_differences(self) -> None:
        """Compare the replicas' tables, and average those that differ, whatever wrote to them."""
        with torch.no_grad():
            differences = [exchange.mark_differences() for exchange in self.exchanges]
        if any(differences):
            self.sync()

    def _finish(self, with_state: bool) -> SyncStats:
        return self._exchange(with_state, is_last=True)[0]

    def _exchange(self, with_state: bool, is_last: bool) -> tuple[SyncStats, bool]:
        """Run each exchange once. Returns what moved, and whether all replicas said `is_last`."""
        self._unattended_passes, hook = 0, self._current_hook()
        with torch.no_grad(), torch.profiler.record_function("recsys_sharding.sync"):
            results = [exchange.sync(with_state, hook, is_last) for exchange in self.exchanges]
        return sum((stats for stats, _ in results), SyncStats()), all(last for _, last in results)

    def _count_pass(self) -> None:
        this_pass = torch_core.backward_id()
        self._unattended_passes += this_pass != self._last_pass
        self._last_pass = this_pass
        limit = max(_QUIET_PASSES, 2 * self._sync_every)
        if self._unattended_passes > limit and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The replicas have trained for over %d steps with no sync, and are drifting "
                "apart or piling up gradients. Call maybe_sync() after each optimizer step. If "
                "you call sync() this rarely on purpose, say so with sync_every.",
                limit,
            )
