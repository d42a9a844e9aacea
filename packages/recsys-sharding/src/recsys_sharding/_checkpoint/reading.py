"""Reads a checkpoint's values, and its tensors block by block into the model's own."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from recsys_sharding._adapters.dcp import Extent, file_view, local_shards
from recsys_sharding._checkpoint.folder import Stored
from recsys_sharding._checkpoint.unpickling import read_value
from recsys_sharding._checkpoint.writing import BLOCK_BYTES

Growth = tuple[int, int]  # A table's rows in the checkpoint and in the model.


def read_values(stored: Stored, keys: Iterable[str]) -> dict[str, Any]:
    """Those that are not tensors."""
    files = _opened(stored, map(MetadataIndex, keys))
    return {index.fqn: read_value(file.read(), repr(index.fqn)) for index, file in files}


def fill(stored: Stored, tensors: Mapping[str, Tensor], growths: Mapping[str, Growth]) -> None:
    """Overwrite this rank's shards of `tensors`, as far as the checkpoint reaches."""
    copies: dict[MetadataIndex, list[Any]] = {}
    for key, tensor in tensors.items():
        entry: Any = stored.index.state_dict_metadata[key]
        for offsets, shard in local_shards(tensor):
            if key in growths and shard.numel():
                offsets, shard = _old_rows(offsets, shard, *growths[key])
            for chunk in entry.chunks:
                if shared := _overlap(chunk.offsets, chunk.sizes, offsets, shard.shape):
                    index = MetadataIndex(key, chunk.offsets)
                    copies.setdefault(index, []).append((shared[0], shard[shared[1]]))
    if torch.cuda.is_initialized():  # A kernel may still be using tables in host memory.
        torch.cuda.current_stream().synchronize()
    for index, file in _opened(stored, copies):
        block = torch.load(file, map_location="cpu", weights_only=True)
        for region, target in copies[index]:
            target.copy_(block[region].detach())
        del block


def _old_rows(offsets: Any, shard: Tensor, old: int, new: int) -> tuple[Any, Tensor]:
    """Row-wise state lists all rows once for each column shard."""
    column_shard, first = divmod(offsets[0], new)
    return (column_shard * old + first, *offsets[1:]), shard[: max(old - first, 0)]


def _overlap(offsets: Any, sizes: Any, other_offsets: Any, other_sizes: Any) -> list[Any]:
    """The region that two boxes share, as slices of each. Empty if there is none."""
    first, second = [], []
    for at, size, other_at, other in zip(offsets, sizes, other_offsets, other_sizes, strict=True):
        start, end = max(at, other_at), min(at + size, other_at + other)
        if start >= end:
            return []
        first.append(slice(start - at, end - at))
        second.append(slice(start - other_at, end - other_at))
    return [tuple(first), tuple(second)]


def _opened(stored: Stored, wanted: Iterable[MetadataIndex]) -> Iterator[tuple[MetadataIndex, Any]]:
    """In the files' order, so that an object store's read-ahead serves."""
    extents: Mapping[MetadataIndex, Extent] = stored.index.storage_data
    ordered = sorted(wanted, key=lambda i: (extents[i].relative_path, extents[i].offset))
    for name, indices in itertools.groupby(ordered, lambda i: extents[i].relative_path):
        with stored.place.open(name) as file:
            for index in indices:
                start, length = extents[index].offset, extents[index].length
                if length > 2 * BLOCK_BYTES:  # DCP and version 0.1.0 write whole shards.
                    yield index, file_view(file, start, length)
                else:
                    file.seek(start)
                    yield index, io.BytesIO(file.read(length))
