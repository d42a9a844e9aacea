"""Connects a graph to a lookup that runs outside it.

The lookup's embeddings are copied into the graph, and their gradients are read back from it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Nodes
from recsys_pipeline._compat import torch_core
from recsys_pipeline._graphs import buffers, stand_ins
from recsys_pipeline._graphs.buffers import JaggedBuffer, TensorBuffer
from recsys_pipeline._graphs.obstacles import Obstacle
from recsys_pipeline._graphs.probe import Trace, result_root
from recsys_pipeline._graphs.shapes import Shape
from recsys_pipeline._overlap.prefetch import Call


def guess_rows(sequence: JaggedTensor) -> int:
    """Return a size for a sequence whose count is not known. Dynamo would fix one of 0 or 1."""
    return max(len(sequence.values()), 2)


class OutsideResult:
    """A graph's buffers for the result of `call`. Ids in it, such as remapped ones, are passengers.

    Attributes:
        obstacle: Why the buffers may be too small for another batch, or None.
        leaves: The capture's embeddings that get a gradient, by path.
        targets: The buffers' tensors.
    """

    def __init__(self, call: Call, shape: Shape[Trace], trace: Trace, device: torch.device) -> None:
        self.obstacle: Obstacle | None = None
        self.leaves: dict[str, Tensor] = {}
        self._root, self._example = result_root(call), trace.results[call.name]
        self._ids = [
            at for at, node in self._example.items() if isinstance(node, KeyedJaggedTensor)
        ]
        self._buffers: dict[str, TensorBuffer | JaggedBuffer] = {}

        def allocate(path: str, node: Tensor | JaggedTensor) -> None:
            if isinstance(node, Tensor):
                make: Callable[..., Any] = TensorBuffer
                sizes: tuple[object, ...] = ()
            elif (slot := trace.rows[path]) is not None:
                rows = shape.capacities[slot[0]].sizes[slot[1]]
                make, sizes = JaggedBuffer, (rows, slot not in trace.pins)
            else:
                what = f"{call.name} runs outside the graph, and returns an unknown number of rows"
                self.obstacle = Obstacle(what, "Call recsys_kernels.accelerate")
                make, sizes = JaggedBuffer, (guess_rows(node), True)
            if (path, sizes) not in shape.buffers:
                shape.buffers[path, sizes] = make(node, *sizes, device)
            self._buffers[path] = shape.buffers[path, sizes]

        stand_ins.substitute(self._example, self._root, allocate, self._ids)
        self.targets = buffers.targets(self._buffers)

    def read(self, reads: dict[str, str | None]) -> object:
        """Return the result during a capture. Its passengers report to `reads`."""

        def replace(path: str, _: object) -> object:
            value = self._buffers[path].read()
            if (leaf := self._buffers[path].leaf).requires_grad:
                self.leaves[path] = leaf
            return value

        return stand_ins.substitute(self._example, self._root, replace, self._ids, reads)[
            self._root
        ]

    def release_gradients(self) -> None:
        """Let other graphs reuse the gradients' memory, since they are consumed within the step."""
        grads = {path: leaf.grad for path, leaf in self.leaves.items() if leaf.grad is not None}
        self._grads = {path: torch_core.unowned_alias(grad) for path, grad in grads.items()}
        for leaf in self.leaves.values():
            leaf.grad = None

    def receive(
        self, result: object, sources: list[Tensor], trained: list[tuple[Tensor, Tensor]]
    ) -> Nodes:
        """Wait for a step's `result`, and return its nodes.

        It adds to `sources` one for each of `targets`, and to `trained` each embedding tensor with
        the gradient that the replay will write.
        """
        nodes = _batch.walk(stand_ins.awaited(result), self._root)
        for path, buffer in self._buffers.items():
            node = nodes[path]
            tensor = node if isinstance(node, Tensor) else node.values()
            is_short = tensor is not node and len(tensor) < len(buffer.leaf)
            if tensor.shape[is_short:] != buffer.leaf.shape[is_short:]:
                raise RuntimeError(f"{path} has the shape {tensor.shape}, not {buffer.leaf.shape}")
            if path in self._grads:
                trained.append((tensor, self._grads[path][: len(tensor)]))
        with torch.no_grad():
            sources += [source.detach() for source in buffers.sources(self._buffers, nodes)]
        return nodes
