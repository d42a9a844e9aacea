"""A folder at a local path or an fsspec URL. Nothing here renames, or takes a name as a pattern."""

import contextlib
import copy
import os
import posixpath
from collections.abc import Iterator
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


class Place:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = os.fsdecode(path)
        if isinstance(path, str) and "://" in path:
            self._files, self._root = url_to_fs(path)
        else:
            self._files, self._root = LocalFileSystem(), os.path.abspath(self.path)
        self._is_local = isinstance(self._files, LocalFileSystem)

    def __truediv__(self, name: str) -> "Place":
        inner = copy.copy(self)
        inner.path, inner._root = posixpath.join(self.path, name), self._locate(name)
        return inner

    def names(self) -> set[str]:
        self._files.invalidate_cache()  # Other ranks write here too.
        try:
            paths = self._files.ls(self._root, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {posixpath.basename(path.rstrip("/")) for path in paths}

    def open(self, name: str) -> Any:
        return self._files.open(self._locate(name), "rb")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Any]:
        """The file outlasts a power cut once the block has ended."""
        with self._files.open(self._locate(name), "wb") as file:
            yield file
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())
        self._sync(self._root)

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        self._files.rm_file(self._locate(name))
        self._sync(self._root)

    def make(self) -> None:
        self._files.makedirs(self._root, exist_ok=True)
        self._sync(posixpath.dirname(self._root))

    def remove_if_empty(self) -> None:
        if not self.names():
            with contextlib.suppress(OSError):  # On an object store it is gone already.
                self._files.rmdir(self._root)

    def _locate(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def _sync(self, folder: str) -> None:
        if self._is_local:
            # Some file systems cannot sync a folder, and a parent may be closed to us.
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
