"""Save and load tensors with torch.distributed.checkpoint, atomically and without pickle.

The library finds tensors through `.metadata`, a pickle, which runs whatever code is put in it. We
keep the same index in the checkpoint's JSON and load from that; `.metadata` is for other tools.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from recsys_tools.errors import UserError, describe
from recsys_tools.train.run_folder import Checkpoint, RunFolder, file_checksum


def save(folder: RunFolder, state: dict[str, Any], step: int, steps: int, speed: float) -> None:
    """Every rank calls this. If any fails, all raise, and earlier checkpoints are untouched."""
    rank = dist.get_rank()

    def checksums() -> dict[str, int]:
        return {file.name: file_checksum(file) for file in folder.staging.glob(f"__{rank}_*")}

    def clear_staging() -> None:
        if rank == 0:
            shutil.rmtree(folder.staging, ignore_errors=True)

    try:
        _on_every_rank(clear_staging)
        writer = _Writer(folder.staging)
        dcp.save(state, storage_writer=writer)
        files = {name: value for part in _on_every_rank(checksums) for name, value in part.items()}
        checkpoint = Checkpoint(folder.checkpoint_path(step), step, steps, speed, writer.index)
        _on_every_rank(lambda: None if rank else folder.commit_checkpoint(checkpoint, files))
    except (dcp.CheckpointException, OSError) as error:
        _on_every_rank(clear_staging)
        raise UserError(
            f"{folder.path}: cannot write the checkpoint of step {step:,} ({_cause(error)}); "
            "make room, then continue from the last whole one with --resume"
        ) from None


def load(checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    """Fill the tensors of `state` in place, however they are sharded."""
    try:
        dcp.load(state, storage_reader=_Reader(checkpoint), no_dist=not dist.is_initialized())
    except dcp.CheckpointException as error:
        raise UserError(f"{checkpoint.path} cannot be loaded ({_cause(error)})") from None


class _Writer(dcp.FileSystemWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.index: dict[str, Any] = {}  # Filled on rank 0.

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        places = {result.index: result.storage_data for part in results for result in part}
        self.index = _index(metadata, places)

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            # torch.save hides a full disk behind an error about its zip archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _Reader(dcp.FileSystemReader):
    """Lists tensors only, which the base class reads with `weights_only=True`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.path)
        self._tensors = checkpoint.tensors

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        tensors: dict[str, Any] = {}
        places = {}
        for name, entry in self._tensors.items():
            chunks = []
            for piece in entry["pieces"]:
                offsets, sizes = torch.Size(piece["offsets"]), torch.Size(piece["sizes"])
                chunks.append(ChunkStorageMetadata(offsets, sizes))
                place = _StorageInfo(piece["file"], piece["start"], piece["length"])
                places[MetadataIndex(name, offsets)] = place
            tensors[name] = TensorStorageMetadata(
                TensorProperties(), torch.Size(entry["size"]), chunks
            )
        return Metadata(tensors, storage_data=places)


def _index(metadata: Metadata, places: dict[MetadataIndex, _StorageInfo]) -> dict[str, Any]:
    def piece(name: str, chunk: ChunkStorageMetadata) -> dict[str, Any]:
        place = places[MetadataIndex(name, chunk.offsets)]
        region = {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes)}
        return region | {"file": place.relative_path, "start": place.offset, "length": place.length}

    index = {}
    for name, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            raise TypeError(f"{name} is not a tensor, and only tensors can be loaded safely")
        index[name] = {"size": list(entry.size), "pieces": [piece(name, c) for c in entry.chunks]}
    return index


def _on_every_rank(action: Callable[[], Any]) -> list[Any]:
    """Each rank's result. A file error on one rank is raised on all, so none is left waiting."""
    try:
        result = action()
    except OSError as error:
        result = error
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    for result in results:
        if isinstance(result, OSError):
            raise result
    return results


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return describe(error)
