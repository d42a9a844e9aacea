"""Compiles a function that calls the model, and records what could not be compiled."""

import itertools
import logging
import os
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torchrec
from torch import Tensor, fx

from recsys_pipeline._compat import dynamo
from recsys_pipeline._compile import (
    epilogues,
    jagged,
    products,
    promises,
    rounding,
    slices,
    unused_outputs,
)
from recsys_pipeline._overlap.prefetch import Args, Kwargs

_logger = logging.getLogger("recsys_pipeline")

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_OURS, *(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, torchrec)))
_ANYWHERE = "forward"
_serial_numbers = itertools.count()


@torch.compiler.allow_in_graph
def _as_loss(loss: Tensor) -> Tensor:
    """Mark the only result of a graph that backward starts from."""
    return loss.view_as(loss)


def _entry(function: Callable[..., Any], args: Args, kwargs: Kwargs, gives_loss: bool) -> object:
    result = function(*args, **kwargs)
    is_pair = gives_loss and isinstance(result, (tuple, list)) and len(result) == 2
    if is_pair and isinstance(result[0], Tensor) and result[0].requires_grad:
        return _as_loss(result[0]), result[1]
    return result


class Compiler:
    """One pipeline's compiled code. Dynamo keeps this object, so it must not refer to the model.

    Args:
        bucket_bytes: The size of DDP's buckets, or None if no all-reduce is to overlap backward.

    Attributes:
        graphs: How many graphs have been compiled.
        not_compiled: Why Dynamo could not trace a line, by the user's file and line.
        keep: Returns the replacements of a graph's placeholders, just before it runs. It is given
            each with whether it needs a gradient.
    """

    def __init__(self, bucket_bytes: int | None) -> None:
        self.graphs = 0
        self.not_compiled: dict[str, str] = {}
        self.keep: Callable[[dict[Tensor, bool]], list[Tensor]] = list
        self._bucket_bytes, self._has_logged = bucket_bytes, False
        self._entries: dict[Hashable, Callable[..., object]] = {}

    @torch.compiler.disable  # The user may have compiled the caller.
    def call(
        self,
        function: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        use: str,
        gives_loss: bool,
    ) -> object:
        """Return `function(*args, **kwargs)`, compiled.

        Args:
            function: The model's forward, or a function that calls it.
            args: Its arguments.
            kwargs: Its keyword arguments.
            use: A name for the caller, whose arguments have other types than other callers'.
            gives_loss: Whether the function returns the step's `(loss, output)`.
        """
        key = use, torch.is_grad_enabled()
        if key not in self._entries:
            # Dynamo limits recompiles for each code object, and finds varying sizes by its name.
            code = _entry.__code__.replace(co_name=f"forward_{next(_serial_numbers)}")
            entry = types.FunctionType(code, globals())
            self._entries[key] = torch.compile(entry, backend=self._compile)
        log, self._has_logged = dynamo.Log(), False
        with dynamo.tracing_what_it_can():
            result = self._entries[key](function, args, kwargs, gives_loss)
        for failure in itertools.starmap(_explain, log.failures()):
            if failure is not None:
                self.not_compiled.setdefault(*failure)
        return result

    def _compile(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., object]:
        """The backend that Dynamo gives each traced graph to."""
        nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]
        if [node.target for node in nodes] == [_as_loss]:
            return graph.forward
        dynamo.require_fresh_randomness()
        if not self._has_logged:
            self._has_logged = True
            _logger.warning("Compiling the dense layers, which may take a minute")
        positions = promises.find_placeholders(graph.graph)
        _detach_all_but_the_loss(graph.graph)
        rounding.mark_embeddings(graph.graph, inputs)
        graph.recompile()
        backend: dynamo.Backend = _inductor
        if self._bucket_bytes is not None and torch.is_grad_enabled():
            backend = dynamo.by_bucket(backend, self._bucket_bytes)
        compiled = backend(graph, inputs)
        self.graphs += 1
        if not positions:
            return compiled

        def run(*given: Any) -> object:
            tensors = self.keep({given[at]: trains for at, trains in positions.items()})
            kept = dict(zip(positions, tensors, strict=True))
            return compiled(*map(kept.get, itertools.count(), given))

        return run


def _inductor(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    passes = [slices.fuse_concatenations, slices.lay_out_gradients]
    passes += epilogues.fuse_relus, epilogues.fuse_casts, products.transpose_operands
    decompositions = jagged.decompositions() | products.decompositions()
    changes = dynamo.Changes(decompositions, [rounding.share_casts], passes)
    needs = unused_outputs.inputs_behind(graph.graph)  # Before Inductor changes the graph.
    return unused_outputs.marking(dynamo.inductor(graph, inputs, changes), needs)


def _detach_all_but_the_loss(graph: fx.Graph) -> None:
    """Detach the other results, so that a parameter that only they use gets None and not zeros."""
    for loss in graph.find_nodes(op="call_function", target=_as_loss):
        # Negated twice, so that it gets memory of its own. Otherwise Inductor may return one tensor
        # for both `loss * 1` and `loss.detach()`, which then has no gradient.
        with graph.inserting_before(loss):
            negated = graph.call_function(torch.neg, loss.args)
        negated.meta, loss.target, loss.args = dict(loss.meta), torch.neg, (negated,)
        output = graph.output_node()
        for node in output.all_input_nodes:
            example = node.meta.get("example_value")
            if node is not loss and isinstance(example, Tensor) and example.requires_grad:
                with graph.inserting_before(output):
                    detached = graph.call_method("detach", (node,))
                detached.meta["example_value"] = example.detach()
                output.replace_input_with(node, detached)


def _explain(stack: Sequence[tuple[str, int | None]], message: str) -> tuple[str, str] | None:
    """Return the user's file and line of one of Dynamo's failures and the reason, if it has any."""
    outside = [frame for frame in stack if not frame[0].startswith(_OURS)]
    if stack and (not outside or stack[-1][0] == dynamo.__file__):
        return None
    own = [frame for frame in outside if not frame[0].startswith(_LIBRARIES)]
    where = "{}:{}".format(*(own or outside)[-1]) if outside else _ANYWHERE
    if stack and stack[-1][0].startswith(os.path.dirname(__file__)):
        return where, "it calls a sharded module or an id transform that must run between graphs"
    first, *rest = message.splitlines()
    return where, rest[0] if first.endswith(":") and rest else first  # Its errors are nested.
