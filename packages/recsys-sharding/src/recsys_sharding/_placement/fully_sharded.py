"""Split tables over their replicas between forward and backward, to save memory."""

import logging

import torch.distributed as dist
from torch import Tensor, nn

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE

logger = logging.getLogger("recsys_sharding")

_FREED_MESSAGE = (
    "this table is fully sharded, so its memory is freed between forward and backward; read it "
    "after backward, or after eval() or state_dict() on every rank"
)


class FullyShardedTables:
    """Reduce-scatters a `ShardedTBE`'s tables after forward, and all-gathers them before backward.

    The tables' storage shrinks to nothing and grows back, so every view of it (parameters, state
    dicts, what autograd saved) is valid again afterwards.
    """

    def __init__(self, tbe: ShardedTBE) -> None:
        """Hook into `tbe`. Raises ValueError unless its tables use the "fused" compute kernel."""
        for name, kernel in zip(tbe.table_names, tbe.compute_kernels, strict=True):
            if kernel != "fused":
                raise ValueError(
                    f"fully_sharded needs compute_kernel='fused', but table {name!r} has {kernel!r}"
                )
        self._group, self._table_names = tbe.env.replica_pg, tbe.table_names
        weights = tbe.flat_weights()
        self._storage = weights.untyped_storage()
        replicas, numel = self._group.size(), self._storage.nbytes() // weights.element_size()
        self._slice_size = -(-numel // replicas)
        # Rounding the storage up to equal slices once spares each step a copy of the tables.
        self._nbytes = self._slice_size * replicas * weights.element_size()
        if self._storage.nbytes() != self._nbytes:
            self._storage.resize_(self._nbytes)
        # Autograd knows nothing of this view, so writing through it does not fail the backward.
        self._full = weights.new_empty(0).set_(self._storage)
        self._full[numel:] = 0
        self._own_slice: Tensor | None = None  # From a forward until the tables are restored.
        self._reduce_scatters: list[dist.Work] = []
        self._has_warned = False
        tbe.module.register_forward_pre_hook(lambda *_: self.restore(), prepend=True)
        tbe.module.register_forward_hook(self._after_forward)
        tbe.wait_with_output(self)

    def wait(self) -> None:
        """If a reduce-scatter is running, wait for it and free the tables."""
        if not self._reduce_scatters:
            return
        self._reduce_scatters.pop().wait()
        if self._storage.resizable():
            torch_core.free_storage(self._storage, _FREED_MESSAGE)
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Tables %r cannot be freed, because .numpy() was called on a view of them. "
                "Clone a tensor first.",
                self._table_names,
            )

    def restore(self) -> None:
        """If the tables are split, all-gather them. Collective over the replicas."""
        if self._own_slice is None:
            return
        if self._reduce_scatters:
            self._reduce_scatters.pop().wait()
        if self._storage.nbytes() != self._nbytes:
            torch_core.reallocate_storage(self._storage, self._nbytes)
        torch_core.all_gather_into(self._full, self._own_slice, self._group)
        self._own_slice = None

    def _after_forward(self, module: nn.Module, _args: object, output: Tensor) -> None:
        # Without a backward, nothing would restore the tables. A forward inside backward is
        # activation checkpointing, and the update that needs the tables comes next.
        if not module.training or output.grad_fn is None or torch_core.in_backward():
            return
        self._own_slice = self._full.new_empty(self._slice_size)
        self._reduce_scatters.append(
            torch_core.start_reduce_scatter(self._own_slice, self._full, self._group)
        )
        # A tensor's hooks run before those of its autograd node, which may read the tables.
        output.register_hook(lambda _gradient: self.restore())
