"""A folder at a local path or an fsspec URL. Nothing here renames, or takes a name as a pattern."""

import contextlib
import copy
import errno
import logging
import os
import pathlib
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from fsspec import available_protocols, registry
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

logger = logging.getLogger("recsys_sharding")


class Place:
    def __init__(self, path: str | os.PathLike) -> None:
        # Path objects for stores, such as UPath and CloudPath, give their URL only to `str`.
        self.path = str(path) if "://" in str(path) else os.fsdecode(path)
        if "://" in self.path:
            self._files, self._root = url_to_fs(self.path, **getattr(path, "storage_options", {}))
            # s3fs writes a key that starts with a slash, but cannot list it.
            self._root = re.sub("^([^/:]+)/+", r"\1/", self._root)
        else:
            _refuse_a_broken_url(self.path)
            self._files, self._root = LocalFileSystem(), os.path.abspath(self.path)
        self._is_local = isinstance(self._files, LocalFileSystem)

    def __truediv__(self, name: str) -> "Place":
        inner = copy.copy(self)
        inner.path, inner._root = posixpath.join(self.path, name), self._locate(name)
        return inner

    def require_store(self) -> None:
        """Raise if the bucket is missing, or a link on the way leads nowhere."""
        if self._is_local:
            for each in (root := pathlib.Path(self._root), *root.parents):
                if each.is_symlink() and not each.exists():
                    raise FileNotFoundError(errno.ENOENT, f"the link '{each}' leads nowhere")
        elif (bucket := self._root.partition("/")[0]) and not self._files.exists(bucket):
            try:  # `exists` also denies a bucket of which we may see only a part.
                with contextlib.suppress(PermissionError):
                    self._files.ls(bucket)
            except FileNotFoundError:
                message = f"there is no bucket {bucket!r}: correct {self.path!r}, or create it"
                raise FileNotFoundError(errno.ENOENT, message) from None

    def is_link(self) -> bool:
        return self._is_local and os.path.islink(self._root)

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

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:
        """S3 keeps and bills the parts of an upload whose writer died, but lists no such file."""
        if not hasattr(self._files, "call_s3"):
            return
        bucket, prefix, _ = self._files.split_path(self._locate("_"))
        prefix = prefix.removesuffix("_")
        start: dict[str, str] = {}
        try:
            while True:
                page = self._files.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **start
                )
                for each in page.get("Uploads", ()):
                    if is_ours(each["Key"].removeprefix(prefix)):
                        upload = {"Key": each["Key"], "UploadId": each["UploadId"]}
                        self._files.call_s3("abort_multipart_upload", Bucket=bucket, **upload)
                if not page.get("IsTruncated"):
                    return
                start = {key: page[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker")}
        except OSError as error:  # It takes permissions that saving does not.
            logger.warning("Cannot abort the unfinished uploads in %r: %r", self.path, error)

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


def _refuse_a_broken_url(path: str) -> None:
    """pathlib merges slashes, so `hdfs://host/a` and `hdfs:///host/a` cannot be told apart."""
    for before, protocol in re.findall(r"(^|/|::)(\w[\w+-]+):(?=/)", path):
        if not before or protocol in {*available_protocols(), *registry}:
            raise ValueError(
                f"{path!r} is a URL that has lost a slash, as in a pathlib.Path, and would be a "
                f"local folder. Pass the URL as a string, '{protocol}://...'. If a local folder "
                f"'{protocol}:' holds checkpoints, rename it"
            )
