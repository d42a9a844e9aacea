"""Reads a checkpoint's values, and its tensors block by block into the model's own."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from recsys_sharding._adapters.dcp import Extent, file_view, local_shards, unflatten_state_dict
from recsys_sharding._checkpoint.folder import Stored
from recsys_sharding._checkpoint.unpickling import read_value
from recsys_sharding._checkpoint.writing import BLOCK_BYTES

Growth = tuple[int, int]  # A table's rows in the checkpoint and in the model.
# How a table's rows change places. A tensor has, for each row of this rank, the saved row or -1.
Move = Growth | Tensor


class _Copy(NamedTuple):
    region: tuple[Any, ...]  # Of a block.
    target: Tensor
    rows: Tensor | None = None  # Those of `target` that are written, unless all are.


def read_values(stored: Stored, keys: Iterable[str]) -> dict[str, Any]:
    """Those that are not tensors."""
    files = _opened(stored, map(MetadataIndex, keys))
    return {index.fqn: read_value(file.read(), repr(index.fqn)) for index, file in files}


def read_nested(stored: Stored, keys: Iterable[str]) -> dict[str, Any]:
    """Whole values, nested as they were saved. Tensors are on the CPU."""
    entries: dict[str, Any] = {key: stored.index.state_dict_metadata[key] for key in keys}
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for key, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    fill(stored, tensors, {})
    values = tensors | read_values(stored, entries.keys() - tensors)
    return unflatten_state_dict({key: values[key] for key in entries}, stored.index.planner_data)


def blocks(stored: Stored, key: str) -> Iterator[tuple[Any, Tensor]]:
    """A saved tensor's blocks, each with its offsets."""
    entry: Any = stored.index.state_dict_metadata[key]
    for index, file in _opened(stored, (MetadataIndex(key, c.offsets) for c in entry.chunks)):
        yield index.offset, _read_block(file)


def fill(stored: Stored, tensors: Mapping[str, Tensor], moves: Mapping[str, Move]) -> None:
    """Overwrite this rank's shards of `tensors`, as far as the checkpoint reaches."""
    if torch.cuda.is_initialized():  # A kernel may still be using tables in host memory.
        torch.cuda.current_stream().synchronize()
    for _, values, (_, target, rows) in _pieces(stored, tensors, moves):
        if rows is None:
            target.copy_(values)
        else:
            target[rows] = values.to(target)
        del values


def require_in_range(
    stored: Stored, tensors: Mapping[str, Tensor], moves: Mapping[str, Move]
) -> None:
    """Raise if `fill` would overflow. It reads only the tensors whose type has narrowed."""
    entries: dict[str, Any] = stored.index.state_dict_metadata
    narrowed = {k: t for k, t in tensors.items() if _narrows(entries[k].properties.dtype, t.dtype)}
    for key, values, copy in _pieces(stored, narrowed, moves):
        require_values_fit(key.removeprefix("model."), values, copy.target.dtype)


def require_values_fit(name: str, values: Tensor, dtype: torch.dtype) -> None:
    if not _narrows(values.dtype, dtype):
        return
    if dtype.is_floating_point:
        sizes = values.double().abs()
        is_lost = sizes.isfinite() & (sizes > torch.finfo(dtype).max)
    else:
        is_lost = values.to(dtype).to(values.dtype) != values
    if is_lost.any():
        raise ValueError(
            f"{name!r} has the value {values[is_lost][0].item():g} in the checkpoint, which "
            f"{dtype} cannot hold. Keep it in {values.dtype}"
        )


def _narrows(saved: torch.dtype, dtype: torch.dtype) -> bool:
    if saved.is_floating_point and dtype.is_floating_point:
        return torch.finfo(saved).max > torch.finfo(dtype).max
    return saved != dtype and not (saved.is_complex or dtype.is_complex)


def _pieces(
    stored: Stored, tensors: Mapping[str, Tensor], moves: Mapping[str, Move]
) -> Iterator[tuple[str, Tensor, _Copy]]:
    """Saved values, a block at a time, with their key and their place in this rank's shards."""
    copies: dict[MetadataIndex, list[_Copy]] = {}
    for key, tensor in tensors.items():
        entry: Any = stored.index.state_dict_metadata[key]
        for offsets, shard in local_shards(tensor):
            for chunk, copy in _copies(entry.chunks, offsets, shard, moves.get(key)):
                copies.setdefault(MetadataIndex(key, chunk.offsets), []).append(copy)
    for index, file in _opened(stored, copies):
        block = _read_block(file)
        for copy in copies[index]:
            yield index.fqn, block[copy.region], copy
        del block


def _copies(chunks: Any, offsets: Any, shard: Tensor, move: Move | None) -> Iterator[Any]:
    """The chunks that fill a shard, each with its `_Copy`."""
    if isinstance(move, Tensor):
        saved_rows, rows = move.sort()
        for chunk in chunks:
            first = chunk.offsets[0]
            bounds = saved_rows.new_tensor([first, first + chunk.sizes[0]])
            start, end = torch.searchsorted(saved_rows, bounds).tolist()
            shared = _overlap(chunk.offsets[1:], chunk.sizes[1:], offsets[1:], shard.shape[1:])
            if shared and start < end:
                region = saved_rows[start:end] - first, *shared[0]
                yield chunk, _Copy(region, shard[(slice(None), *shared[1])], rows[start:end])
        return
    if move and shard.numel():
        offsets, shard = _old_rows(offsets, shard, *move)
    for chunk in chunks:
        if shared := _overlap(chunk.offsets, chunk.sizes, offsets, shard.shape):
            yield chunk, _Copy(shared[0], shard[shared[1]])


def _read_block(file: Any) -> Tensor:
    return torch.load(file, map_location="cpu", weights_only=True).detach()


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
