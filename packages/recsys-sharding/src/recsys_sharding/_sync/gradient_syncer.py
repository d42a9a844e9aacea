"""Decide when the gradients that replicas hold are averaged, and apply them."""

from collections.abc import Callable

import torch
from torchrec.distributed.comm_ops import get_gradient_division

from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._common.contracts import HeldGradient, held_gradient
from recsys_sharding._object_collectives import failing_together
from recsys_sharding._sync.exchange import SyncStats
from recsys_sharding._sync.syncer import Syncer


class GradientSyncer(Syncer):
    """A sync for kernels that hold their gradients, as each does once it is on recsys-kernels.

    A sync applies the gradients that have no owner, such as the result of `defer_updates`.
    """

    def __init__(
        self,
        kernels: list[ShardedTBE],
        device: torch.device,
        touched_rows: bool,
        current_hook: Callable[[], AllReduceHook | None],
        seed: int,
        accumulates: bool,
    ) -> None:
        """If it `accumulates`, passes add up until a sync, and every kernel must be able to hold
        them. Otherwise each pass is applied before the next, as it is under 1D sharding."""
        replicated = [kernel for kernel in kernels if kernel.env.replica_pg.size() > 1]
        super().__init__(replicated, device, 1, touched_rows, current_hook, seed)
        self._kernels, self._accumulates = kernels, accumulates
        self.replicas = replicated[0].env.replica_pg.size() if replicated else 1
        self._is_checked = not accumulates
        self._moved: SyncStats | None = None  # By `compute`, since the last sync.
        for kernel in kernels:
            kernel.module.average_gradient = self

    @property
    def divides(self) -> bool:
        return bool(get_gradient_division())

    @property
    def has_waiting_update(self) -> bool:
        return any(held.passes and not held.claims for held in self._held())

    def before_forward(self) -> None:
        """Collective, until a training forward has checked the kernels."""
        if not self._is_checked and torch.is_grad_enabled():
            with failing_together():
                _require_our_kernels(self._kernels)
            self._is_checked = True
        self.catch_up()

    def compute(self) -> None:
        """Average the held gradients, for an owner's step or norm. Collective."""
        # After a sync, `is_averaged` does not tell whether another replica has had a pass since.
        if self._moved is not None and all(held.is_averaged for held in self._held()):
            return
        self._moved = (self._moved or SyncStats()) + self._exchange(True, is_last=True)[0]

    def catch_up(self) -> None:
        """Average and apply the update that waits for a sync, if any. Collective."""
        if not self._accumulates and self.has_waiting_update:
            with torch.inference_mode(False):
                self._exchange(True, is_last=False)
                self._apply()
            self._moved = None
            for exchange in self.exchanges:
                exchange.touched.distrust_expected_rows()

    def maybe_sync(self) -> SyncStats:
        """As `sync`, but with no collective if an owner's step has just done the averaging."""
        is_pending = any(held.passes and not held.is_averaged for held in self._held())
        if self._moved is None or is_pending or self.out_of_sync:
            return self.sync()
        self._apply()
        moved, self._moved = self._moved, None
        return moved

    def _finish(self, with_state: bool) -> SyncStats:
        moved, self._moved, is_done = self._moved or SyncStats(), None, False
        while not is_done:  # A replica that has taken more steps is still catching up.
            stats, is_done = self._exchange(with_state, is_last=True)
            self._apply()
            moved += stats
        return moved

    def _exchange(self, with_state: bool, is_last: bool) -> tuple[SyncStats, bool]:
        if not self._is_checked and self.out_of_sync:
            _require_our_kernels(self._kernels)  # The model's own `forward` may have been bypassed.
        result = super()._exchange(with_state, is_last)
        for held in self._held():
            held.is_averaged = True
        return result

    def _held(self) -> list[HeldGradient]:
        return [*filter(None, (held_gradient(kernel.module) for kernel in self._kernels))]

    def _apply(self) -> None:
        unowned = [held for held in self._held() if not held.claims]
        for held in unowned:
            if held.passes:
                held.step()
        for held in unowned:
            held.zero_grad()


def _require_our_kernels(kernels: list[ShardedTBE]) -> None:
    if names := [name for k in kernels if not held_gradient(k.module) for name in k.table_names]:
        raise ValueError(
            f"average='gradients' needs tables {sorted(set(names))} on recsys-kernels; call "
            "recsys_kernels.accelerate(model) before training, and see its result's `skipped`"
        )
