"""Keeps embeddings only in bfloat16, where autocast makes such a copy of them anyway.

A cross network multiplies its input by a matrix, and also reads it in float32 in every layer, both
ways. Reading the matrix product's copy instead halves that traffic. Gradients stay in float32.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from recsys_pipeline import _batch
from recsys_pipeline._compat.dynamo import emit, with_autocast_state
from recsys_pipeline._overlap.results import is_embedding

_aten, _cast = torch.ops.aten, torch.ops.prims.convert_element_type.default
_MOVES = (_aten.cat.default, _aten.clone.default, _aten._unsafe_view.default, operator.getitem)


@torch.library.custom_op("recsys_pipeline::embeddings", mutates_args=())
def _embeddings(values: Tensor) -> Tensor:
    return values.clone()


_embeddings.register_fake(torch.empty_like)
_embeddings.register_autograd(lambda _, grad: grad)
_MARK = torch.ops.recsys_pipeline.embeddings.default


def mark_embeddings(graph: fx.Graph, inputs: list[Any]) -> None:
    """Mark the embeddings among the inputs of Dynamo's graph, if only autocast code reads them."""
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if is_embedding(value) and node.users and _stays_under_autocast(node, value.device.type):
            with graph.inserting_before(min(node.users)):
                marked = graph.call_function(_MARK, (node,))
            node.replace_all_uses_with(marked, lambda user: user.target is not _MARK)
            marked.meta["example_value"] = node.meta["example_value"]


def _stays_under_autocast(embeddings: fx.Node, device_type: str) -> bool:
    """Return whether autocast is on wherever they, or a float32 result of them, are read."""
    exact = {embeddings}
    for node, is_on in with_autocast_state(embeddings.graph, device_type):
        if not exact.isdisjoint(node.all_input_nodes):
            values = _batch.tensors_in(_batch.walk(node.meta.get("example_value")))
            if not is_on and values:
                return False
            # A scalar, such as the loss, may leave it.
            if any(value.dtype is torch.float32 and value.dim() for value in values):
                exact.add(node)
    return True


def share_casts(graph: fx.Graph) -> None:
    """In the joint graph of forward and backward, make every reader use autocast's copy."""
    embeddings = set(graph.find_nodes(op="call_function", target=_MARK))
    for node in embeddings:
        node.target = _aten.clone.default
    for node in graph.nodes:
        if node.target in _MOVES or getattr(node.target, "is_view", False):
            exact = [each for each in node.all_input_nodes if not _is_unchanged_by_rounding(each)]
            if exact and embeddings.issuperset(exact):
                embeddings.add(node)
    for cast in graph.find_nodes(op="call_function", target=_cast):
        source: Any = cast.args[0]
        if source in embeddings and cast.args[1] is torch.bfloat16 and len(source.users) > 1:
            others = set(source.users) - {cast, graph.output_node()}
            source.append(cast)
            with graph.inserting_after(cast):
                widened = emit(graph, _cast, cast, source.meta["val"].dtype)
            source.replace_all_uses_with(widened, others.__contains__)


def _is_unchanged_by_rounding(node: Any) -> bool:
    value = (node.args[0] if node.target is _cast else node).meta["val"]
    return isinstance(value, torch.SymInt) or getattr(value, "dtype", None) is torch.bfloat16
