"""The folder of a checkpoint: committing, verifying and removing it.

A marker file is created before the first file of a checkpoint is written or removed, and deleted
after the last. Deleting one file is atomic on any store, so a checkpoint is in one of three states:

- unfinished: the marker exists. A save or a removal is under way, or was killed.
- intact: there is no marker, and every file matches its checksum.
- damaged: there is no marker, and a file is missing or has changed.

The files of an incremental checkpoint include some in earlier folders. See `chains`.
"""

import contextlib
import functools
import hashlib
import json
import pickle
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._adapters.serialization import unpickle_index
from recsys_sharding._checkpoint.files.chains import Base, Chain, needed_folders, sibling_path
from recsys_sharding._checkpoint.files.format import (
    HEADER,
    HEADER_OF_MANIFEST_1,
    Header,
    canonical_index,
    index_of_manifest_1,
)
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.threads import map_in_threads
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    gather,
    rank_and_size,
)

_MARKER = "unfinished"
OUTER_MARKER = ".unfinished"  # Follows a step folder's name. See `StepFolder`.
_INDEX = ".metadata"
# Under DCP's name, its tools would read an incremental checkpoint's blocks without their patches.
_INCREMENTAL_INDEX = ".incremental"
_CHECKSUMS = "checksums.json"
_MANIFEST = "checkpoint.json"
_MANIFEST_VERSION = 3
_VERSION_OF_FULL = 2  # Older releases still read a full checkpoint.
_DATA_FILE = re.compile(r"\w+\.distcp")
_READ_BYTES = 4 << 20

# By file name: a SHA-256 in hexadecimal, or under manifest version 1 a CRC-32.
Checksums = Mapping[str, str | int]
# Whether a file has a checksum, by its path and that checksum. A chain's checkpoints share files.
Verdicts = dict[tuple[str, str | int | None], bool]


class DamagedCheckpointError(ValueError):
    """A file of a finished checkpoint is missing, or differs from what was written."""


@dataclass(frozen=True)
class VerifiedCheckpoint:
    """An intact checkpoint, ready to be read."""

    path: CheckpointPath
    index: Metadata
    step: int | None  # None unless the manifest or the folder's name gives one.
    header: Header | None = None  # Given only for a format that stores none.
    chain: Chain | None = None


class CheckpointFolder:
    """The folder of one checkpoint. Files of other names are the user's, and are left alone.

    Only `verify` is collective. One rank calls the methods that change the folder.
    """

    def __init__(self, path: CheckpointPath) -> None:
        self.path = path

    def is_unfinished(self) -> bool:
        """Return whether it has the marker."""
        return _MARKER in self.path.names()

    def is_finished(self) -> bool:
        """Return whether it holds any file of a checkpoint, intact or damaged, and no marker."""
        names = self.path.names()
        return _MARKER not in names and bool(_checkpoint_files(names))

    def has_index(self) -> bool:
        """Return whether it is finished and has an index, or a manifest that may hold one."""
        names = self.path.names()
        has_data = any(map(_DATA_FILE.fullmatch, names))
        return _MARKER not in names and (_INDEX in names or (has_data and _MANIFEST in names))

    def begin(self) -> None:
        """Create the folder and the marker, and remove the files of any earlier checkpoint."""
        with self._while_empty():
            self.path.mkdir()
            self._mark_and_clear()

    def commit(
        self, index: Metadata, checksums: Checksums, step: int | None, chain: Chain | None
    ) -> None:
        """Write the checksums, the index and the manifest, and then delete the marker.

        Args:
            index: where each block of the data files lies.
            checksums: those of all ranks' data files, which must be written by now.
            step: goes into the manifest. With None there is no manifest.
            chain: goes into the manifest too, if a later checkpoint may build on this one.
        """
        is_incremental = chain is not None and chain.links > 0
        files = {_INCREMENTAL_INDEX if is_incremental else _INDEX: pickle.dumps(index)}
        if step is not None:
            version = _MANIFEST_VERSION if is_incremental else _VERSION_OF_FULL
            manifest: dict[str, object] = {"format_version": version, "step": step}
            manifest |= {"chain": chain} if chain else {}
            files[_MANIFEST] = json.dumps(manifest).encode()
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self.path.write(_CHECKSUMS, json.dumps({**checksums, **digests}, sort_keys=True).encode())
        for name, data in files.items():
            self.path.write(name, data)
        self.path.remove(_MARKER)

    def remove(self) -> None:
        """Remove the checkpoint's files, and the folder if nothing else is in it."""
        if self.path.names():
            self._mark_and_clear()
        else:
            self.begin()
        with self._while_empty():
            self.path.remove(_MARKER)
            self.path.remove_if_empty()

    def verify(
        self, group: Ranks, step: int | None = None, verdicts: Verdicts | None = None
    ) -> VerifiedCheckpoint:
        """Check every file, or raise `DamagedCheckpointError` on every rank. Collective.

        Args:
            group: the ranks that take part. Each checks the index and a share of the data files.
            step: the step that the folder's name gives, which a manifest must agree with.
            verdicts: what this rank has found of other checkpoints' files. It adds to them.
        """
        damage, verdicts = None, {} if verdicts is None else verdicts
        with failing_together(group):
            try:
                checkpoint = self._verify_share(*rank_and_size(group), step, verdicts)
            except DamagedCheckpointError as error:
                damage = str(error)
        for reason in filter(None, gather(damage, group)):
            raise DamagedCheckpointError(f"the checkpoint {self.path!r} is damaged: {reason}")
        return checkpoint

    def _mark_and_clear(self) -> None:
        if self.is_unfinished():
            self.path.abort_uploads(_DATA_FILE.fullmatch)
        self.path.write(_MARKER, b"")
        for name in self._own_files():
            self.path.remove(name)

    def _own_files(self) -> list[str]:
        # `save_checkpoint` writes no manifest, so a file of that name is the user's.
        return [name for name in _checkpoint_files(self.path.names()) if name != _MANIFEST]

    def _while_empty(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for the moments in which the folder exists without any file."""
        return contextlib.nullcontext()

    def _verify_share(
        self, rank: int, ranks: int, step: int | None, verdicts: Verdicts
    ) -> VerifiedCheckpoint:
        checkpoint, checksums = self._read_index(self.path.names(), step)
        sizes = dict.fromkeys({*(checksums or ())} - {_INDEX, _INCREMENTAL_INDEX, _MANIFEST}, 0)
        for extent in checkpoint.index.storage_data.values():
            name = extent.relative_path
            sizes[name] = max(sizes.get(name, 0), extent.offset + extent.length)
        own = {name: sizes[name] for name in sorted(sizes)[rank::ranks]}
        self._require_files(dict.fromkeys(own, 0) if checksums else own)

        def verify_file(name: str) -> None:
            assert checksums is not None
            known = self.path.locate(name), checksums.get(name)
            if known not in verdicts:
                with self.path.open(name) as file:
                    contents = iter(lambda: file.read(_READ_BYTES), b"")
                    verdicts[known] = _has_checksum(contents, checksums.get(name))
            if not verdicts[known]:
                raise _changed(name)

        map_in_threads(verify_file, list(own) if checksums is not None else [])
        return checkpoint

    def _require_files(self, sizes: Mapping[str, int]) -> None:
        """Raise `DamagedCheckpointError` unless these files exist, with at least these sizes."""
        sizes_in = functools.cache(lambda name: (self.path / name if name else self.path).sizes())
        for name, size in sizes.items():
            folder, file = posixpath.split(name)
            if file not in sizes_in(folder):
                advice = ". An incremental checkpoint needs the folders that it builds on beside it"
                raise DamagedCheckpointError(f"{name!r} is missing{advice if folder else ''}")
            if sizes_in(folder)[file] < size:
                raise DamagedCheckpointError(f"{name!r} is cut short")

    def _read_index(
        self, names: set[str], step: int | None
    ) -> tuple[VerifiedCheckpoint, Checksums | None]:
        """Read and verify all but the data files. DCP and the first release write no checksums."""
        checksums, manifest = None, {}
        if not _checkpoint_files(names):
            raise DamagedCheckpointError("its files are gone")
        if _CHECKSUMS in names:
            checksums = self._read_checksums(names)
        if checksums:
            has_manifest = _MANIFEST in checksums
        else:  # Beside the index that `save_checkpoint` wrote, a file of that name is the user's.
            has_manifest = _MANIFEST in names and (step is not None or _INDEX not in names)
        if has_manifest:
            manifest = self._read_manifest(names, checksums, step)
        step = manifest.get("step", step)
        if "tensors" in manifest:
            with _parsing(_MANIFEST):
                index = index_of_manifest_1(manifest["tensors"])
                checksums = dict(manifest["checksums"])
            return VerifiedCheckpoint(self.path, index, step, HEADER_OF_MANIFEST_1), checksums
        with _parsing(_MANIFEST):
            chain = Chain.parse(manifest["chain"]) if "chain" in manifest else None
        index_name = _INCREMENTAL_INDEX if chain and chain.links else _INDEX
        pickled = self._read_verified(index_name, names, checksums)
        with _parsing(index_name):
            index = canonical_index(unpickle_index(pickled))
        if checksums is None and f"{HEADER}.checksums" in index.state_dict_metadata:
            raise DamagedCheckpointError(f"{_CHECKSUMS!r} is missing")
        return VerifiedCheckpoint(self.path, index, step, chain=chain), checksums

    def _read_checksums(self, names: set[str]) -> Checksums:
        text = self._read_verified(_CHECKSUMS, names, None)
        with _parsing(_CHECKSUMS):
            return dict(json.loads(text))

    def _read_manifest(
        self, names: set[str], checksums: Checksums | None, step: int | None
    ) -> dict[str, Any]:
        text = self._read_verified(_MANIFEST, names, checksums)
        with _parsing(_MANIFEST):
            manifest = json.loads(text)
            version = int(manifest["format_version"])
        if version > _MANIFEST_VERSION:
            raise ValueError(
                f"the checkpoint {self.path!r} has format {version}, and this release reads up to "
                f"{_MANIFEST_VERSION}; upgrade recsys-sharding"
            )
        if step not in (None, manifest.get("step")):
            raise DamagedCheckpointError(f"its {_MANIFEST!r} gives step {manifest.get('step')}")
        return manifest

    def _read_verified(self, name: str, names: set[str], checksums: Checksums | None) -> bytes:
        if name not in names:
            raise DamagedCheckpointError(f"{name!r} is missing")
        data = self.path.read(name)
        if checksums is not None and not _has_checksum([data], checksums.get(name)):
            raise _changed(name)
        return data


class StepFolder(CheckpointFolder):
    """The folder of one step of a `CheckpointManager`, which also has a manifest.

    It is empty for a moment while it is created or removed. An outer marker beside it covers those
    moments, so that a kill then is not mistaken for a checkpoint that has lost its files.
    """

    def __init__(self, parent: CheckpointPath, name: str) -> None:
        super().__init__(parent / name)
        self._parent, self._name = parent, name

    def is_managed(self) -> bool:
        """Return whether a manager saved it under this name, and so may remove it."""
        if self.path.is_link():
            return False
        names = self.path.names()
        if _MARKER in names:
            return True
        with contextlib.suppress(DamagedCheckpointError), _parsing(_MANIFEST):
            checksums = self._read_checksums(names)
            step = json.loads(self._read_verified(_MANIFEST, names, checksums))["step"]
            return self._name == folder_name(step)  # Otherwise the user has renamed it.
        # One of those two files may be damaged. Either is enough to recognise a manager's folder.
        for name, key in ((_CHECKSUMS, _MANIFEST), (_MANIFEST, "format_version")):
            with contextlib.suppress(DamagedCheckpointError), _parsing(name):
                if name in names and key in json.loads(self.path.read(name)):
                    return True
        return False

    def as_base(self) -> Base | None:
        """Return what the next checkpoint needs to build on this one, or None if it cannot.

        The data files are not read, so they are checked only for their sizes.
        """
        try:
            checksums = self._read_checksums(names := self.path.names())
            manifest = self._read_manifest(names, checksums, None)
            if "chain" not in manifest or not self.is_managed():
                return None
            chain = Chain.parse(manifest["chain"])
            self._require_files(chain.file_sizes())
        except DamagedCheckpointError:
            return None
        shards = {name: shard.seen_from_sibling(self._name) for name, shard in chain.shards.items()}
        by_path = {sibling_path(self._name, name): value for name, value in checksums.items()}
        return Base(chain._replace(shards=shards), by_path)

    def needed_folders(self) -> set[str]:
        """Return the names of the earlier folders that have some of this checkpoint's files."""
        names = self.path.names()
        with contextlib.suppress(DamagedCheckpointError):
            if _INCREMENTAL_INDEX in names:
                return needed_folders(self._read_checksums(names))
        return set()

    def _own_files(self) -> list[str]:
        return _checkpoint_files(self.path.names())

    @contextlib.contextmanager
    def _while_empty(self) -> Iterator[None]:
        self._parent.mkdir()
        self._parent.write(self._name + OUTER_MARKER, b"")
        yield
        self._parent.remove(self._name + OUTER_MARKER)


def folder_name(step: int) -> str:
    return f"step-{step:09d}"


def _checkpoint_files(names: set[str]) -> list[str]:
    fixed = _INDEX, _INCREMENTAL_INDEX, _CHECKSUMS, _MANIFEST
    return sorted(name for name in names if name in fixed or _DATA_FILE.fullmatch(name))


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    """Report any error in parsing the file `name` as damage."""
    try:
        yield
    except OSError:
        raise  # The store may answer next time, so this must not count as damage.
    except Exception as error:  # A damaged pickle can raise anything.
        raise DamagedCheckpointError(f"{name!r} cannot be read ({error!r})") from error


def _has_checksum(contents: Iterable[bytes], expected: str | int | None) -> bool:
    crc, digest = 0, hashlib.sha256()
    for data in contents:
        if isinstance(expected, int):
            crc = zlib.crc32(data, crc)
        else:
            digest.update(data)
    return expected == (crc if isinstance(expected, int) else digest.hexdigest())


def _changed(name: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{name!r} has changed since it was written")
