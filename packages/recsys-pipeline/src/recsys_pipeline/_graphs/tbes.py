"""Checks whether a graph may replay a sharded module's TBEs (table-batched embedding modules)."""

import operator
from typing import Any

from torch import Tensor
from torchrec.distributed.types import ShardedModule

from recsys_pipeline._common.contracts import (
    StepCounter,
    held_gradient,
    is_replayable,
    is_replayable_hook,
)
from recsys_pipeline._compat import nn_modules, sharded

_requires_grad = operator.attrgetter("requires_grad")


class ModuleTBEs:
    """The TBEs of the sharded module `module`, as they are in this step.

    Call `why_outside` first. The rest is meaningful only if that returns None.

    Attributes:
        tbes: The TBEs.
        inner_modules: Every module that a lookup calls, including the TBEs.
    """

    def __init__(self, module: ShardedModule) -> None:
        self._obstacle: str | None = None
        callees = sharded.replayable_callees(module)
        if isinstance(callees, str):
            self._obstacle, callees = callees, sharded.Callees([], [])
        self.tbes: list[Any] = callees.tbes  # Each is both a module and a `ReplayableLookup`.
        self.inner_modules = callees.modules
        self._hooks = nn_modules.hooks(module, *callees.modules)

    def why_outside(self) -> str | None:
        """Return why the lookup must run outside the graph, or None if it can be captured."""
        if self._obstacle:
            return self._obstacle
        if not all(map(is_replayable, self.tbes)):
            return "its tables were not switched by recsys_kernels.accelerate"
        is_plain = all(map(is_replayable_hook, self._hooks))
        return None if is_plain else "it has hooks, or is fully sharded"

    def frozen_state(self) -> list[object]:
        """Return what a capture would freeze. A graph is stale once this changes.

        That is the hooks, the addresses and `requires_grad` of the TBEs' tensors, and whether each
        TBE holds its gradient for a deferred update.
        """
        tensors = [tensor for tbe in self.tbes for tensor in nn_modules.own_tensors(tbe)]
        holds = [held and held.is_on for held in map(held_gradient, self.tbes)]
        return [*self._hooks, *map(Tensor.data_ptr, tensors), *map(_requires_grad, tensors), *holds]

    def step_counters(self) -> list[StepCounter]:
        """Return the step counter of each TBE that reports statistics."""
        return [*filter(None, (tbe.step_counter() for tbe in self.tbes))]
