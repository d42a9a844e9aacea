"""The kernels of a sharded module: whether a graph may replay them, and what it would freeze."""

import operator
from typing import Any

from torch import Tensor

from recsys_pipeline._common.contracts import (
    ReplayableLookup,
    StepCounter,
    held_gradient,
    is_replayable,
    is_replayable_hook,
)
from recsys_pipeline._compat import nn_modules, sharded

_requires_grad = operator.attrgetter("requires_grad")


class Kernels:
    """As they are in this step. Ask for the rest only once `why_outside` has found nothing."""

    def __init__(self, module: Any) -> None:
        self._obstacle: str | None = None
        callees = sharded.replayable_callees(module)
        if isinstance(callees, str):
            self._obstacle, callees = callees, sharded.Callees([], [])
        self.all: list[Any] = callees.tbes
        self.inner_modules = callees.modules
        self._hooks = nn_modules.hooks(module, *callees.modules)

    def why_outside(self) -> str | None:
        if self._obstacle:
            return self._obstacle
        if not all(map(is_replayable, self.all)):
            return "its tables are not on recsys_kernels.accelerate"
        is_plain = all(map(is_replayable_hook, self._hooks))
        return None if is_plain else "it has hooks, or is fully sharded"

    def form(self) -> list[Any]:
        """The hooks, where the kernels' tensors are, whether they train and whether they hold."""
        tensors = [each for kernel in self.all for each in nn_modules.own_tensors(kernel)]
        holds = [held and held.is_on for held in map(held_gradient, self.all)]
        return [*self._hooks, *map(Tensor.data_ptr, tensors), *map(_requires_grad, tensors), *holds]

    def step_counters(self) -> list[StepCounter]:
        kernels: list[ReplayableLookup] = self.all
        return [*filter(None, (kernel.step_counter() for kernel in kernels))]
