"""Writes a state dict to a checkpoint's folder, in blocks and with checksums.

DCP's planner decides which rank writes which shard, and builds the index. `CheckpointWriter` drives
it instead of `dcp.save` and `dcp.async_save`, which in torch 2.11 and 2.14:

- lose the checkpoint if the process group is destroyed while a background save is writing;
- copy the state to the host before they plan, so that every replica copies all of its shards;
- pickle a rank's exception, and leave the other ranks to time out if that fails;
- cannot start a background save from an `atexit` handler.
"""

import contextlib
import errno
import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from recsys_sharding._adapters.dcp import Extent
from recsys_sharding._adapters.serialization import unpickle_value
from recsys_sharding._checkpoint.files.folders import CheckpointFolder
from recsys_sharding._checkpoint.files.format import StateDict, tensor_entry
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    gather_on_first_rank,
    scatter,
)

# A blocking save or a load needs memory for a block or two, not for a second copy of a table. At
# this size the allocator reuses that memory, where larger blocks would get fresh pages each time.
BLOCK_BYTES = 8 << 20
# S3 allows 10,000 parts in an upload, and fsspec's parts may be as small as 5 MiB.
FILE_BYTES = 32 << 30


class _Block(NamedTuple):
    """Consecutive rows of a shard, or the `torch.save` of a value that is not a tensor."""

    key: str
    chunk: ChunkStorageMetadata | None  # The rows' position in the full tensor.
    data: Tensor | bytes


class _Written(NamedTuple):
    """What one rank has written."""

    checksums: dict[str, str]  # By file name.
    blocks: list[tuple[str, ChunkStorageMetadata | None, Extent]]  # With their keys and chunks.


class CheckpointWriter:
    """One save of a state dict. Tensors must not change until `copy_to_host` or `write` returns."""

    def __init__(self, state: StateDict) -> None:
        """Assign each shard to one rank that has it, and split it into blocks. Collective."""
        self._rank, planner = dist.get_rank(), DefaultSavePlanner()
        with failing_together():
            planner.set_up_planner(state, is_coordinator=self._rank == 0)
            plan = planner.create_local_plan()
        plans = gather_on_first_rank(plan)
        with failing_together():
            if self._rank == 0:
                plans, self._index = planner.create_global_plan(plans)
        plan = scatter(plans, source=0)
        self._blocks: deque[_Block] = deque()
        self._is_copied = False
        with failing_together():
            for item in plan.items:
                data, key = planner.resolve_data(item), item.index.fqn
                if isinstance(data, Tensor):
                    self._blocks += _split_into_blocks(key, item.index.offset or (), data.detach())
                else:
                    self._blocks.append(_Block(key, None, data.getvalue()))
            if torch.cuda.is_initialized():  # A kernel may still be writing to host tables.
                torch.cuda.current_stream().synchronize()

    def require_loadable(self) -> None:
        """Raise `ValueError` if a load would refuse to unpickle one of this rank's values."""
        for block in self._blocks:
            if isinstance(block.data, bytes):
                unpickle_value(block.data, repr(block.key), on_cpu=True)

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
        is_first = self._rank == 0
        try:
            with writing_together(folder, group):
                if is_first:
                    folder.begin()
            with writing_together(folder, group):
                written = self._write_files(folder)
            written_by_rank = gather_on_first_rank(written, group)
            with writing_together(folder, group):
                if is_first:
                    self._commit(folder, written_by_rank, step)
        except OSError:
            with failing_together(group), contextlib.suppress(Exception):
                if is_first:
                    folder.remove()
            raise
        finally:
            self._blocks.clear()  # An exception's traceback would keep the host copy alive.

    def _write_files(self, folder: CheckpointFolder) -> _Written:
        written = _Written({}, [])
        while self._blocks or not written.checksums:  # Every rank writes at least one file.
            name = f"__{self._rank}_{len(written.checksums)}.distcp"
            with folder.path.create(name) as raw:
                file = _HashingFile(raw)
                while self._blocks and (start := file.length) < FILE_BYTES:
                    key, chunk, data = self._blocks.popleft()
                    file.append(data if self._is_copied else _host_copy(data))
                    written.blocks.append((key, chunk, Extent(name, start, file.length - start)))
            written.checksums[name] = file.digest.hexdigest()
        return written

    def _commit(self, folder: CheckpointFolder, by_rank: list[_Written], step: int | None) -> None:
        """Replace the planner's shards in the index with the blocks, and commit."""
        index, checksums = self._index, {}
        for entry in index.state_dict_metadata.values():
            if isinstance(entry, TensorStorageMetadata):
                entry.chunks = []
        index.storage_data = {}
        for written in by_rank:
            checksums.update(written.checksums)
            for key, chunk, extent in written.blocks:
                index.storage_data[MetadataIndex(key, chunk.offsets if chunk else None)] = extent
                if chunk:
                    tensor_entry(index, key).chunks.append(chunk)
        folder.commit(index, checksums, step)


@contextlib.contextmanager
def writing_together(folder: CheckpointFolder, group: Ranks) -> Iterator[None]:
    """Like `failing_together`, but any error becomes an `OSError` that names `folder`."""
    with failing_together(group):
        try:
            yield
        except Exception as error:  # Each object store has exceptions of its own.
            number, cause = errno.EIO, repr(error)
            if isinstance(error, OSError) and error.errno:
                number, cause = error.errno, error.strerror or cause
            message = f"cannot write the checkpoint {folder.path!r} ({cause})"
            raise OSError(number, message) from error


def _split_into_blocks(key: str, offsets: Sequence[int], shard: Tensor) -> Iterator[_Block]:
    """Yield views of the shard's rows. `offsets` is its position in the full tensor."""
    offsets, views = list(offsets), [shard]
    if shard.nbytes > BLOCK_BYTES:
        views = list(shard.split(max(len(shard) * BLOCK_BYTES // shard.nbytes, 1)))
    for view in views:
        yield _Block(key, ChunkStorageMetadata(torch.Size(offsets), view.size()), view)
        if offsets:  # A scalar has none.
            offsets[0] += len(view)


def _host_copy(data: Tensor | bytes) -> Tensor | bytes:
    """Copy even a CPU tensor, since `torch.save` of a view writes its base's complete storage."""
    if isinstance(data, bytes):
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

    def append(self, data: Tensor | bytes) -> None:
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
