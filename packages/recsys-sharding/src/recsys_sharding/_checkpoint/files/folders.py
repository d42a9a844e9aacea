"""The folders of checkpoints: committing, verifying, choosing and removing them.

A marker file is created before the first file of a checkpoint is written or removed, and deleted
after the last. Deleting one file is atomic on any store, so a checkpoint is in one of three states:

- unfinished: the marker exists. A save or a removal is under way, or was killed.
- intact: there is no marker, and every file matches its checksum.
- damaged: there is no marker, and a file is missing or has changed.
"""

import contextlib
import hashlib
import json
import logging
import os
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._adapters.serialization import unpickle_index
from recsys_sharding._checkpoint.files.format import (
    HEADER,
    HEADER_OF_MANIFEST_1,
    Header,
    canonical_index,
    index_of_manifest_1,
)
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    from_first_rank,
    gather,
    rank_and_size,
)

logger = logging.getLogger("recsys_sharding")

_MARKER = "unfinished"
_OUTER_MARKER = ".unfinished"  # Follows a step folder's name. See `StepFolder`.
_INDEX = ".metadata"
_CHECKSUMS = "checksums.json"
_MANIFEST = "checkpoint.json"
_MANIFEST_VERSION = 2
_DATA_FILE = re.compile(r"\w+\.distcp")
_READ_BYTES = 4 << 20

_MANAGER_STEP = re.compile("step-([0-9]{9}|[1-9][0-9]{9,})")
# Users of `save_checkpoint` name folders after their step too. Those are read, but never removed.
_ANY_STEP = re.compile("(?:step[-_]?)?([0-9]+)")

# By file name: a SHA-256 in hexadecimal, or under manifest version 1 a CRC-32.
Checksums = Mapping[str, str | int]


class DamagedCheckpointError(ValueError):
    """A file of a finished checkpoint is missing, or differs from what was written."""


@dataclass(frozen=True)
class VerifiedCheckpoint:
    """An intact checkpoint, ready to be read."""

    path: CheckpointPath
    index: Metadata
    step: int | None  # None unless the manifest or the folder's name gives one.
    header: Header | None = None  # Given only for a format that stores none.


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

    def commit(self, index: Metadata, checksums: Checksums, step: int | None) -> None:
        """Write the checksums, the index and the manifest, and then delete the marker.

        Args:
            index: where each block of the data files lies.
            checksums: those of all ranks' data files, which must be written by now.
            step: goes into the manifest. With None there is no manifest.
        """
        files = {_INDEX: pickle.dumps(index)}
        if step is not None:
            manifest = {"format_version": _MANIFEST_VERSION, "step": step}
            files[_MANIFEST] = json.dumps(manifest).encode()
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self.path.write(_CHECKSUMS, json.dumps({**checksums, **digests}, sort_keys=True).encode())
        for name, data in files.items():
            self.path.write(name, data)
        self.path.remove(_MARKER)

    def remove(self) -> None:
        """Remove the checkpoint's files, and the folder if nothing else is in it."""
        self.path.mkdir()
        self._mark_and_clear()
        with self._while_empty():
            self.path.remove(_MARKER)
            self.path.remove_if_empty()

    def verify(self, group: Ranks, step: int | None = None) -> VerifiedCheckpoint:
        """Check every file, or raise `DamagedCheckpointError` on every rank. Collective.

        Args:
            group: the ranks that take part. Each checks the index and a share of the data files.
            step: the step that the folder's name gives, which a manifest must agree with.
        """
        damage = None
        with failing_together(group):
            try:
                checkpoint = self._verify_share(*rank_and_size(group), step)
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

    def _verify_share(self, rank: int, ranks: int, step: int | None) -> VerifiedCheckpoint:
        names = self.path.names()
        checkpoint, checksums = self._read_index(names, step)
        sizes = dict.fromkeys({*(checksums or ())} - {_INDEX, _MANIFEST}, 0)
        for extent in checkpoint.index.storage_data.values():
            name = extent.relative_path
            sizes[name] = max(sizes.get(name, 0), extent.offset + extent.length)
        for name in sorted(sizes)[rank::ranks]:
            if name not in names:
                raise DamagedCheckpointError(f"{name!r} is missing")
            with self.path.open(name) as file:
                if checksums is not None:
                    _verify_checksum(name, iter(lambda: file.read(_READ_BYTES), b""), checksums)
                elif file.seek(0, os.SEEK_END) < sizes[name]:
                    raise DamagedCheckpointError(f"{name!r} is cut short")
        return checkpoint

    def _read_index(
        self, names: set[str], step: int | None
    ) -> tuple[VerifiedCheckpoint, Checksums | None]:
        """Read and verify all but the data files. DCP and the first release write no checksums."""
        checksums, manifest = None, {}
        if not _checkpoint_files(names):
            raise DamagedCheckpointError("its files are gone")
        if _CHECKSUMS in names:
            with _parsing(_CHECKSUMS):
                checksums = dict(json.loads(self.path.read(_CHECKSUMS)))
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
        pickled = self._read_verified(_INDEX, names, checksums)
        with _parsing(_INDEX):
            index = canonical_index(unpickle_index(pickled))
        if checksums is None and f"{HEADER}.checksums" in index.state_dict_metadata:
            raise DamagedCheckpointError(f"{_CHECKSUMS!r} is missing")
        return VerifiedCheckpoint(self.path, index, step), checksums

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
        if checksums is not None:
            _verify_checksum(name, [data], checksums)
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
            checksums = json.loads(self._read_verified(_CHECKSUMS, names, None))
            step = json.loads(self._read_verified(_MANIFEST, names, checksums))["step"]
            return self._name == _folder_name(step)  # Otherwise the user has renamed it.
        # One of those two files may be damaged. Either is enough to recognise a manager's folder.
        for name, key in ((_CHECKSUMS, _MANIFEST), (_MANIFEST, "format_version")):
            with contextlib.suppress(DamagedCheckpointError), _parsing(name):
                if name in names and key in json.loads(self.path.read(name)):
                    return True
        return False

    def _own_files(self) -> list[str]:
        return _checkpoint_files(self.path.names())

    @contextlib.contextmanager
    def _while_empty(self) -> Iterator[None]:
        self._parent.mkdir()
        self._parent.write(self._name + _OUTER_MARKER, b"")
        yield
        self._parent.remove(self._name + _OUTER_MARKER)


class CheckpointSeries:
    """A manager's folder, which has a `StepFolder` for each saved step.

    Only `newest_intact` is collective. The first rank calls the methods that change the folder.
    """

    def __init__(self, path: CheckpointPath) -> None:
        self._path = path
        self._damaged: set[str] = set()  # The folders that `newest_intact` has skipped.

    def folder_of(self, step: int) -> StepFolder:
        """Return the folder that `step` is saved to."""
        return self._folder(_folder_name(step))

    def newest_intact(self, group: Ranks) -> VerifiedCheckpoint | None:
        """Return the newest intact checkpoint, or None if no save ever finished. Collective.

        Damaged ones are skipped with a warning. If all are, this raises `DamagedCheckpointError`.
        """
        candidates = from_first_rank(self._finished_steps, group)
        while candidates:
            step, name = candidates.pop()
            try:
                return self._folder(name).verify(group, step)
            except DamagedCheckpointError as error:
                if not candidates:
                    raise DamagedCheckpointError(
                        f"{error}, and there is no earlier one. To start afresh, use another folder"
                    ) from None
                self._damaged.add(name)
                logger.warning("Trying an earlier checkpoint, since %s", error)
        return None

    def require_later(self, step: int) -> None:
        """Raise unless `step` exceeds every intact checkpoint's, and its folder may be written."""
        later = [(s, name) for s, name in self._steps() if s >= step and name not in self._damaged]
        if intact := [s for s, name in later if self._folder(name).is_finished()]:
            raise ValueError(
                f"{self._path!r} has a checkpoint of step {intact[-1]:,}, so it cannot take one of "
                f"step {step:,}. Go on from restore()'s step, or use another folder"
            )
        folder = self.folder_of(step)
        if (folder.is_finished() or folder.is_unfinished()) and not folder.is_managed():
            raise ValueError(
                f"{folder.path!r} is a link, or was not saved by a CheckpointManager, so step "
                f"{step:,} cannot replace it. Move it away"
            )

    def remove_unfinished(self) -> None:
        """Remove what killed saves and removals have left behind."""
        names = self._path.names()
        folder_names = {name.removesuffix(_OUTER_MARKER) for name in names}
        for name in filter(_MANAGER_STEP.fullmatch, folder_names):
            folder = self._folder(name)
            was_left_empty = name + _OUTER_MARKER in names and not folder.is_finished()
            if (was_left_empty or folder.is_unfinished()) and not folder.path.is_link():
                self._remove(name)

    def keep_newest(self, count: int | None, saved_step: int) -> None:
        """Remove the damaged checkpoints, and all but the newest `count` intact ones.

        Call it once `saved_step` is committed. A `count` of None keeps every intact checkpoint.
        """
        self._damaged.discard(_folder_name(saved_step))
        candidates = [name for _, name in self._steps() if count or name in self._damaged]
        names = list(filter(_MANAGER_STEP.fullmatch, candidates))
        managed = [name for name in names if self._folder(name).is_managed()]
        intact = [n for n in managed if n not in self._damaged and self._folder(n).is_finished()]
        for name in set(managed) - set(intact[-count:] if count else ()):
            self._remove(name)
        for name in set(names) - set(managed):
            (self._path / name).remove_if_empty()

    def _steps(self) -> list[tuple[int, str]]:
        """Return the step and name of each folder that is named after a step, oldest first."""
        self._path.require_reachable()
        matches = filter(None, map(_ANY_STEP.fullmatch, self._path.names()))
        return sorted((int(match[1]), match[0]) for match in matches)

    def _finished_steps(self) -> list[tuple[int, str]]:
        """Return those of `_steps` that are intact or damaged, including emptied folders."""
        steps, names = self._steps(), self._path.names()

        def was_finished(name: str) -> bool:
            folder = self._folder(name)
            if folder.is_finished():
                return True
            if name + _OUTER_MARKER in names or folder.is_unfinished():
                return False
            return bool(_MANAGER_STEP.fullmatch(name)) or not folder.path.names()

        return [(step, name) for step, name in steps if was_finished(name)]

    def _remove(self, name: str) -> None:
        try:
            self._folder(name).remove()
            self._damaged.discard(name)
        except Exception as error:  # Each object store has exceptions of its own.
            logger.warning("Cannot remove %r: %r", self._path / name, error)

    def _folder(self, name: str) -> StepFolder:
        return StepFolder(self._path, name)


def _folder_name(step: int) -> str:
    return f"step-{step:09d}"


def _checkpoint_files(names: set[str]) -> list[str]:
    fixed = _INDEX, _CHECKSUMS, _MANIFEST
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


def _verify_checksum(name: str, contents: Iterable[bytes], checksums: Checksums) -> None:
    expected, crc, digest = checksums.get(name), 0, hashlib.sha256()
    for data in contents:
        if isinstance(expected, int):
            crc = zlib.crc32(data, crc)
        else:
            digest.update(data)
    if expected != (crc if isinstance(expected, int) else digest.hexdigest()):
        raise DamagedCheckpointError(f"{name!r} has changed since it was written")
