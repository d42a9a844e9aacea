"""Writes a state dict to a checkpoint's folder, in blocks and with checksums.

`CheckpointWriter` takes the place of `dcp.save` and `dcp.async_save`, which in torch 2.11 and 2.14:

- lose the checkpoint if the process group is destroyed while a background save is writing;
- copy the state to the host before they plan, so that every replica copies all of its shards;
- pickle a rank's exception, and leave the other ranks to time out if that fails;
- cannot start a background save from an `atexit` handler.
"""

import contextlib
import errno
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from recsys_sharding._adapters.dcp import Extent
from recsys_sharding._adapters.serialization import unpickle_value
from recsys_sharding._checkpoint.files import chains
from recsys_sharding._checkpoint.files.chains import Base, NewShard, Stored
from recsys_sharding._checkpoint.files.folders import CheckpointFolder
from recsys_sharding._checkpoint.files.format import StateDict
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.shards import Change, RowRecord, Shard, assign_shards
from recsys_sharding._checkpoint.files.threads import THREADS, map_in_threads
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    from_first_rank,
    gather,
    gather_on_first_rank,
)

# A blocking save or a load needs memory for a few blocks, not for a second copy of a table. At
# this size the allocator reuses that memory, where larger blocks would get fresh pages each time.
BLOCK_BYTES = 8 << 20
# S3 allows 10,000 parts in an upload, and fsspec's parts may be as small as 5 MiB.
FILE_BYTES = 32 << 30
# A load keeps a patch of each incremental save in memory.
PATCH_BYTES = 2 << 20
_NUMBER_BYTES = 4


class _Selection(NamedTuple):
    """Some rows of a shard, which have not been copied yet."""

    source: Tensor
    rows: Tensor


# A list is a patch: the rows' numbers from its first row on, and their values.
_Data = Tensor | bytes | _Selection | list[Tensor]


class _Place(NamedTuple):
    """Where a block belongs. A value that is not a tensor has only a key."""

    key: str
    shard: str = ""
    offsets: tuple[int, ...] = ()  # In the full tensor.
    sizes: tuple[int, ...] = ()


class _Block(NamedTuple):
    """Consecutive rows of a shard, a patch of changed ones, or the `torch.save` of a value."""

    place: _Place
    data: _Data
    nbytes: int


class _File(NamedTuple):
    """A data file that has been written."""

    name: str
    checksum: str
    blocks: list[tuple[_Place, Stored]]


class CheckpointWriter:
    """One save of a state dict. Tensors must not change until `copy_to_host` or `write` returns."""

    def __init__(
        self,
        state: StateDict,
        record: RowRecord | None = None,
        find_base: Callable[[], Base | None] = lambda: None,
    ) -> None:
        """Assign each shard to one rank that has it, and split it into blocks. Collective.

        Args:
            state: what to save.
            record: for incremental saves, the rows as they were last saved. `write` updates it.
            find_base: returns the checkpoint to build on, if any. The first rank calls it.
        """
        self._rank, self._record, self._is_copied = dist.get_rank(), record, False
        shards, values, self._index = assign_shards(state)
        self._changes: dict[str, Change] = {}
        self._base: Base | None = None
        self._patched: dict[str, Tensor] = {}  # The changed rows of the shards that get patches.
        if record is not None:
            with failing_together():
                self._changes = record.compare(shard for shard in shards if shard.is_tracked)
            self._choose_patches(shards, sum(map(len, values.values())), find_base)
        self._tracked = {
            shard.name: NewShard(shard.key, change.digest, shard.name in self._patched)
            for shard in shards
            if (change := self._changes.get(shard.name))
        }
        self._blocks = deque(_Block(_Place(key), data, len(data)) for key, data in values.items())
        with failing_together():
            for shard in shards:
                rows = self._patched.get(shard.name)
                self._blocks += _split_into_blocks(shard) if rows is None else _patches(shard, rows)

    def _choose_patches(
        self, shards: list[Shard], other_bytes: int, find_base: Callable[[], Base | None]
    ) -> None:
        """Patch each shard of which few rows changed, unless a full save is due. Collective."""

        def describe_base() -> tuple[dict[str, int], int]:
            self._base = base = find_base()
            if base is None or base.chain.links >= chains.MAX_LINKS:
                return {}, 0
            return {name: old.digest for name, old in base.chain.shards.items()}, base.chain.nbytes

        digests, chain_bytes = from_first_rank(describe_base)
        full = written = other_bytes
        for shard in shards:
            full += (size := shard.data.nbytes)
            change = self._changes.get(shard.name)
            if change and change.rows is not None and digests.get(shard.name) == change.old_digest:
                patch_bytes = len(change.rows) * (shard.row_bytes + _NUMBER_BYTES)
                if patch_bytes <= chains.MAX_SHARE * size:
                    self._patched[shard.name], size = change.rows, patch_bytes
            written += size
        full, written = map(sum, zip(*gather((full, written)), strict=True))
        if chain_bytes + written > chains.MAX_SHARE * full:
            self._patched = {}

    def require_loadable(self) -> None:
        """Raise `ValueError` if a load would refuse to unpickle one of this rank's values."""
        for block in self._blocks:
            if isinstance(block.data, bytes):
                unpickle_value(block.data, repr(block.place.key), on_cpu=True)

    def copy_to_host(self) -> None:
        """Copy this rank's blocks to host memory, so that training can go on during `write`."""
        self._blocks = deque(block._replace(data=_host_copy(block.data)) for block in self._blocks)
        self._is_copied = True

    def write(self, folder: CheckpointFolder, step: int | None, group: Ranks) -> None:
        """Write every rank's blocks, and commit the checkpoint. Collective.

        If any rank cannot write, the files are removed and every rank raises an `OSError`.

        Args:
            folder: where to write. Any checkpoint in it is replaced.
            step: the step for a manager's manifest, or None.
            group: a group of all ranks, for the collectives.
        """
        is_first, files = self._rank == 0, self._deal_to_files()
        try:
            with writing_together(folder.path, group):
                if is_first:
                    folder.begin()
            with writing_together(folder.path, group):
                written = self._write_files(folder.path, files)
            by_rank = gather_on_first_rank((written, self._tracked), group)
            with writing_together(folder.path, group):
                if is_first:
                    self._commit(folder, by_rank, step)
        except OSError:
            with failing_together(group), contextlib.suppress(Exception):
                if is_first:
                    folder.remove()
            raise
        finally:
            for blocks in files:
                blocks.clear()  # An exception's traceback would keep the host copy alive.
        if self._record is not None:
            self._record.accept(self._changes)

    def _deal_to_files(self) -> list[deque[_Block]]:
        """Move the blocks into files, in order. There is at least one, and one for each thread."""
        share = sum(block.nbytes for block in self._blocks) / THREADS
        limit, size = min(max(share, 4 * BLOCK_BYTES), FILE_BYTES), 0
        files: list[deque[_Block]] = [deque()]
        while self._blocks:
            if size >= limit:
                files.append(deque())
                size = 0
            files[-1].append(block := self._blocks.popleft())
            size += block.nbytes
        return files

    def _write_files(self, path: CheckpointPath, files: list[deque[_Block]]) -> list[_File]:
        copying = threading.Lock()  # Reading a table may flush its cache.

        def write_file(number: int) -> _File:
            name, written = f"__{self._rank}_{number}.distcp", []
            with path.create(name) as raw:
                file = _HashingFile(raw)
                while files[number]:
                    (place, data, _), start = files[number].popleft(), file.length
                    with copying:
                        data = data if self._is_copied else _host_copy(data)
                    file.append(data)
                    extent = name, start, file.length - start
                    written.append((place, Stored(place.offsets, place.sizes, *extent)))
            return _File(name, file.digest.hexdigest(), written)

        return map_in_threads(write_file, range(len(files)))

    def _commit(
        self,
        folder: CheckpointFolder,
        by_rank: list[tuple[list[_File], dict[str, NewShard]]],
        step: int | None,
    ) -> None:
        files = [file for own, _ in by_rank for file in own]
        tracked = {name: shard for _, own in by_rank for name, shard in own.items()}
        written = [block for file in files for block in file.blocks]
        chain = chains.next_chain(self._base, tracked, ((at.shard, part) for at, part in written))
        blocks = [(place.key, part) for place, part in written if place.shard not in tracked]
        blocks += [(shard.key, part) for shard in chain.shards.values() for part in shard.blocks]
        known = {
            **(self._base.checksums if self._base else {}),
            **{f.name: f.checksum for f in files},
        }
        checksums = {name: known[name] for name in (*chain.file_sizes(), *(f.name for f in files))}
        assert self._index is not None
        _enter_blocks(self._index, blocks)
        folder.commit(self._index, checksums, step, None if self._record is None else chain)


def _enter_blocks(index: Metadata, blocks: list[tuple[str, Stored]]) -> None:
    """Replace the planner's shards in the index with these blocks, each of which has its key."""
    entries = index.state_dict_metadata.items()
    tensors = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}
    for entry in tensors.values():
        entry.chunks = []
    index.storage_data = {}
    for key, (offsets, sizes, file, start, length) in blocks:
        block = MetadataIndex(key, offsets if key in tensors else None)
        index.storage_data[block] = Extent(file, start, length)
        if key in tensors:
            tensors[key].chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))


@contextlib.contextmanager
def writing_together(
    path: CheckpointPath, group: Ranks, what: str = "checkpoint"
) -> Iterator[None]:
    """Like `failing_together`, but any error becomes an `OSError` that names `path`."""
    with failing_together(group):
        try:
            yield
        except Exception as error:  # Each object store has exceptions of its own.
            number, cause = errno.EIO, repr(error)
            if isinstance(error, OSError) and error.errno:
                number, cause = error.errno, error.strerror or cause
            raise OSError(number, f"cannot write the {what} {path!r} ({cause})") from error


def _split_into_blocks(shard: Shard) -> Iterator[_Block]:
    """Yield views of the shard's rows."""
    offsets, views = list(shard.offsets), [data := shard.data]
    if data.nbytes > BLOCK_BYTES:
        views = list(data.split(max(len(data) * BLOCK_BYTES // data.nbytes, 1)))
    for view in views:
        place = _Place(shard.key, shard.name, tuple(offsets), tuple(view.shape))
        yield _Block(place, view, view.nbytes)
        if offsets:  # A scalar has none.
            offsets[0] += len(view)


def _patches(shard: Shard, changed: Tensor) -> Iterator[_Block]:
    """Yield patches with the shard's `changed` rows."""
    row_bytes, (start, *others) = shard.row_bytes + _NUMBER_BYTES, shard.offsets
    for rows in changed.split(max(PATCH_BYTES // row_bytes, 1)) if len(changed) else ():
        first, last = int(rows[0]), int(rows[-1])
        sizes = last - first + 1, *shard.data.shape[1:]
        place = _Place(shard.key, shard.name, (start + first, *others), sizes)
        yield _Block(place, _Selection(shard.data, rows), len(rows) * row_bytes)


def _host_copy(data: _Data) -> _Data:
    """Copy even a CPU tensor, since `torch.save` of a view writes its base's complete storage."""
    if isinstance(data, _Selection):
        source, rows = data
        numbers = rows - rows[0]
        numbers = numbers.int() if numbers[-1] < 2**31 else numbers
        return [numbers, source.index_select(0, rows.to(source.device)).cpu()]
    if not isinstance(data, Tensor):
        return data
    if data.is_cuda:
        return torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=True).copy_(data)
    return data.clone(memory_format=torch.contiguous_format)


class _HashingFile:
    """Appends blocks to a file, and keeps its length and SHA-256."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._write_error: Exception | None = None
        self.digest, self.length = hashlib.sha256(), 0

    def append(self, data: _Data) -> None:
        try:
            if isinstance(data, bytes):
                self.write(data)
            else:
                torch.save(data, self)  # type: ignore[arg-type]
        finally:
            if self._write_error:  # `torch.save` replaces it with an error about its archive.
                raise self._write_error

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        self.length += len(data)
        try:
            return self._file.write(data)
        except Exception as error:
            self._write_error = self._write_error or error
            raise

    def flush(self) -> None:
        """Do nothing. `torch.save` calls this for each block, and one flush a file is enough."""
