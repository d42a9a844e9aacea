"""Checks the arguments of a lookup, and computes the layout of variable batches.

In a variable batch, each feature has its own batch size on each rank.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys_kernels._geometry import Geometry

# Kernels index ids with int32, and a tile may reach a little past the last id.
MAX_IDS = 2_000_000_000
_ID_TYPES = (torch.int32, torch.int64)
_read_by_graphs: dict[int, Tensor] = {}

# For each feature, the batch size on each rank.
VariableSizes = tuple[tuple[int, ...], ...]


class Shape(NamedTuple):
    """The sizes of a batch, which the host knows without reading a tensor."""

    ids: int
    bags: int
    samples: int  # Bags per feature. In a variable batch, the most that any feature has.
    output: tuple[int, ...]  # The shape of the lookup's result.
    sizes: VariableSizes | None  # None unless the batch is variable.
    is_deferred: bool = False  # Its gradient is expected to be held. This changes no result.

    def bags_per_feature(self, features: int) -> list[int]:
        return [self.samples] * features if self.sizes is None else list(map(sum, self.sizes))


def check_tensors(
    device: torch.device,
    features: int,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
) -> None:
    """Raise `TypeError` or `ValueError` if a tensor has the wrong dtype, shape or device."""
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        _check_vector(name, tensor, device)
        if tensor.dtype not in _ID_TYPES:
            raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if per_sample_weights is not None:
        _check_vector("per_sample_weights", per_sample_weights, device)
        if not per_sample_weights.is_floating_point():
            raise TypeError(f"per_sample_weights must be floats, not {per_sample_weights.dtype}")
        if per_sample_weights.numel() != indices.numel():
            raise ValueError(
                f"per_sample_weights has {per_sample_weights.numel()} entries "
                f"for {indices.numel()} indices"
            )
    if feature_requires_grad is not None:
        _check_vector("feature_requires_grad", feature_requires_grad, device)
        if feature_requires_grad.numel() != features:
            raise ValueError(
                f"feature_requires_grad has {feature_requires_grad.numel()} entries "
                f"for {features} features"
            )


def _check_vector(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the tables are on {device}")


def flatten_sizes(sizes: Sequence[Sequence[int]], features: int) -> list[int]:
    """Check `batch_size_per_feature_per_rank`, and return it as one list, feature by feature."""
    if len(sizes) != features:
        raise ValueError(
            f"batch_size_per_feature_per_rank has {len(sizes)} entries for {features} features"
        )
    if not len(sizes[0]) or any(len(per_rank) != len(sizes[0]) for per_rank in sizes):
        raise ValueError("batch_size_per_feature_per_rank needs the same ranks for every feature")
    return [size for per_rank in sizes for size in per_rank]


def shape_of(
    geometry: Geometry, pooled: bool, ids: int, offsets: int, flat_sizes: Sequence[int] | None
) -> Shape:
    """Return the shape of a batch with this many ids and offsets, or raise `ValueError`.

    Any of the numbers may be symbolic, under `torch.compile`.
    """
    features, bags = len(geometry.feature_tables), offsets - 1
    if ids > MAX_IDS or bags > MAX_IDS:
        raise ValueError(f"a batch may have at most {MAX_IDS:,} ids and as many bags")
    if flat_sizes is None:
        if bags < 0 or bags % features:
            raise ValueError(
                f"offsets has {offsets} entries; {features} features need {features} × batch + 1"
            )
        samples = bags // features
        output = (samples, geometry.first_columns[-1]) if pooled else (ids, geometry.dims[0])
        return Shape(ids, bags, samples, output, None)

    if not pooled:
        raise ValueError("batch_size_per_feature_per_rank needs sum or mean pooling")
    if any(size < 0 for size in flat_sizes):
        raise ValueError("batch_size_per_feature_per_rank has a negative size")
    if sum(flat_sizes) != bags:
        raise ValueError(
            f"batch_size_per_feature_per_rank describes {sum(flat_sizes)} bags, "
            f"but offsets has {offsets} entries"
        )
    ranks = len(flat_sizes) // features
    sizes = tuple(tuple(flat_sizes[f * ranks : (f + 1) * ranks]) for f in range(features))
    totals = list(map(sum, sizes))
    elements = sum(total * dim for total, dim in zip(totals, geometry.feature_dims, strict=True))
    return Shape(ids, bags, max(totals), (elements,), sizes)


def blocks_of(geometry: Geometry, shape: Shape, device: torch.device) -> Tensor:
    """Return a variable batch's `_blocks`, on `device`.

    Its bags are ordered by feature, rank and sample, and its output by rank, feature and sample.
    """
    assert shape.sizes is not None
    blocks = _blocks(geometry.feature_dims, shape.sizes, device.type == "cuda")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _read_by_graphs[id(blocks)] = blocks  # Keep it alive: every replay copies from it again.
    return blocks.to(device, non_blocking=True)


def first_bags_of(geometry: Geometry, shape: Shape, device: torch.device) -> Tensor | None:
    """Return each feature's first bag and then the number of bags, if the batch is variable."""
    if shape.sizes is None:
        return None
    return blocks_of(geometry, shape, device)[1, :: len(shape.sizes[0])].int()


def output_positions(geometry: Geometry, shape: Shape, block_offsets: Tensor) -> Tensor:
    """Return the index in a shared `vbe_output` of each element of this module's own output.

    `block_offsets` is `[ranks, features]`, and says where each block starts in the shared output.
    """
    assert shape.sizes is not None
    device = block_offsets.device
    blocks = blocks_of(geometry, shape, device)
    counts, _, first_outputs, dims = blocks[:, :-1].view(4, len(shape.sizes), -1).mT.flatten(1)
    (elements,) = shape.output
    shifts = block_offsets.flatten() - first_outputs
    positions = shifts.repeat_interleave(counts * dims, output_size=elements)
    return positions + torch.arange(elements, device=device)


# A CUDA graph's capture may not pin memory, so it must find the tensor of its warm-up cached.
@lru_cache(maxsize=64)
def _blocks(feature_dims: tuple[int, ...], sizes: VariableSizes, pinned: bool) -> Tensor:
    """Return the bag count, first bag, first output element and width of each block, as 4 rows.

    There is one block for each feature and rank, and an empty one at the end.
    """
    counts = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    dims = torch.tensor(feature_dims, device="cpu")[:, None].expand_as(counts)
    by_rank = (counts * dims).T
    first_outputs = (by_rank.flatten().cumsum(0).view_as(by_rank) - by_rank).T
    counts, first_outputs, dims = (pad(x.flatten(), (0, 1)) for x in (counts, first_outputs, dims))
    blocks = torch.stack([counts, counts.cumsum(0) - counts, first_outputs, dims])
    return blocks.pin_memory() if pinned else blocks
