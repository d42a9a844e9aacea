"""One checkpoint's files: when they count as a checkpoint, and whether they are as written.

A marker is made before the first file is written or removed, and deleted after the last. One
deletion is atomic on any store. So a folder without the marker is either whole or damaged.
"""

import contextlib
import hashlib
import json
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._checkpoint.format import HEADER
from recsys_sharding._checkpoint.names import plain_index
from recsys_sharding._checkpoint.place import Place
from recsys_sharding._checkpoint.run_layout import RUN_HEADER, run_index
from recsys_sharding._checkpoint.unpickling import read_index
from recsys_sharding._object_collectives import failing_together, gather, rank_and_size

_MARKER, _INDEX = "unfinished", ".metadata"
OUTER_MARKER = f".{_MARKER}"  # After a folder's name.
_CHECKSUMS, _MANIFEST = "checksums.json", "checkpoint.json"
# Version 1 is the layout of `run_layout.py`.
_MANIFEST_VERSION = 2
_DATA = re.compile(r"\w+\.distcp")
_BLOCK_BYTES = 4 << 20


class Damage(ValueError):
    pass


@dataclass(frozen=True)
class Stored:
    """A checkpoint whose files have been checked."""

    place: Place
    index: Metadata
    step: int | None  # Only a manager's has one.
    header: dict[str, Any] | None = None  # Unless it is among the files' values.


class Folder:
    """Files of other names are the user's, and are left alone."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def is_unfinished(self) -> bool:
        return _MARKER in self.place.names()

    def is_finished(self) -> bool:
        """Whether it holds a checkpoint, or what is left of one."""
        names = self.place.names()
        return _MARKER not in names and bool(_own(names))

    def has_an_index(self) -> bool:
        names = self.place.names()
        has_data = any(map(_DATA.fullmatch, names))
        return _MARKER not in names and (_INDEX in names or (has_data and _MANIFEST in names))

    def begin(self) -> None:
        """Make it hold nothing but the marker."""
        with self._while_empty():
            self.place.make()
            self._clear()

    def finish(self, index: Metadata, checksums: dict[str, str], step: int | None) -> None:
        files = {_INDEX: pickle.dumps(index)}
        if step is not None:
            manifest = {"format_version": _MANIFEST_VERSION, "step": step}
            files[_MANIFEST] = json.dumps(manifest).encode()
        checksums = checksums | {name: hashlib.sha256(d).hexdigest() for name, d in files.items()}
        self.place.write(_CHECKSUMS, json.dumps(checksums, sort_keys=True).encode())
        for name, data in files.items():
            self.place.write(name, data)
        self.place.remove(_MARKER)

    def remove(self) -> None:
        self.place.make()
        self._clear()
        with self._while_empty():
            self.place.remove(_MARKER)
            self.place.remove_if_empty()

    def _clear(self) -> None:
        if self.is_unfinished():
            self.place.abort_uploads(_DATA.fullmatch)
        self.place.write(_MARKER, b"")
        for name in self._own_files():
            self.place.remove(name)

    def _own_files(self) -> list[str]:
        return [name for name in _own(self.place.names()) if name != _MANIFEST]

    def _while_empty(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def verify(self, group: Any, step: int | None = None) -> Stored:
        """The ranks check a share of the files each, and all raise `Damage` if one finds any.
        `step` is what the folder's name says."""
        damage = None
        with failing_together(group):
            try:
                stored = self._verify(*rank_and_size(group), step)
            except Damage as error:
                damage = str(error)
        for what in filter(None, gather(damage, group)):
            raise Damage(f"the checkpoint {self.place.path!r} is damaged: {what}")
        return stored

    def _verify(self, rank: int, ranks: int, step: int | None) -> Stored:
        names, checksums, manifest = self.place.names(), None, {}
        if not _own(names):
            raise Damage("its files are gone")
        if _CHECKSUMS in names:
            with _parsing(_CHECKSUMS):
                checksums = dict(json.loads(self.place.read(_CHECKSUMS)))
        if checksums:
            has_manifest = _MANIFEST in checksums
        else:  # Beside the index of a plain checkpoint, a file of that name is the user's.
            has_manifest = _MANIFEST in names and (step is not None or _INDEX not in names)
        if has_manifest:
            manifest = self._read_manifest(names, checksums, step)
        step = manifest.get("step", step)
        if is_run_layout := "tensors" in manifest:
            with _parsing(_MANIFEST):
                index, checksums = run_index(manifest["tensors"]), dict(manifest["checksums"])
        else:
            pickled = self._read_small(_INDEX, names, checksums)
            with _parsing(_INDEX):
                index = plain_index(read_index(pickled))
            if checksums is None and f"{HEADER}.checksums" in index.state_dict_metadata:
                raise Damage(f"{_CHECKSUMS!r} is missing")
        ends = dict.fromkeys({*(checksums or ())} - {_INDEX, _MANIFEST}, 0)
        for extent in index.storage_data.values():
            name = extent.relative_path
            ends[name] = max(ends.get(name, 0), extent.offset + extent.length)
        for name in sorted(ends)[rank::ranks]:
            if name not in names:
                raise Damage(f"{name!r} is missing")
            with self.place.open(name) as file:
                if checksums is not None:
                    _compare(name, iter(lambda: file.read(_BLOCK_BYTES), b""), checksums)
                elif file.seek(0, os.SEEK_END) < ends[name]:
                    raise Damage(f"{name!r} is cut short")
        return Stored(self.place, index, step, RUN_HEADER if is_run_layout else None)

    def _read_manifest(self, names: set[str], checksums: Any, step: int | None) -> dict[str, Any]:
        text = self._read_small(_MANIFEST, names, checksums)
        with _parsing(_MANIFEST):
            manifest = json.loads(text)
            version = int(manifest["format_version"])
        if version > _MANIFEST_VERSION:
            raise ValueError(
                f"the checkpoint {self.place.path!r} has format {version}, and this release reads "
                f"up to {_MANIFEST_VERSION}; upgrade recsys-sharding"
            )
        if step not in (None, manifest.get("step")):
            raise Damage(f"its {_MANIFEST!r} gives step {manifest.get('step')}")
        return manifest

    def _read_small(self, name: str, names: set[str], checksums: Any) -> bytes:
        if name not in names:
            raise Damage(f"{name!r} is missing")
        data = self.place.read(name)
        if checksums is not None:
            _compare(name, iter([data]), checksums)
        return data


class StepFolder(Folder):
    """A manager's folder, which also owns a manifest.

    While it is made or removed it is empty for a moment. A second marker, beside it, tells that
    from a checkpoint that has lost its files.
    """

    def __init__(self, parent: Place, name: str) -> None:
        super().__init__(parent / name)
        self._parent, self._name, self._outer_marker = parent, name, name + OUTER_MARKER

    def is_a_managers(self) -> bool:
        """Whether a manager wrote it here. Either of two files says so, as one may be damaged."""
        if self.place.is_link():
            return False
        names = self.place.names()
        if _MARKER in names:
            return True
        with contextlib.suppress(Damage), _parsing(_MANIFEST):
            checksums = json.loads(self._read_small(_CHECKSUMS, names, None))
            step = json.loads(self._read_small(_MANIFEST, names, checksums))["step"]
            return self._name == name_of_step(step)  # Or else the user has renamed it.
        for name, key in ((_CHECKSUMS, _MANIFEST), (_MANIFEST, "format_version")):
            with contextlib.suppress(Damage), _parsing(name):
                if name in names and key in json.loads(self.place.read(name)):
                    return True
        return False

    def _own_files(self) -> list[str]:
        return _own(self.place.names())

    @contextlib.contextmanager
    def _while_empty(self) -> Iterator[None]:
        self._parent.make()
        self._parent.write(self._outer_marker, b"")
        yield
        self._parent.remove(self._outer_marker)


def name_of_step(step: int) -> str:
    return f"step-{step:09d}"


def _own(names: set[str]) -> list[str]:
    return sorted(n for n in names if n in (_INDEX, _CHECKSUMS, _MANIFEST) or _DATA.fullmatch(n))


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise  # The store may answer next time, so this must not count as damage.
    except Exception as error:  # Damage to a pickle can raise anything.
        raise Damage(f"{name!r} cannot be read ({error!r})") from error


def _compare(name: str, blocks: Iterator[bytes], checksums: dict[str, Any]) -> None:
    expected, crc, digest = checksums.get(name), 0, hashlib.sha256()
    for block in blocks:
        if isinstance(expected, int):
            crc = zlib.crc32(block, crc)
        else:
            digest.update(block)
    if expected != (crc if isinstance(expected, int) else digest.hexdigest()):
        raise Damage(f"{name!r} has changed since it was written")
