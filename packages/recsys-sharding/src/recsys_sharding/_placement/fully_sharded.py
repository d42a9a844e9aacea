"""Hold only a share of a kernel's tables between forward and backward."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE

logger = logging.getLogger("recsys_sharding")

_FREED = (
    "this table is fully sharded, so its memory is freed between forward and backward; read it "
    "after backward, or after eval() or state_dict() on every rank"
)


class FullyShardedTables:
    """Reduce-scatters a kernel's tables after forward, and all-gathers them before backward.

    The tables' storage shrinks to nothing and grows back, so every view of it (parameters, state
    dicts, what autograd saved) is valid again afterwards.
    """

    def __init__(self, kernel: ShardedTBE) -> None:
        self._group = kernel.env.replica_pg
        self._names = kernel.table_names
        weights = kernel.flat_weights()
        self._storage = weights.untyped_storage()
        replicas = self._group.size()
        self._share_size = -(-self._storage.nbytes() // weights.element_size() // replicas)
        # Padding once, here, spares each step a padded copy of the tables.
        self._nbytes = self._share_size * replicas * weights.element_size()
        if (unpadded := self._storage.nbytes()) != self._nbytes:
            self._storage.resize_(self._nbytes)
        # Autograd knows nothing of this view, so writing through it does not fail the backward.
        self._whole = weights.new_empty(0).set_(self._storage)
        self._whole[unpadded // weights.element_size() :] = 0
        self._share: Tensor | None = None
        self._scattering: list[dist.Work] = []
        self._warned = False
        kernel.module.register_forward_pre_hook(lambda *_: self.restore(), prepend=True)
        kernel.module.register_forward_hook(self._after_forward)
        kernel.wait_with_output(self)

    def _after_forward(self, module: torch.nn.Module, _args: Any, output: Tensor) -> None:
        # Nothing would wait for a reduce-scatter without a backward. A forward inside backward is
        # activation checkpointing, and the update that needs the tables comes next.
        if not module.training or output.grad_fn is None or torch_core.in_backward():
            return
        self._share = self._whole.new_empty(self._share_size)
        self._scattering.append(
            torch_core.start_reduce_scatter(self._share, self._whole, self._group)
        )
        # A tensor's hooks run before those of its node, which may read the tables.
        output.register_hook(lambda _gradient: self.restore())

    def wait(self) -> None:
        """Finish the reduce-scatter, if one is running, and free the tables."""
        if not self._scattering:
            return
        self._scattering.pop().wait()
        if self._storage.resizable():
            torch_core.free_storage(self._storage, _FREED)
        elif not self._warned:
            self._warned = True
            logger.warning(
                "Tables %r cannot be freed, because .numpy() was called on a view of them. "
                "Clone a tensor first.",
                self._names,
            )

    def restore(self) -> None:
        """Make the tables whole, if they are not. Collective over the replicas."""
        if self._share is None:
            return
        if self._scattering:
            self._scattering.pop().wait()
        if self._storage.nbytes() != self._nbytes:
            torch_core.reallocate_storage(self._storage, self._nbytes)
        torch_core.all_gather_into(self._whole, self._share, self._group)
        self._share = None
