"""Decide when a model's replicas sync, run the exchanges, and apply averaged gradients."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.tbe import ShardedTBE, find_sharded_tbes
from recsys_sharding._adapters.torch_core import AllReduceHook, backward_id
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._common.contracts import HeldGradient, held_gradient
from recsys_sharding._object_collectives import failing_together
from recsys_sharding._sync.exchange import RowExchange, SyncStats
from recsys_sharding._sync.tracking import DistributedIds, Withdraw

logger = logging.getLogger("recsys_sharding")

# More backward passes than this with no call of `sync` or `maybe_sync` log a warning.
_PASSES_BEFORE_WARNING = 100


@dataclass(frozen=True)
class SyncOptions:
    """The options that `ModelParallel2D` and `ReplicaSync` share. Bad ones raise."""

    sync_every: int
    touched_rows: bool
    all_reduce_hook: AllReduceHook | None

    def __post_init__(self) -> None:
        every = self.sync_every
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"sync_every must be a positive integer, not {every!r}")
        check_hook(self.all_reduce_hook)

    def describe(self) -> dict[str, object]:
        """Return what all ranks must agree on."""
        return {
            "sync_every": self.sync_every,
            "touched_rows": bool(self.touched_rows),
            "whether there is an all_reduce_hook": self.all_reduce_hook is not None,
        }


def find_replicated_tbes(model: DistributedModelParallel) -> list[ShardedTBE]:
    """Return this rank's TBEs that have replicas. Raises ValueError if any cannot be synced."""
    tbes = _with_replicas(find_sharded_tbes(model))
    env = sharded_model.environment_2d(model)
    if tbes or (env is not None and env.replica_pg.size() > 1):
        sharded_model.check_modules_can_sync(model)
    for tbe in tbes:
        tbe.check_can_sync()
        if not tbe.is_fused:
            logger.warning(
                "Tables %r have no fused optimizer: every sync moves all their rows, and the state "
                "of the optimizer that trains them is not synced. Plan them with "
                "compute_kernel='fused'.",
                tbe.table_names,
            )
    return tbes


class Syncer:
    """Counts steps, and averages the replicas' weights with a `RowExchange` for each replica group.

    Attributes:
        hook: the user's replacement for the all-reduce, if any.
        default_hook: returns the hook to use while `hook` is None.
        before_sync: called at the start of `sync`.
    """

    def __init__(
        self, tbes: list[ShardedTBE], device: torch.device, options: SyncOptions, seed: int = 0
    ) -> None:
        by_group: dict[dist.ProcessGroup, list[ShardedTBE]] = {}
        for tbe in tbes:
            by_group.setdefault(tbe.env.replica_pg, []).append(tbe)
        self.exchanges = [
            RowExchange(members, group, device, options.touched_rows, self._count_pass, seed)
            for group, members in by_group.items()
        ]
        self.hook = options.all_reduce_hook
        self.default_hook: Callable[[], AllReduceHook | None] = lambda: None
        self.before_sync: Callable[[], None] = lambda: None
        self._sync_every = options.sync_every
        self._steps = 0
        self._state_was_skipped = False
        self._passes_without_sync = 0
        self._last_backward_id = -1
        self._has_warned = False

    @property
    def out_of_sync(self) -> bool:
        """Whether training has moved the replicas apart. They agree on it without a collective."""
        has_trained = any(exchange.touched.has_trained for exchange in self.exchanges)
        return has_trained or self._steps > 0 or self._state_was_skipped

    @property
    def has_pending_update(self) -> bool:
        """Whether a TBE holds a gradient that the next sync will apply."""
        return False

    def before_forward(self) -> None:
        """Call before each forward of the model. Only `GradientSyncer` has work to do then."""

    @contextlib.contextmanager
    def expecting(
        self, lookups: DistributedIds, ready: torch.cuda.Event | None
    ) -> Iterator[Withdraw]:
        """Announce a step's ids to every exchange. See `contracts.EarlySync`."""
        with contextlib.ExitStack() as stack:
            withdrawals = [
                stack.enter_context(exchange.touched.expected.expecting(lookups, ready))
                for exchange in self.exchanges
            ]

            def withdraw_everywhere(module: nn.Module) -> None:
                for withdraw in withdrawals:
                    withdraw(module)

            yield withdraw_everywhere

    def maybe_sync(self) -> SyncStats | None:
        """Count a step, and sync if one is due. Collective."""
        self._steps += 1
        self._passes_without_sync = 0
        return self.sync() if self._steps >= self._sync_every else None

    def sync(self, with_state: bool = True, dense: bool = False) -> SyncStats:
        """Average now: the touched rows, or with `dense` every row. Collective."""
        self.before_sync()
        for touched in (exchange.touched for exchange in self.exchanges):
            if dense:
                touched.mark_full()
            elif with_state and self._state_was_skipped:
                # The sync that skipped the state also cleared the record of where it differs.
                for tracked in touched.tbes:
                    touched.mark_full(() if tracked.gradient_to_average else tracked.tables)
        stats = self._exchange_until_equal(with_state)
        self._steps, self._state_was_skipped = 0, not with_state
        return stats

    def sync_differences(self) -> None:
        """Compare the replicas' checksums, and average the tables that differ. Collective."""
        with torch.no_grad():
            differences = [exchange.mark_differences() for exchange in self.exchanges]
        if any(differences):
            self.sync()

    def _exchange_until_equal(self, with_state: bool) -> SyncStats:
        return self._exchange(with_state, is_last=True)[0]

    def _exchange(self, with_state: bool, is_last: bool) -> tuple[SyncStats, bool]:
        """Run each `RowExchange.sync` once, and combine their results."""
        self._passes_without_sync = 0
        hook = self.default_hook() if self.hook is None else self.hook
        with torch.no_grad(), torch.profiler.record_function("recsys_sharding.sync"):
            results = [exchange.sync(with_state, hook, is_last) for exchange in self.exchanges]
        return sum((stats for stats, _ in results), SyncStats()), all(last for _, last in results)

    def _count_pass(self) -> None:
        this_pass = backward_id()  # Every TBE calls this in the same pass.
        self._passes_without_sync += this_pass != self._last_backward_id
        self._last_backward_id = this_pass
        limit = max(_PASSES_BEFORE_WARNING, 2 * self._sync_every)
        if self._passes_without_sync > limit and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The replicas have trained for over %d steps with no sync, and are drifting "
                "apart or accumulating gradients. Call maybe_sync() after each optimizer step. If "
                "you mean to sync this rarely, set sync_every.",
                limit,
            )


class GradientSyncer(Syncer):
    """Averages the gradients of TBEs on recsys-kernels, and the weights of the others.

    A sync also applies each averaged gradient, unless an owner, such as the result of
    `defer_updates`, has claimed it. The TBEs see this class as a `contracts.ReplicaAverage`.
    """

    def __init__(
        self,
        tbes: list[ShardedTBE],
        device: torch.device,
        options: SyncOptions,
        seed: int,
        accumulates: bool,
    ) -> None:
        """Have `tbes` hold their gradients, now or once they are accelerated.

        Args:
            tbes: this rank's TBEs. Those without replicas are only updated.
            device: this rank's device.
            options: their `sync_every` must be 1.
            seed: seeds the stochastic rounding of updates, and must be equal on all replicas.
            accumulates: if True, backward passes add up until a sync, and every TBE must be on
                recsys-kernels. If False, each is applied before the next, as under 1D sharding.
        """
        replicated = _with_replicas(tbes)
        super().__init__(replicated, device, options, seed)
        self._tbes, self._accumulates = tbes, accumulates
        self.replicas = replicated[0].env.replica_pg.size() if replicated else 1
        self._must_check_tbes = accumulates
        # What `compute` has moved since the last sync, or None if it has not run.
        self._computed: SyncStats | None = None
        for tbe in tbes:
            tbe.module.average_gradient = self

    @property
    def divides(self) -> bool:
        return bool(get_gradient_division())

    @property
    def has_pending_update(self) -> bool:
        return any(held.passes and not held.claims for held in self._held_gradients())

    def before_forward(self) -> None:
        """Apply a pending update. Collective if there is one, and at the check of the TBEs."""
        if self._must_check_tbes and torch.is_grad_enabled():
            with failing_together():
                _require_accelerated(self._tbes)
            self._must_check_tbes = False
        self.catch_up()

    def compute(self) -> None:
        """Average the held gradients, for an owner's step or norm. Collective."""
        # Right after a sync, `is_averaged` cannot tell whether another replica has had a pass.
        if self._computed is not None and all(held.is_averaged for held in self._held_gradients()):
            return
        self._computed = (self._computed or SyncStats()) + self._exchange(True, is_last=True)[0]

    def catch_up(self) -> None:
        """Average and apply a pending update, unless passes accumulate. Collective if it does."""
        if not self._accumulates and self.has_pending_update:
            with torch.inference_mode(False):
                self._exchange(True, is_last=False)
                self._apply()
            self._computed = None
            for exchange in self.exchanges:
                exchange.touched.distrust_expected_rows()

    def maybe_sync(self) -> SyncStats:
        """Sync, but with no collective if an owner's step has just averaged the gradients."""
        has_new = any(held.passes and not held.is_averaged for held in self._held_gradients())
        if self._computed is None or has_new or self.out_of_sync:
            return self.sync()
        self._apply()
        moved, self._computed = self._computed, None
        return moved

    def _exchange_until_equal(self, with_state: bool) -> SyncStats:
        moved, self._computed, is_done = self._computed or SyncStats(), None, False
        while not is_done:  # A replica that takes more steps exchanges once for each of them.
            stats, is_done = self._exchange(with_state, is_last=True)
            self._apply()
            moved += stats
        return moved

    def _exchange(self, with_state: bool, is_last: bool) -> tuple[SyncStats, bool]:
        if self._must_check_tbes and self.out_of_sync:
            _require_accelerated(self._tbes)  # The program may have bypassed the model's `forward`.
        result = super()._exchange(with_state, is_last)
        for held in self._held_gradients():
            held.is_averaged = True
        return result

    def _held_gradients(self) -> list[HeldGradient]:
        return [held for tbe in self._tbes if (held := held_gradient(tbe.module))]

    def _apply(self) -> None:
        unclaimed = [held for held in self._held_gradients() if not held.claims]
        for held in unclaimed:
            if held.passes:
                held.step()
        for held in unclaimed:
            held.zero_grad()


def _with_replicas(tbes: list[ShardedTBE]) -> list[ShardedTBE]:
    return [tbe for tbe in tbes if tbe.env.replica_pg.size() > 1]


def _require_accelerated(tbes: list[ShardedTBE]) -> None:
    if names := {name for tbe in tbes if not held_gradient(tbe.module) for name in tbe.table_names}:
        raise ValueError(
            f"average='gradients' needs tables {sorted(names)} on recsys-kernels; call "
            "recsys_kernels.accelerate(model) before training, and see its result's `skipped`"
        )
