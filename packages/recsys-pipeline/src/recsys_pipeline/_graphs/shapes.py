"""Tells shapes of batch apart, and keeps what has been learned about each."""

from collections.abc import Hashable
from typing import Any

import torch

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import kjts, sharded
from recsys_pipeline._graphs.capacity import Capacity
from recsys_pipeline._graphs.embeddings import ResultSpec
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._overlap.prefetch import Prefetch

# Each node's path and description, the calls, the ranks' batch sizes, and torch's modes.
ShapeKey = tuple[tuple[tuple[str, Hashable], ...], Hashable, Hashable, Hashable]


class BatchShape:
    """What is known about the batches that have one `key_of`.

    Attributes:
        number: This rank's number for the shape in a vote, from 1.
        probe: Observes, or has observed, a forward on such a batch.
        is_checked: Whether the probe's findings have been evaluated.
        obstacle: Why such a batch cannot be captured, or None.
        specs: Describes each lookup's result, by the name of its call. None if it is unused.
        distinct_gathers: The keys of the indexings that `index_backward` may speed up.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.probe: Probe | None = None
        self.is_checked = False
        self.obstacle: str | None = None
        self.specs: dict[str, ResultSpec | None] = {}
        self.distinct_gathers: set[Hashable] = set()
        self._capacities: dict[str, Capacity] = {}

    def fit(self, call: str, counts: list[int]) -> bool:
        """Fit the capacity of the lookup `call` to `counts`, and return whether it changed."""
        capacity = self._capacities.get(call)
        if capacity is None or len(capacity.sizes) != len(counts):
            self._capacities[call] = Capacity(counts)
            return capacity is not None
        return capacity.adapt(counts)

    def capacity_of(self, call: str) -> list[int]:
        """Return the capacity for each count that `fit` was given for the lookup `call`."""
        return self._capacities[call].sizes if call in self._capacities else []


def key_of(prefetch: Prefetch, device: torch.device) -> ShapeKey:
    """Return all that Python code can learn of a step's inputs without reading a tensor's values.

    Raises:
        Uncapturable: If the batch has a part that cannot be copied into a graph.
    """
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return (
        tuple([(path, _describe(path, node, device)) for path, node in prefetch.nodes.items()]),
        tuple([call.signature for call in prefetch.calls]),
        tuple(sharded.batch_sizes_per_rank(prefetch.results[call][0]) for call in prefetch.lookups),
        (autocast, torch.backends.cuda.matmul.fp32_precision, torch.is_inference_mode_enabled()),
    )


def differences(key: ShapeKey, other: ShapeKey) -> str:
    """Name the parts of the batch in which two keys differ, for a message."""
    paths = [path for path, node in key[0] if (path, node) not in other[0]]
    return ", ".join(paths) or "another rank's batches"


def _describe(path: str, node: Any, device: torch.device) -> tuple[object, ...]:
    kind = _batch.kind_of(node)
    if kind is Kind.TENSOR:
        if node.device != device or node.requires_grad or node.layout is not torch.strided:
            raise Uncapturable(f"{path} is not a dense CUDA tensor without gradient")
        return node.shape, node.dtype
    if kind is Kind.KJT:
        sizes, weights = kjts.bag_sizes(node), node.weights_or_none()
        if sizes is None or node.variable_stride_per_key():
            raise Uncapturable(f"{path} has a variable batch size per feature")
        types = sizes.dtype, node.values().dtype, None if weights is None else weights.dtype
        return tuple(node.keys()), sizes.shape, types, kjts.has_lengths(node)
    if kind is Kind.OPAQUE:
        raise Uncapturable(f"{path} is a {type(node).__name__}, which a graph cannot be given")
    return type(node), node if kind is Kind.CONSTANT else None
