"""Lets one compiled graph span the calls of sharded modules, which Dynamo cannot trace.

Where forward calls one with the prefetched ids, the trace is given placeholders with the result's
shapes. When that graph is about to run, the module is called and its result takes their place. So
a lookup runs only if forward asks for it, and in the order in which it does.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torchrec.sparse.jagged_tensor import JaggedTensor

from recsys_pipeline._compat import dynamo, sharded
from recsys_pipeline._overlap import results
from recsys_pipeline._overlap.mutation import MutationCheck
from recsys_pipeline._overlap.prefetch import Args, Call, Kwargs, Prefetch


@torch.library.custom_op("recsys_pipeline::promised", mutates_args=())
def _promised(placeholder: Tensor) -> Tensor:
    raise RuntimeError(
        "compile=True cannot be combined with this model's own torch.compile of code that calls a"
        " sharded module; remove one of them"
    )


_promised.register_fake(torch.empty_like)
_promised.register_autograd(lambda _, grad: grad)


def find_placeholders(graph: fx.Graph) -> dict[int, bool]:
    """Find the inputs that are placeholders, and make the graph use them as they are.

    Returns:
        By position and in forward's order, whether each was claimed with gradients enabled.
    """
    inputs = graph.find_nodes(op="placeholder")
    uses = graph.find_nodes(op="call_function", target=torch.ops.recsys_pipeline.promised.default)
    positions = {inputs.index(use.args[0]): use.meta["example_value"].requires_grad for use in uses}
    for use in uses:
        with graph.inserting_before(use):
            # The model may write to it. If it does not, Inductor makes no copy.
            clone = graph.call_function(torch.clone, use.args)
        use.replace_all_uses_with(clone, propagate_meta=True)
        graph.erase_node(use)
    return positions


class Promise:
    """The result of an overlapped call, if forward makes it with the prefetched arguments.

    Args:
        call: The call.
        prefetch: The step's batch.
        result: An id transform's output, or the placeholders of a lookup's.

    Dynamo traces `is_for` and `claim`.
    """

    def __init__(self, call: Call, prefetch: Prefetch, result: object) -> None:
        self.call, self.result, self._is_lookup = call, result, call.is_lookup
        self.args, self.kwargs = call.resolve(prefetch.nodes)
        self._check = MutationCheck((self.args, self.kwargs))
        self._has_grad = torch.is_grad_enabled()
        self._given: tuple[Args, Kwargs] | None = None

    def is_for(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether this call, made now, would give the result."""
        return (self._has_grad or not torch.is_grad_enabled()) and self._takes(args, kwargs)

    def _takes(self, args: Args, kwargs: Kwargs) -> bool:
        if len(args) != len(self.args) or list(kwargs) != list(self.kwargs):
            return False
        pairs = zip((*args, *kwargs.values()), (*self.args, *self.kwargs.values()), strict=True)
        return all(given is expected for given, expected in pairs)

    def claim(self, args: Args, kwargs: Kwargs) -> object:
        """Return the result, in a trace."""
        dynamo.end_graph_if_ids_were_written()  # The call is made before the graph runs.
        self._given = args, kwargs
        if not self._is_lookup:
            return self.result
        return results.map_tensors(self.result, torch.ops.recsys_pipeline.promised.default)

    def pair_with(self, result: object) -> list[tuple[Tensor, Tensor]]:
        """Return each placeholder, with its tensor in the lookup's `result` that has arrived."""
        self._check = MutationCheck((self.args, self.kwargs))  # The call saw all earlier changes.
        expected, found = results.tensors_of(self.result), results.tensors_of(result)
        kinds = [[(each.shape, each.dtype) for each in tensors] for tensors in (found, expected)]
        if kinds[0] != kinds[1]:
            raise RuntimeError(f"{self.call.name} returned {kinds[0]}, instead of {kinds[1]}")
        return list(zip(expected, map(Tensor.contiguous, found), strict=True))

    def was_kept(self) -> bool:
        """Return False if forward has claimed it, and may have changed the arguments first."""
        return self._given is None or (self._takes(*self._given) and not self._check.what_changed())


def example_of(result: object) -> object:
    """Return a lookup's result that has arrived, without its memory, for `placeholders`."""
    parts = result if type(result) is tuple else (result,)
    if not all(type(part) in (results.Pooled, results.Sequences, type(None)) for part in parts):
        return None
    return results.map_tensors(result, lambda tensor: tensor.new_empty((0, *tensor.shape[1:])))


def placeholders(call: Call, example: Any, prefetch: Prefetch) -> object | None:
    """Return a result like the one that a lookup will give, or None if its shapes are not known."""
    ids = prefetch.ids_for(call)
    inverse = ids.inverse_indices_or_none()
    is_variable = ids.variable_stride_per_key()
    samples = (inverse[1].shape[1] if inverse else 0) if is_variable else ids.stride()
    if not samples or example is None:
        return None
    if sharded.has_row_per_sample(call.module):
        return results.marked(
            results.map_tensors(example, lambda each: _placeholder(each, samples))
        )
    if not call.has_row_per_id or is_variable:
        return None
    counts = dict(zip(ids.keys(), prefetch.count_ids(ids), strict=True))
    sequences = results.Sequences()
    for key, sequence in example.items():
        if (count := counts.get(sharded.feature_of(key, counts))) is None:
            return None
        weights = sequence.weights_or_none()
        sequences[key] = JaggedTensor(
            _placeholder(sequence.values(), count),
            None if weights is None else _placeholder(weights, count),
            _placeholder(sequence.lengths(), samples),
        )
    return results.marked(sequences)


def _placeholder(example: Tensor, rows: int) -> Tensor:
    needs_grad = example.is_floating_point() and torch.is_grad_enabled()
    return example.new_empty((rows, *example.shape[1:]), requires_grad=needs_grad)
