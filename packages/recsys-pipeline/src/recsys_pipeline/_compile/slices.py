"""Joins the slices of one tensor in one kernel, or in none.

A model that concatenates the features of a `KeyedTensor` does that in forward and again in
backward, where Inductor would launch a kernel for each feature.
"""

import itertools
import math
import operator
from typing import Any

import torch
from torch import fx

from recsys_pipeline._compat.dynamo import emit, is_backward, replace_output

_aten = torch.ops.aten
_FEWEST = 4  # Inductor does as well with fewer slices.
_VECTOR_BYTES = 16


def fuse_concatenations(graph: fx.Graph) -> None:
    """Replace each `cat` of slices of one tensor, in a graph of ATen operators, by a gather."""
    cat: Any
    for cat in graph.find_nodes(op="call_function", target=_aten.cat.default):
        parts, dim = cat.args[0], (*cat.args, 0)[1] % cat.meta["val"].dim()
        slices = [each for part in parts if (each := _as_slice(part, dim))]
        sources, spans = {source for source, _ in slices}, [span for _, span in slices if span]
        if len(slices) == len(parts) and len(spans) >= _FEWEST and len(sources) == 1:
            with graph.inserting_before(cat):
                cat.replace_all_uses_with(_gather(graph, sources.pop(), dim, spans))
            graph.erase_node(cat)


def lay_out_gradients(graph: fx.Graph) -> None:
    """Return a gradient's columns where they are if that allows wide loads, and else contiguous.

    That is how the tables' kernels read the gradient of embeddings that were concatenated.
    """
    node: Any
    for node in graph.output_node().all_input_nodes if is_backward(graph) else ():
        columns = node.args[0] if node.target is _aten.clone.default else node
        if columns.target is not _aten.slice.Tensor or (rows := columns.meta["val"]).dim() != 2:
            continue
        steps = rows.stride(0), rows.storage_offset()
        if rows.stride(1) != 1 or set(map(type, steps)) != {int}:
            continue
        if math.gcd(*steps) * rows.itemsize % _VECTOR_BYTES == 0:
            replace_output(graph, node, columns)
        elif node is columns:
            with graph.inserting_after(node):
                copy = emit(graph, _aten.clone.default, node, memory_format=torch.contiguous_format)
            replace_output(graph, node, copy)


def _as_slice(node: Any, dim: int) -> tuple[fx.Node, range] | None:
    """Return a tensor and a range, if `node` is that fixed slice of it along `dim`."""
    if node.target is operator.getitem and node.args[0].target is _aten.split_with_sizes.default:
        split, index = node.args
        source, sizes, own_dim = (split.args + (0,))[:3]  # noqa: RUF005
        if set(map(type, sizes)) != {int}:
            return None
        start, end = sum(sizes[:index]), sum(sizes[: index + 1])
    elif node.target is _aten.slice.Tensor and len(node.args) == 4:
        source, own_dim, start, end = node.args
    else:
        return None
    shape = source.meta["val"].shape
    if own_dim % len(shape) != dim or {type(shape[dim]), type(start), type(end)} != {int}:
        return None
    return source, range(shape[dim])[start:end]


def _gather(graph: fx.Graph, source: fx.Node, dim: int, spans: list[range]) -> fx.Node:
    """Add the nodes that give these spans of `source` end to end."""
    example = source.meta["val"]
    *starts, total = itertools.accumulate(map(len, spans), initial=0)
    shifts = [span.start - start for span, start in zip(spans, starts, strict=True)]
    if len(set(shifts)) == 1:
        result = emit(graph, _aten.slice.Tensor, source, dim, shifts[0], shifts[0] + total)
        return emit(graph, _aten.clone.default, result, memory_format=torch.contiguous_format)
    # Whole blocks are gathered, so that the loads stay wide.
    block = math.gcd(example.shape[dim], total, *starts, *shifts)
    options = {"dtype": torch.int32, "device": example.device, "requires_grad": False}
    iota = torch.ops.prims.iota.default
    positions = index = emit(graph, iota, total // block, start=0, step=1, **options)
    for start, shift, previous in zip(starts, shifts, [0, *shifts], strict=False):
        if shift != previous:
            moved = emit(graph, _aten.add.Tensor, positions, shift // block)
            is_later = emit(graph, _aten.ge.Scalar, positions, start // block)
            index = emit(graph, _aten.where.self, is_later, moved, index)
    sizes = [
        size if isinstance(size, int) else emit(graph, _aten.sym_size.int, source, at)
        for at, size in enumerate(example.shape)
    ]
    before, after, count = sizes[:dim], sizes[dim + 1 :], example.shape[dim] // block
    blocks = emit(graph, _aten.reshape.default, source, [*before, count, block, *after])
    blocks = emit(graph, _aten._unsafe_index.Tensor, blocks, [*[None] * dim, index])
    return emit(graph, _aten.reshape.default, blocks, [*before, total, *after])
