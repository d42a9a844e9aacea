"""Reads a verified checkpoint, a block at a time. Nothing here is collective.

DCP works out which saved blocks overlap a shard. `dcp.load` is not used, since it is collective or
else warns at every call, and its reader keeps two blocks in memory and reads a block again for each
shard that overlaps it. That matters where a block is a full shard, as DCP and the first
release write them.
"""

import bisect
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from recsys_sharding._adapters.dcp import Extent, file_view, local_shards, unflatten_state_dict
from recsys_sharding._adapters.serialization import unpickle_value
from recsys_sharding._checkpoint.files.chains import MAX_LINKS, Stored
from recsys_sharding._checkpoint.files.folders import VerifiedCheckpoint
from recsys_sharding._checkpoint.files.format import StateDict, tensor_entry
from recsys_sharding._checkpoint.files.shards import wait_for_host_tables
from recsys_sharding._checkpoint.files.writing import BLOCK_BYTES


class Growth(NamedTuple):
    """A table has more rows than it was saved with. The saved rows fill its first ones."""

    saved_rows: int
    rows: int


class Moves(NamedTuple):
    """A table's rows go to other places, under any plan."""

    sizes: Growth
    sources: dict[int, Tensor]  # By a shard's first row: the saved row for each of its rows, or -1.


# Which saved rows fill a tensor, if they do not correspond one to one. A tensor gives the saved row
# for each row of this rank's shard, or -1 for a row that keeps its values.
RowMap = Growth | Moves | Tensor


class _Copy(NamedTuple):
    """The copy `target[rows] = block[region]`."""

    block: MetadataIndex
    region: tuple[slice | Tensor, ...]
    target: Tensor
    rows: Tensor | None = None  # None for all.


def read_values(checkpoint: VerifiedCheckpoint, keys: Iterable[str]) -> dict[str, object]:
    """Return the saved values of `keys`, none of which may be a tensor's."""
    files = _open_blocks(checkpoint, map(MetadataIndex, keys))
    return {block.fqn: unpickle_value(file.read(), repr(block.fqn)) for block, file in files}


def read_nested(checkpoint: VerifiedCheckpoint, keys: Iterable[str]) -> StateDict:
    """Return the values of `keys`, nested as they were saved. Tensors are full, and on the CPU."""
    entries = {key: checkpoint.index.state_dict_metadata[key] for key in keys}
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for key, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    read_into(checkpoint, tensors, {})
    values = {**tensors, **read_values(checkpoint, entries.keys() - tensors)}
    paths = checkpoint.index.planner_data
    return unflatten_state_dict({key: values[key] for key in entries}, paths)


def read_blocks(checkpoint: VerifiedCheckpoint, key: str) -> Iterator[tuple[Sequence[int], Tensor]]:
    """Yield `(offsets, values)` for each block of a saved tensor. The values are on the CPU."""
    chunks = tensor_entry(checkpoint.index, key).chunks
    for block, values in _load_blocks(checkpoint, (MetadataIndex(key, c.offsets) for c in chunks)):
        yield block.offset or (), values


def read_into(
    checkpoint: VerifiedCheckpoint, tensors: Mapping[str, Tensor], row_maps: Mapping[str, RowMap]
) -> None:
    """Overwrite this rank's shards with the saved values. Rows that were not saved keep theirs.

    Args:
        checkpoint: what to read.
        tensors: plain, sharded or distributed tensors, by the checkpoint's keys.
        row_maps: by the same keys, for the tensors whose rows differ from the saved ones.
    """
    wait_for_host_tables()
    for copy, values in _read_for_shards(checkpoint, tensors, row_maps):
        if copy.rows is None:
            copy.target.copy_(values)
        else:
            copy.target[copy.rows] = values.to(copy.target)
        del values  # Free the block before the next one is read.


def require_no_overflow(
    checkpoint: VerifiedCheckpoint, tensors: Mapping[str, Tensor], row_maps: Mapping[str, RowMap]
) -> None:
    """Raise `ValueError` if `read_into` with these arguments would overflow a tensor's dtype.

    It reads only the tensors that have a narrower dtype than they were saved with.
    """
    narrowed = {
        key: tensor
        for key, tensor in tensors.items()
        if _is_narrowing(tensor_entry(checkpoint.index, key).properties.dtype, tensor.dtype)
    }
    for copy, values in _read_for_shards(checkpoint, narrowed, row_maps):
        require_representable(copy.block.fqn.removeprefix("model."), values, copy.target.dtype)


def require_representable(
    name: str, values: Tensor, dtype: torch.dtype, source: str = "checkpoint"
) -> None:
    """Raise `ValueError` if `dtype` cannot hold the saved `values` of `name`. Floats may round."""
    if not _is_narrowing(values.dtype, dtype):
        return
    if dtype.is_floating_point:
        magnitudes = values.double().abs()
        is_lost = magnitudes.isfinite() & (magnitudes > torch.finfo(dtype).max)
    else:
        is_lost = values.to(dtype).to(values.dtype) != values
    if is_lost.any():
        raise ValueError(
            f"{name!r} has the value {values[is_lost][0].item():g} in the {source}, which "
            f"{dtype} cannot hold. Keep it in {values.dtype}"
        )


def _is_narrowing(saved: torch.dtype, dtype: torch.dtype) -> bool:
    if saved.is_floating_point and dtype.is_floating_point:
        return torch.finfo(saved).max > torch.finfo(dtype).max
    return saved != dtype and not (saved.is_complex or dtype.is_complex)


def _read_for_shards(
    checkpoint: VerifiedCheckpoint, tensors: Mapping[str, Tensor], row_maps: Mapping[str, RowMap]
) -> Iterator[tuple[_Copy, Tensor]]:
    """Yield each copy into this rank's shards, with its saved values. A block is read once."""
    copies: dict[MetadataIndex, list[_Copy]] = {}
    for key, tensor in tensors.items():
        saved = tensor_entry(checkpoint.index, key)
        for offsets, shard in local_shards(tensor):
            for copy in _plan_copies(key, saved, offsets, shard, row_maps.get(key)):
                copies.setdefault(copy.block, []).append(copy)
    for block, values in _load_blocks(checkpoint, copies):
        for copy in copies[block]:
            yield copy, values[copy.region]
        del values


def _plan_copies(
    key: str,
    saved: TensorStorageMetadata,
    offsets: Sequence[int],
    shard: Tensor,
    row_map: RowMap | None,
) -> Iterator[_Copy]:
    """Yield the copies that fill `shard`, which lies at `offsets` in the full tensor."""

    def overlaps(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[ReadItem]:
        chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        items = create_read_items_for_chunk_list(key, saved, [chunk])
        return (item for item in items if all(item.lengths))

    if isinstance(row_map, Moves):
        if not shard.numel():
            return
        column_shard, first_row = divmod(offsets[0], row_map.sizes.rows)  # As for `Growth` below.
        sources = row_map.sources[first_row]
        row_map = sources.where(sources < 0, sources + column_shard * row_map.sizes.saved_rows)
    if isinstance(row_map, Tensor):
        saved_rows, rows = row_map.sort()
        # Any saved row may be needed, but only in this shard's columns.
        for item in overlaps((0, *offsets[1:]), (saved.size[0], *shard.shape[1:])):
            source, target = _regions(item)
            bounds = saved_rows.new_tensor([target[0].start, target[0].stop])
            start, end = torch.searchsorted(saved_rows, bounds).tolist()
            if start < end:
                region = saved_rows[start:end] - target[0].start, *source[1:]
                columns = shard[(slice(None), *target[1:])]
                yield _Copy(item.storage_index, region, columns, rows[start:end])
        return
    if row_map and shard.numel():
        # Row-wise optimizer state lists all of a table's rows once for each column shard.
        column_shard, first_row = divmod(offsets[0], row_map.rows)
        offsets = column_shard * row_map.saved_rows + first_row, *offsets[1:]
        shard = shard[: max(row_map.saved_rows - first_row, 0)]
    for item in overlaps(offsets, shard.shape):
        source, target = _regions(item)
        yield _Copy(item.storage_index, source, shard[target])


def _regions(item: ReadItem) -> list[tuple[slice, ...]]:
    """Return an overlap as slices of the saved block, and as slices of the shard."""
    return [
        tuple(slice(start, start + size) for start, size in zip(starts, item.lengths, strict=True))
        for starts in (item.storage_offsets, item.dest_offsets)
    ]


def _load_blocks(
    checkpoint: VerifiedCheckpoint, blocks: Iterable[MetadataIndex]
) -> Iterator[tuple[MetadataIndex, Tensor]]:
    """Yield each block of a tensor with its values, to which its patches have been applied."""
    shards = checkpoint.chain.shards.values() if checkpoint.chain else ()
    patches = {MetadataIndex(s.key, b.offsets): s.patches for s in shards for b in s.blocks}

    # A patch may span many blocks, and they come in the order of their rows.
    @functools.lru_cache(maxsize=2 * MAX_LINKS)
    def load_patch(file: str, start: int, length: int) -> tuple[Tensor, Tensor]:
        rows, values = _load(io.BytesIO(checkpoint.path.read(file, start, start + length)))
        return rows.long(), values

    def patched(values: Tensor, block: MetadataIndex) -> Tensor:
        for of_one_save in patches.get(block, ()):
            first = (block.offset or [0])[0]
            for patch in _overlapping(of_one_save, first, first + len(values)):
                rows, new = load_patch(patch.file, patch.start, patch.length)
                shift = first - patch.offsets[0]
                bounds = torch.searchsorted(rows, rows.new_tensor([shift, shift + len(values)]))
                inside = slice(*bounds.tolist())
                values.index_copy_(0, rows[inside] - shift, new[inside])
        return values

    for block, file in _open_blocks(checkpoint, blocks):
        yield block, patched(_load(file).detach(), block)


def _overlapping(patches: list[Stored], first_row: int, end_row: int) -> list[Stored]:
    start = bisect.bisect_right(patches, first_row, key=lambda patch: patch.end_row)
    return patches[start : bisect.bisect_left(patches, end_row, key=lambda p: p.offsets[0])]


def _load(file: IO[bytes]) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)


def _open_blocks(
    checkpoint: VerifiedCheckpoint, blocks: Iterable[MetadataIndex]
) -> Iterator[tuple[MetadataIndex, IO[bytes]]]:
    """Yield each block with its bytes, in the order of the files, which suits read-ahead."""
    extents: Mapping[MetadataIndex, Extent] = checkpoint.index.storage_data
    ordered = sorted(blocks, key=lambda b: (extents[b].relative_path, extents[b].offset))
    for name, blocks_in_file in itertools.groupby(ordered, lambda b: extents[b].relative_path):
        with checkpoint.path.open(name) as file:
            for block in blocks_in_file:
                extent = extents[block]
                if extent.length > 2 * BLOCK_BYTES:  # A full shard, which is too large to buffer.
                    yield block, file_view(file, extent)
                else:
                    file.seek(extent.offset)
                    yield block, io.BytesIO(file.read(extent.length))
