"""A checkpoint's files, at a local path or a URL, and their checksums."""

import contextlib
import hashlib
import io
import json
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._adapters.dcp import open_reader, open_writer
from recsys_sharding._agreement import failing_together, gather
from recsys_sharding._checkpoint.format import HEADER

_INDEX = ".metadata"
_CHECKSUMS = "checksums.json"
_BLOCK_BYTES = 4 << 20


class Folder:
    def __init__(self, path: str | os.PathLike) -> None:
        self._path = path
        self._reader = open_reader(path)

    def holds_a_checkpoint(self) -> bool:
        return self._has(_INDEX)

    def write(self, state: dict[str, Any]) -> None:
        """Collective. The index gets its name last, so a save that fails leaves no checkpoint."""
        writer = open_writer(self._path)
        files = writer.fs = _HashingFileSystem(writer.fs)
        dcp.save(state, storage_writer=writer)
        checksums = {
            name: value for part in gather(files.checksums) for name, value in part.items()
        }
        with failing_together():
            if files.unnamed_index is not None:  # on the one rank that wrote it
                checksums[_INDEX] = checksums.pop(os.path.basename(files.unnamed_index))
                with self._open(_CHECKSUMS, "wb") as file:
                    file.write(json.dumps(checksums, sort_keys=True).encode())
                    file.flush()
                    with contextlib.suppress(AttributeError, io.UnsupportedOperation):
                        os.fsync(file.fileno())  # An object store's file has no descriptor.
                self._reader.fs.rename(files.unnamed_index, self._locate(_INDEX))

    def verify(self) -> Metadata:
        """The index, once the ranks have checked a share of the files each. Collective."""
        with failing_together():
            checksums = self._read_checksums()
            metadata = self._read_index(checksums)
            ends: dict[str, int] = {}
            for piece in metadata.storage_data.values():
                name = piece.relative_path
                ends[name] = max(ends.get(name, 0), piece.offset + piece.length)
            names = sorted({*ends, *(checksums or ())} - {_INDEX})
            for name in names[dist.get_rank() :: dist.get_world_size()]:
                if not self._has(name):
                    raise self._damage(f"{name!r} is missing")
                with self._open(name) as file:
                    if checksums is not None:
                        self._compare(name, file, checksums)
                    elif file.seek(0, os.SEEK_END) < ends[name]:
                        raise self._damage(f"{name!r} is cut short")
        return metadata

    def read(self, state: dict[str, Any]) -> None:
        """Fill `state` in place. Collective."""
        # Flattening drops the tables that this rank holds no shard of, and the planner then takes
        # the checkpoint for one of torch 2.3, whose keys differ.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        dcp.load(state, storage_reader=self._reader, planner=planner)

    def _read_checksums(self) -> dict[str, str] | None:
        if not self._has(_CHECKSUMS):
            return None
        with self._open(_CHECKSUMS) as file:
            text = file.read()
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise self._damage(f"{_CHECKSUMS!r} cannot be read") from None

    def _read_index(self, checksums: dict[str, str] | None) -> Metadata:
        with self._open(_INDEX) as file:
            pickled = file.read()
        if checksums is not None:
            self._compare(_INDEX, io.BytesIO(pickled), checksums)
        try:
            metadata = pickle.loads(pickled)
        except Exception as error:  # Damage to a pickle can raise anything.
            raise self._damage(f"{_INDEX!r} cannot be read ({error!r})") from error
        if checksums is None and f"{HEADER}.checksums" in metadata.state_dict_metadata:
            raise self._damage(f"{_CHECKSUMS!r} is missing")
        return metadata

    def _compare(self, name: str, file: Any, checksums: dict[str, str]) -> None:
        digest = hashlib.sha256()
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
        if digest.hexdigest() != checksums.get(name):
            raise self._damage(f"{name!r} does not match its checksum in {_CHECKSUMS!r}")

    def _damage(self, what: str) -> ValueError:
        return ValueError(
            f"the checkpoint {os.fspath(self._path)!r} is damaged: {what}. Nothing was loaded; "
            "copy it again, or load an earlier one"
        )

    def _locate(self, name: str) -> Any:
        return self._reader.fs.concat_path(self._reader.path, name)

    def _has(self, name: str) -> bool:
        return self._reader.fs.exists(self._locate(name))

    def _open(self, name: str, mode: str = "rb") -> Any:
        return self._reader.fs.create_stream(self._locate(name), mode)


class _HashingFileSystem:
    """DCP's file system, which hashes what it writes and leaves the index's renaming to us."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self.checksums: dict[str, str] = {}
        self.unnamed_index: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._files.create_stream(path, mode) as file:
            hashing = _HashingFile(file)
            yield hashing
        self.checksums[os.path.basename(path)] = hashing.digest.hexdigest()

    def rename(self, path: Any, new_path: Any) -> None:
        self.unnamed_index = path


class _HashingFile:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._file.write(data)
