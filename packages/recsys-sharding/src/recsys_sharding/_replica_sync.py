"""`ReplicaSync`: the touched-rows sync, for a model that TorchRec has sharded in two dimensions."""

from typing import Any

import torch
from torchrec.distributed.model_parallel import DMPCollection

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._model_parallel import ModelParallel2D
from recsys_sharding._object_collectives import failing_together, require_same
from recsys_sharding._sync.exchange import SyncStats
from recsys_sharding._sync.syncer import Syncer, replicated_kernels, sync_settings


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
        env = sharded_model.environment_2d(model)
        if env is None:
            raise TypeError(
                f"ReplicaSync needs a DMPCollection; this {type(model).__name__} has no replicas"
            )
        if isinstance(model, ModelParallel2D):
            raise TypeError("a ModelParallel2D syncs touched rows itself: call its sync()")
        with failing_together(env.process_group):
            settings = sync_settings(sync_every, touched_rows, all_reduce_hook)
            kernels = replicated_kernels(model)
        require_same(settings, env.process_group)
        self._model = model
        self._hook = all_reduce_hook
        for kernel in kernels:
            kernel.expose_tables()
        self._syncer = Syncer(kernels, model.device, sync_every, touched_rows, self._current_hook)
        if touched_rows:
            for exchange in self._syncer.exchanges:
                exchange.mark_differences()

    def sync(self, include_optimizer_state: bool = True, *, dense: bool = False) -> SyncStats:
        """Average the replicas now; `dense` moves every row. Collective."""
        return self._syncer.sync(include_optimizer_state, dense)

    def maybe_sync(self) -> SyncStats | None:
        """Count one step, and sync if it is the `sync_every`th since the last sync."""
        return self._syncer.maybe_sync()

    def expecting_ids(self, lookups: Any, ready: torch.cuda.Event | None) -> Any:
        """recsys-pipeline runs each training step inside it."""
        return self._syncer.expecting(lookups, ready)

    def set_all_reduce_hook(self, reduce_hook: AllReduceHook | None) -> None:
        """Average with `reduce_hook(group, tensors)`, in place; None restores the default."""
        check_hook(reduce_hook)
        self._hook = reduce_hook

    def _current_hook(self) -> AllReduceHook | None:
        return self._hook or sharded_model.stock_all_reduce_hook(self._model)
