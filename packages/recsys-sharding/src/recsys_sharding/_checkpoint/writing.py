"""Writes a state dict in blocks, each rank its own share, at once or from a copy on the host."""

import contextlib
import errno
import hashlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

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
from recsys_sharding._checkpoint.folder import Folder
from recsys_sharding._checkpoint.unpickling import read_value
from recsys_sharding._object_collectives import failing_together, gather_on_first_rank

# A save or a load holds a block or two beside the model, not a whole table. At this size the
# allocator reuses their memory, where larger ones would get fresh pages each time.
BLOCK_BYTES = 8 << 20
# S3 takes 10,000 parts for a file, and a part may be as small as 5 MiB.
FILE_BYTES = 32 << 30


class _Block(NamedTuple):
    key: str
    chunk: ChunkStorageMetadata | None  # Of a tensor.
    data: Tensor | bytes


class Writer:
    def __init__(self, state: dict[str, Any]) -> None:
        """Agree on who writes what, since replicas hold the same. Collective."""
        self._rank, planner = dist.get_rank(), DefaultSavePlanner()
        with failing_together():
            planner.set_up_planner(state, is_coordinator=self._rank == 0)
            plans = [planner.create_local_plan()]
        offers = gather_on_first_rank(plans[0])
        with failing_together():
            if offers:
                offers, self._index = planner.create_global_plan(offers)
        dist.scatter_object_list(plans, offers or None)
        self._blocks: deque[_Block] = deque()
        self._is_copied = False
        with failing_together():
            for item in plans[0].items:
                data, key = planner.resolve_data(item), item.index.fqn
                if isinstance(data, Tensor):
                    self._blocks += _cut(key, item.index.offset or (), data.detach())
                else:
                    self._blocks.append(_Block(key, None, data.getvalue()))
            if torch.cuda.is_initialized():  # A kernel may still be writing to host memory.
                torch.cuda.current_stream().synchronize()

    def require_plain_values(self) -> None:
        """Refuse now what could not be loaded later."""
        for block in self._blocks:
            if isinstance(block.data, bytes):
                read_value(block.data, repr(block.key), on_cpu=True)

    def copy_to_host(self) -> None:
        """From here on the model may change."""
        self._blocks = deque(block._replace(data=_copy(block.data)) for block in self._blocks)
        self._is_copied = True

    def write(self, folder: Folder, step: int | None, group: Any) -> None:
        """Collective. If a rank cannot write, all raise an `OSError`, and the files are removed."""
        is_first = self._rank == 0
        try:
            with writing_together(folder, group):
                if is_first:
                    folder.begin()
            with writing_together(folder, group):
                written = self._write_files(folder)
            parts = gather_on_first_rank(written, group)
            with writing_together(folder, group):
                if is_first:
                    self._finish(folder, parts, step)
        except OSError:
            with failing_together(group), contextlib.suppress(Exception):
                if is_first:
                    folder.remove()
            raise
        finally:
            self._blocks.clear()  # An exception would keep them.

    def _write_files(self, folder: Folder) -> tuple[dict[str, str], list[Any]]:
        """Returns each file's checksum, and where each block lies."""
        checksums: dict[str, str] = {}
        left, records = self._blocks, []
        while left or not checksums:
            name = f"__{self._rank}_{len(checksums)}.distcp"
            with folder.place.create(name) as raw:
                file = _HashingFile(raw)
                while left and (start := file.length) < FILE_BYTES:
                    key, chunk, data = left.popleft()
                    file.add(data if self._is_copied else _copy(data))
                    records.append((key, chunk, Extent(name, start, file.length - start)))
            checksums[name] = file.digest.hexdigest()
        return checksums, records

    def _finish(self, folder: Folder, parts: list[Any], step: int | None) -> None:
        entries: dict[str, Any] = self._index.state_dict_metadata
        for entry in entries.values():
            if isinstance(entry, TensorStorageMetadata):
                entry.chunks = []
        self._index.storage_data = {}
        for key, chunk, extent in (record for _, records in parts for record in records):
            self._index.storage_data[MetadataIndex(key, chunk and chunk.offsets)] = extent
            if chunk:
                entries[key].chunks.append(chunk)
        checksums = {name: digest for files, _ in parts for name, digest in files.items()}
        folder.finish(self._index, checksums, step)


@contextlib.contextmanager
def writing_together(folder: Folder, group: Any) -> Iterator[None]:
    with failing_together(group):
        try:
            yield
        except Exception as error:  # Each object store has exceptions of its own.
            number, cause = errno.EIO, repr(error)
            if isinstance(error, OSError) and error.errno:
                number, cause = error.errno, error.strerror or cause
            path = folder.place.path
            raise OSError(number, f"cannot write the checkpoint {path!r} ({cause})") from error


def _cut(key: str, offsets: Any, shard: Tensor) -> Iterator[_Block]:
    offsets, parts = list(offsets), [shard]
    if shard.nbytes > BLOCK_BYTES:
        parts = list(shard.split(max(len(shard) * BLOCK_BYTES // shard.nbytes, 1)))
    for part in parts:
        yield _Block(key, ChunkStorageMetadata(torch.Size(offsets), part.size()), part)
        if offsets:
            offsets[0] += len(part)


def _copy(data: Tensor | bytes) -> Tensor | bytes:
    """With a storage of its own, since `torch.save` writes all of a view's."""
    if isinstance(data, bytes):
        return data
    if data.is_cuda:
        return torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=True).copy_(data)
    return data.clone(memory_format=torch.contiguous_format)


class _HashingFile:
    def __init__(self, file: Any) -> None:
        self._file = file
        self._failure: Exception | None = None
        self.digest, self.length = hashlib.sha256(), 0

    def add(self, data: Tensor | bytes) -> None:
        try:
            if isinstance(data, bytes):
                self.write(data)
            else:
                torch.save(data, self)  # type: ignore[arg-type]
        finally:
            if self._failure:  # `torch.save` hides it behind an error about its archive.
                raise self._failure

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self.length += len(data)
        try:
            return self._file.write(data)
        except Exception as error:
            self._failure = self._failure or error
            raise

    def flush(self) -> None:
        """The file is flushed once, at its end."""
