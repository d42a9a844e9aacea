"""Where the command keeps files: at a local path, or at an fsspec URL such as s3://bucket/run."""

import contextlib
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from recsys_tools._common.storage import has_bucket, sync_folder
from recsys_tools.errors import UserError, describe

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# It also matches `s3:/bucket`, which is what `pathlib` makes of a URL, so that we can refuse that.
_URL = re.compile(r"(^|/)[A-Za-z][\w+.:-]+:(/|$)")


@dataclass(frozen=True)
class Url:
    """A file or folder in an object store, with the methods of `Path` that the command uses.

    It is not `os.PathLike`, so nothing mistakes it for a local path. Every error is an `OSError`.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parents(self) -> list["Url"]:
        """The folders that contain it, from the nearest up to the bucket."""
        return [Url(self.text.rsplit("/", n)[0]) for n in range(1, self.text.count("/") - 1)]

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def read_bytes(self) -> bytes:
        with self.store() as (store, key):
            return store.cat_file(key)

    def write_bytes(self, data: bytes) -> None:
        with self.store() as (store, key):
            store.pipe_file(key, data)

    def unlink(self) -> None:
        with self.store() as (store, key):
            store.rm_file(key)

    @contextlib.contextmanager
    def store(self) -> Iterator[tuple["AbstractFileSystem", str]]:
        """Yield fsspec's file system and this path's key in it. Errors become `OSError`s."""
        from fsspec.core import url_to_fs

        try:
            store, key = url_to_fs(self.text)
            store.invalidate_cache()  # Other processes write here too.
            yield store, key
        except OSError:
            raise
        except Exception as error:  # Each driver has exceptions of its own.
            raise OSError(describe(error)) from error

    def _kind(self) -> str | None:
        """Return "file", "directory" or None.

        fsspec's own `exists` and `isdir` return False if the store fails, where this raises.
        """
        with contextlib.suppress(FileNotFoundError), self.store() as (store, key):
            return store.info(key)["type"]
        return None


Location = Path | Url


def locate(name: str | Path) -> Location:
    """Return the path or URL that the user gave.

    Raises:
        UserError: if it is empty or a malformed URL, or the store's driver or bucket is missing.
    """
    if not (text := str(name)):
        raise UserError("a path is empty; the current folder is '.'")
    if not _URL.search(text):
        return Path(text)
    if "::" in text or not re.match(r"[^:/]+://.", text):
        raise UserError(
            f"{text}: write a URL as s3://bucket/folder. Rename a local folder that ends in a colon"
        )
    from fsspec.implementations.local import LocalFileSystem
    from fsspec.implementations.memory import MemoryFileSystem

    # A doubled slash, as from "$PREFIX/run", counts as one, as it does in a local path.
    url = Url(re.sub(r"(?<=[^:/])//+", "/", text).rstrip("/"))
    try:
        with url.store() as (store, key):
            if isinstance(store, LocalFileSystem):
                return Path(key)
            if isinstance(store, MemoryFileSystem):
                raise OSError("it would be lost when the command ends")
            if has_bucket(store, key):
                return url
    except OSError as error:
        raise UserError(f"{url} cannot be used: {describe(error)}") from None
    raise UserError(f"{url}: no such bucket; check its name, or create it first")


def require_local(name: str | Path | None, option: str) -> None:
    """Raise a `UserError` if the value `name` of a command-line `option` is a URL."""
    if name is not None and _URL.search(str(name)):
        raise UserError(f"{option} takes a local path, not a URL: {name}")


def absolute(location: Location) -> str:
    """Return `location` as text that does not depend on the working directory."""
    return os.path.abspath(location) if isinstance(location, Path) else str(location)


@contextlib.contextmanager
def replacing(location: Location) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `location`, unless the block raises."""
    if isinstance(location, Url):
        with tempfile.TemporaryFile() as file:
            yield file
            file.flush()
            with location.store() as (store, key):
                store.put_file(f"/proc/self/fd/{file.fileno()}", key)
        return
    partial = location.with_name(f".{location.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
        with open(partial, "rb") as written:  # The caller may have closed `file`.
            os.fsync(written.fileno())
        partial.replace(location)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(location.parent)
