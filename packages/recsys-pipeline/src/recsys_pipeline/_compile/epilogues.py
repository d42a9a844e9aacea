"""Has cuBLAS do what follows a matrix product, which saves a pass over the result."""

from typing import Any

import torch
from torch import fx

from recsys_pipeline._compat.dynamo import emit

_aten = torch.ops.aten


def fuse_relus(graph: fx.Graph) -> None:
    """Make each linear layer apply the ReLU that follows it."""
    for relu in graph.find_nodes(op="call_function", target=_aten.relu.default):
        linear: Any = relu.args[0]
        if _is_product(linear, _aten.addmm.default) and linear.args[0].meta["val"].dim() == 1:
            with graph.inserting_before(linear):
                fused = emit(graph, _aten._addmm_activation.default, *linear.args, **linear.kwargs)
            relu.replace_all_uses_with(fused)
            graph.erase_node(relu)
            graph.erase_node(linear)


def fuse_casts(graph: fx.Graph) -> None:
    """Under autocast, make each product that gives a weight's gradient write float32."""
    for cast in graph.output_node().all_input_nodes:
        if cast.target is not torch.ops.prims.convert_element_type.default or len(cast.users) > 1:
            continue
        source: Any = cast.args[0]
        is_transposed = source.target is _aten.permute.default and len(source.users) == 1
        product = source.args[0] if is_transposed else source
        is_widened = cast.args[1] is torch.float32 and source.meta["val"].itemsize == 2
        if is_widened and _is_product(product, _aten.mm.default):
            with graph.inserting_before(product):
                fused = emit(graph, _aten.mm.dtype, *product.args, torch.float32)
                if is_transposed:
                    fused = emit(graph, _aten.permute.default, fused, source.args[1])
            cast.replace_all_uses_with(fused)
            for node in dict.fromkeys((cast, source, product)):
                graph.erase_node(node)


def _is_product(node: fx.Node, op: object) -> bool:
    """Return whether `node` calls `op` on a GPU, and has one reader."""
    return node.target is op and len(node.users) == 1 and node.meta["val"].is_cuda
