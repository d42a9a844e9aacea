"""Finds the leaves that only a compiled graph's unused outputs depend on.

A compiled backward takes zeros for an output that the loss does not use, and so returns zeros where
autograd would return None. Weight decay and momentum would then move those weights.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from recsys_pipeline import _batch
from recsys_pipeline._compat import dynamo, torch_core

_Edge = tuple[Any, int]  # An autograd node, and the number of one of its forward's outputs.
_UNNEEDED = "recsys_pipeline.unneeded"  # In a node's metadata: the edges that each output skips.


def leaves_of(loss: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Return the leaves that `loss` depends on, and the others that its backward would reach."""
    seen: set[_Edge] = set()
    found: dict[Tensor, bool] = {}
    passed_over: list[_Edge] = []
    for pending, is_used in (([(loss.grad_fn, loss.output_nr)], True), (passed_over, False)):
        while pending:
            edge: _Edge = pending.pop()
            node, output = edge
            if node is not None and edge not in seen:
                seen.add(edge)
                unneeded = node.metadata.get(_UNNEEDED, {}).get(output, ())
                for parent in node.next_functions:
                    (passed_over if parent in unneeded else pending).append(parent)
                if hasattr(node, "variable"):
                    found.setdefault(node.variable, is_used)
    return [leaf for leaf in found if found[leaf]], [leaf for leaf in found if not found[leaf]]


def marking(compiled: Callable[..., Any], needs: dict[int, set[int]]) -> Callable[..., Any]:
    """Return a graph's `compiled` code, which also tells `leaves_of` what each output `needs`."""
    optional = set().union(*needs.values()) - set.intersection(*needs.values() or [set()])

    def run(*inputs: Any) -> Any:
        edges = {at: _edge(inputs[at]) for at in optional if _has_gradient(inputs[at])}
        first_number = torch_core.next_sequence_number()
        outputs = compiled(*inputs)
        for position, needed in needs.items():
            base: Any = torch_core.base_of(outputs[position])
            if dynamo.is_compiled_backward(base.grad_fn, first_number):
                unneeded = {edge for at, edge in edges.items() if at not in needed}
                known = base.grad_fn.metadata.setdefault(_UNNEEDED, {})
                known[base.output_nr] = known.get(base.output_nr, unneeded) & unneeded
        return outputs

    return run if optional else compiled


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _edge(tensor: Tensor) -> _Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def inputs_behind(graph: fx.Graph) -> dict[int, set[int]]:
    """Return the positions of the inputs that each output with a gradient may depend on.

    A tensor and its views count as one, since a write to any of them changes all.
    """
    behind: dict[object, set[int]] = defaultdict(set)

    def keys(node: fx.Node) -> list[object]:
        examples = _batch.tensors_in(_batch.walk(node.meta.get("example_value")))
        return [node, *(id(torch_core.base_of(each)) for each in examples)]

    def behind_any(*nodes: fx.Node) -> set[int]:
        return set().union(*(behind[key] for node in nodes for key in keys(node)))

    placeholders = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        if node.op == "output" or node.target == "detach":
            continue
        read, written = behind_any(*node.all_input_nodes), keys(node)
        if node in placeholders:
            read = {placeholders[node]}
        elif len(written) == 1:  # As `x[i] = y` does, with no result.
            written += [key for each in node.all_input_nodes for key in keys(each)]
        for key in written:
            behind[key] |= read
    outputs: Any = graph.output_node().args[0]
    return {
        at: behind_any(node)
        for at, node in enumerate(outputs if isinstance(outputs, (tuple, list)) else ())
        if isinstance(node, fx.Node) and _has_gradient(node.meta.get("example_value"))
    }
