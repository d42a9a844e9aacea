"""Runs a model's `forward` on stand-ins for its batch, its lookups and its parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import kjts, nn_modules
from recsys_pipeline._graphs.copying import Copy
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._overlap.prefetch import Call, Prefetch

DIFFERENT_CALLS = "forward calls its sharded modules differently from step to step"


class StaticBatch:
    """A copy of the batch of `prefetch` and of its id transforms' results, at fixed addresses.

    The copy has no ids, whose number varies. Reading them makes `forward` raise `Uncapturable`.
    """

    def __init__(self, prefetch: Prefetch) -> None:
        self._calls = prefetch.calls
        self._batch = _batch.rebuild(prefetch.nodes["batch"], _static_copy)
        self._nodes = _batch.walk(self._batch)
        self._transformed = {}
        for name, output in prefetch.transformed.items():
            self._transformed[name] = _batch.rebuild(output, _static_copy)
            self._nodes.update(_batch.walk(self._transformed[name], f"{name}()"))
        self._tensors = _fixed_tensors(self._nodes)

    def copies(self, prefetch: Prefetch) -> Iterator[Copy]:
        """Yield the copies that refill this batch from another of the same shape."""
        for path, static in self._tensors.items():
            node = prefetch.nodes[path]
            yield static, node if isinstance(node, Tensor) else kjts.bag_sizes(node)  # type: ignore[misc]

    def forward(self, root: nn.Module, look_up: Callable[[Call], object]) -> object:
        """Run `root.forward` on the copy, with `look_up(call)` as the result of each lookup.

        Raises:
            Uncapturable: If it reads ids, or does not make exactly the prefetched calls.
        """
        expected = list(self._calls)

        def answer(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            call = expected.pop(0) if expected else None
            if (
                call is None
                or call.module is not module
                or not call.matches(self._nodes, args, kwargs)
            ):
                raise Uncapturable(DIFFERENT_CALLS)
            return look_up(call) if call.is_lookup else self._transformed[call.name]

        modules = dict.fromkeys(call.module for call in expected)
        answers = [
            (module, {nn_modules.CALL_OVERRIDE: functools.partial(answer, module)})
            for module in modules
        ]
        try:
            with overriding(answers):
                result = root.forward(self._batch)
        except kjts.IdsWereRead:
            reason = "forward reads ids, whose number varies, outside a sharded module"
            raise Uncapturable(reason) from None
        if expected:
            raise Uncapturable(DIFFERENT_CALLS)
        return result


def _fixed_tensors(nodes: Nodes) -> dict[str, Tensor]:
    """Return the tensors that a graph may read: all but the ids and weights of jagged tensors."""
    tensors = {}
    for path, node in nodes.items():
        kind = _batch.kind_of(node)
        tensor = kjts.bag_sizes(node) if kind is Kind.KJT else node
        if kind in (Kind.TENSOR, Kind.KJT) and tensor is not None:
            tensors[path] = tensor
    return tensors


def _static_copy(node: Any) -> object:
    kind = _batch.kind_of(node)
    if kind is Kind.TENSOR:
        return node.clone()
    return kjts.seal(node) if kind is Kind.KJT else _batch.DESCEND


@contextlib.contextmanager
def aliased(modules: Sequence[nn.Module]) -> Iterator[dict[Tensor, Tensor]]:
    """Replace each of the modules' trainable tensors by a new leaf over the same memory.

    It yields a map from the real tensors to their aliases. The real ones' gradient accumulators
    belong to the compute stream and carry DDP's hooks, and a capture may touch neither.
    """
    aliases: dict[Tensor, Tensor] = {}
    # A module may cache its parameters in an attribute, as the recurrent layers do.
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    swapped = [
        (slots, name, tensor)
        for module in modules
        for slots in nn_modules.tensor_slots(module)
        for name, tensor in slots.items()
        if tensor is not None and tensor.requires_grad
    ]
    for slots, name, tensor in swapped:
        slots[name] = aliases.setdefault(tensor, nn.Parameter(tensor.detach()))
    try:
        yield aliases
    finally:
        for slots, name, tensor in swapped:
            slots[name] = tensor
        for live, before in attributes:
            live.update(before)


@contextlib.contextmanager
def as_in_backward(device: torch.device) -> Iterator[None]:
    """Turn off autocast and autograd's worker threads, as the pipeline's eager backward does."""
    with (
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
