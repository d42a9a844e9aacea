"""What is known of one shape of batch, and what tells one shape from another."""

from typing import Any

import torch

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import kjts, sharded
from recsys_pipeline._graphs.capacity import Capacity
from recsys_pipeline._graphs.embeddings import ResultForm
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._overlap.prefetch import Prefetch


class Shape:
    def __init__(self, number: int) -> None:
        self.number = number  # What this rank calls it in a vote.
        self.probe: Probe | None = None
        self.is_checked = False
        self.obstacle: str | None = None
        self.forms: dict[str, ResultForm | None] = {}
        self.distinct_gathers: set[Any] = set()
        self._capacities: dict[str, Capacity] = {}

    def make_room(self, call: str, counts: list[int]) -> bool:
        """Make room for a lookup's ids or rows, and return whether graphs had other room."""
        capacity = self._capacities.get(call)
        if capacity is None or len(capacity.sizes) != len(counts):
            self._capacities[call] = Capacity(counts)
            return capacity is not None
        return capacity.adapt(counts)

    def room_for(self, call: str) -> list[int]:
        return self._capacities[call].sizes if call in self._capacities else []


def key_of(prefetch: Prefetch, device: torch.device) -> tuple[Any, ...]:
    """All that Python code can learn of a step's inputs without reading a tensor."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return (
        tuple([(path, _form(path, node, device)) for path, node in prefetch.nodes.items()]),
        tuple([call.signature for call in prefetch.calls]),
        tuple(sharded.batch_sizes_per_rank(prefetch.results[call][0]) for call in prefetch.lookups),
        (autocast, torch.backends.cuda.matmul.fp32_precision, torch.is_inference_mode_enabled()),
    )


def differences(key: tuple[Any, ...], other: tuple[Any, ...]) -> str:
    paths = [path for path, form in key[0] if (path, form) not in other[0]]
    return ", ".join(paths) or "another rank's batches"


def _form(path: str, node: Any, device: torch.device) -> Any:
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
