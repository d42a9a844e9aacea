"""Runs the lookups' backward after the dense layers', and only where a gradient has arrived."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Detach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, source: list[Tensor], reached: list[Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.edge, ctx.reached = torch.autograd.graph.get_gradient_edge(source[0]), reached
        return source[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            ctx.reached.append((ctx.edge, grad))
        return None, None, None


class SplitBackward:
    """Stops a backward pass at the embeddings, and continues it from those that got a gradient.

    Autograd would give zeros to a lookup that a compiled graph takes and the loss does not use, and
    its optimizer would then apply momentum and weight decay.

    Attributes:
        anchors: For each embedding tensor, the leaf that the first pass must reach if it is to
            continue from there. They get no gradient.
    """

    def __init__(self) -> None:
        self.anchors: list[Tensor] = []
        self._reached: list[tuple[torch.autograd.graph.GradientEdge, Tensor]] = []

    def detach(self, tensor: Tensor) -> Tensor:
        """Return the tensor for the dense layers."""
        if not tensor.requires_grad:
            return tensor
        self.anchors.append(torch.empty(0, device=tensor.device, requires_grad=True))
        return _Detach.apply(self.anchors[-1], [tensor], self._reached)

    def finish(self, inputs: Sequence[Tensor] | None = None) -> None:
        """Run the lookups' backward. `inputs` is as for `Tensor.backward`."""
        if self._reached:
            edges, grads = zip(*self._reached, strict=True)
            self._reached.clear()
            torch.autograd.backward(edges, grads, inputs=inputs)
