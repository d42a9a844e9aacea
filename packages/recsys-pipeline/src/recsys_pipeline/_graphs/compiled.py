"""Runs compiled dense layers in a capture. A capture cannot compile, so a rehearsal comes first.

The lookups run before forward, so that nothing interrupts Dynamo's trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Nodes
from recsys_pipeline._graphs import host_reads, stand_ins
from recsys_pipeline._graphs.buffers import Writable
from recsys_pipeline._graphs.interception import Args, Function, Kwargs
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable, users_line
from recsys_pipeline._graphs.outside import guess_rows
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import lengths_of_key, result_root
from recsys_pipeline._graphs.readiness import Ready
from recsys_pipeline._graphs.rewrites import Rewrites
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap import results
from recsys_pipeline._overlap.prefetch import Call


def run_forward(
    parts: ModelParts, nodes: Nodes, calls: Sequence[Call], answers: Sequence[object]
) -> object:
    """Do as `stand_ins.run_forward` does, with each call's result known beforehand."""
    marked = list(map(results.marked, answers))
    with parts.answers.giving(marked) as made, stand_ins.with_sealed_ids():
        result = parts.forward_without_wrappers(nodes["batch"], may_compile=True)
    if len(made) != len(calls) or not all(
        call.module is module and call.matches(nodes, args, kwargs)
        for call, (module, args, kwargs) in zip(calls, made, strict=True)
    ):
        raise Uncapturable(stand_ins.different_calls())
    return result


class _Rehearsal(Rewrites):
    """Also checks the host reads, which a compiled graph may drop or make in another order."""

    def host_read(self, read: Function, args: Args, kwargs: Kwargs) -> object:
        result, answer = read(*args, **kwargs), super().host_read(read, args, kwargs)
        if host_reads.value_key(result) != host_reads.value_key(answer):
            what = "compiled code reads other values on the host than eager code does"
            raise Uncapturable(Obstacle(what, "Leave capture_scalar_outputs off", users_line()))
        return result


def rehearse(
    parts: ModelParts, step: Ready, read_inputs: Callable[[Rewrites], Nodes], training: bool
) -> None:
    """Run forward and backward on stand-ins like the capture's, with zeros for the embeddings.

    It has no collective, and leaves the model and the random generators as they were.
    """
    trace, modules = step.trace, parts.dense_modules()
    rewrites = _Rehearsal(parts.device, trace.answers, trace.has_padding)
    leaves: list[Tensor] = []

    def zeros(example: Tensor, *rows: int) -> Tensor:
        shape = *rows, *example.shape[len(rows) :]
        tensor = torch.zeros(shape, dtype=example.dtype, device=parts.device)
        if not example.requires_grad:
            return tensor
        leaves.append(tensor.requires_grad_())
        return Writable.apply(tensor)

    def replace(path: str, node: Any) -> object:
        if isinstance(node, Tensor):
            return zeros(node)
        if not isinstance(node, JaggedTensor):
            return _batch.map_tensors(node, Tensor.clone)
        rows, lengths, weights = guess_rows(node), node.lengths(), node.weights_or_none()
        if (slot := trace.rows[path]) is not None:
            rows = step.shape.capacities[slot[0]].sizes[slot[1]]
            lengths = lengths_of_key(step.nodes, *slot, lengths.dtype)
        weights = None if weights is None else zeros(weights, rows)
        return JaggedTensor(zeros(node.values(), rows), weights, lengths.clone())

    with stand_ins.restoring(modules, parts.device), stand_ins.aliased(modules) as aliases:
        with rewrites.intercepting():
            nodes = read_inputs(rewrites)
        answers = []
        for call in step.calls:
            root = result_root(call)
            own = (
                stand_ins.substitute(trace.results[call.name], root, replace)
                if call.is_lookup
                else nodes
            )
            answers.append(results.arrived(own[root]))
        with rewrites.in_compiled_code("default"):
            loss, _ = split_result(run_forward(parts, nodes, step.calls, answers), training)
            if training:
                with stand_ins.as_in_backward(parts.device):
                    inputs = [*leaves, *aliases.values()]
                    torch.autograd.grad(loss.sum(), inputs, allow_unused=True)
