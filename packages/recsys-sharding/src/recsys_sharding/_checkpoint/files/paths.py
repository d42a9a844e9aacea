"""`CheckpointPath`: the file operations that checkpoints need, on a disk or an object store."""

import contextlib
import copy
import errno
import logging
import os
import pathlib
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from fsspec import available_protocols, registry
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from recsys_sharding._common.storage import has_bucket, sync_folder

logger = logging.getLogger("recsys_sharding")


class CheckpointPath:
    """A folder at a local path or an fsspec URL. A `name` is a file's path relative to it.

    On a local disk, each change is synced before its method returns. No method treats a name as a
    glob pattern, or renames a file on an object store, which cannot do that atomically.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        # Path objects for stores, such as UPath and CloudPath, give their URL only to `str`.
        self._text = str(path) if "://" in str(path) else os.fsdecode(path)
        if "://" in self._text:
            self._store, self._root = url_to_fs(self._text, **getattr(path, "storage_options", {}))
            # Merge the slashes after the bucket: s3fs can write such a key, but not list it.
            self._root = re.sub("^([^/:]+)/+", r"\1/", self._root)
        else:
            _refuse_a_broken_url(self._text)
            self._store, self._root = LocalFileSystem(), os.path.abspath(self._text)
        self._is_local = isinstance(self._store, LocalFileSystem)

    def __str__(self) -> str:
        """Return the path as the user gave it."""
        return self._text

    def __repr__(self) -> str:
        return repr(self._text)

    def __truediv__(self, name: str) -> "CheckpointPath":
        child = copy.copy(self)
        child._text, child._root = posixpath.join(self._text, name), self.locate(name)
        return child

    def require_reachable(self) -> None:
        """Raise `FileNotFoundError` if the bucket is missing, or the path has a broken link.

        Either would otherwise look like an empty folder, and training would start from scratch.
        """
        if self._is_local:
            for folder in (root := pathlib.Path(self._root), *root.parents):
                if folder.is_symlink() and not folder.exists():
                    raise FileNotFoundError(errno.ENOENT, f"the link '{folder}' leads nowhere")
        elif (bucket := self._root.partition("/")[0]) and not has_bucket(self._store, bucket):
            message = f"there is no bucket {bucket!r}: correct {self!r}, or create it"
            raise FileNotFoundError(errno.ENOENT, message)

    def is_link(self) -> bool:
        return self._is_local and os.path.islink(self._root)

    def names(self) -> set[str]:
        """Return the names of the files and folders in it. A missing folder has none."""
        return {posixpath.basename(path.rstrip("/")) for path in self._list(detail=False)}

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each of its files, by name."""
        return {posixpath.basename(info["name"]): info["size"] for info in self._list(detail=True)}

    def _list(self, detail: bool) -> list[Any]:
        self._store.invalidate_cache()  # Other ranks write here too.
        try:
            return self._store.ls(self._root, detail=detail)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading."""
        return self._store.open(self.locate(name), "rb")

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._store.cat_file(self.locate(name), start=start, end=end)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Open a file for writing. Once the block has ended, the file survives a power cut."""
        with self._store.open(self.locate(name), "wb") as file:
            yield file
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())
        self._sync(self._root)

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def write_atomically(self, name: str, data: bytes) -> None:
        """Write a file that no reader can see in part. On an object store, every file is so."""
        self.write(first := f".{name}" if self._is_local else name, data)
        if first != name:
            os.replace(self.locate(first), self.locate(name))
            self._sync(self._root)

    def remove(self, name: str) -> None:
        self._store.rm_file(self.locate(name))
        self._sync(self._root)

    def mkdir(self) -> None:
        """Create the folder and its parents, unless they exist."""
        self._store.makedirs(self._root, exist_ok=True)
        self._sync(posixpath.dirname(self._root))

    def remove_if_empty(self) -> None:
        if not self.names():
            with contextlib.suppress(OSError):  # On an object store it is gone already.
                self._store.rmdir(self._root)

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:
        """On S3, abort the unfinished multipart uploads whose file names `is_ours` accepts.

        S3 keeps and bills the parts of an upload whose writer died, but lists no file for them.
        """
        if not hasattr(self._store, "call_s3"):
            return
        # `split_path` would drop the slash at the end of the folder's own key.
        bucket, prefix, _ = self._store.split_path(self.locate("_"))
        prefix = prefix.removesuffix("_")
        page_start: dict[str, str] = {}
        try:
            while True:
                page = self._store.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page_start
                )
                for upload in page.get("Uploads", ()):
                    if is_ours(upload["Key"].removeprefix(prefix)):
                        identity = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                        self._store.call_s3("abort_multipart_upload", Bucket=bucket, **identity)
                if not page.get("IsTruncated"):
                    return
                page_start = {key: page[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker")}
        except OSError as error:  # This needs permissions that saving does not.
            logger.warning("Cannot abort the unfinished uploads in %r: %r", self, error)

    def locate(self, name: str) -> str:
        """Return the store's own path for a file."""
        if not name.startswith("../"):
            return posixpath.join(self._root, name)
        # The folders beside a link's target, and not those beside the link.
        root = os.path.realpath(self._root) if self._is_local else self._root.rstrip("/")
        return posixpath.join(posixpath.dirname(root), name.removeprefix("../"))

    def _sync(self, folder: str) -> None:
        if self._is_local:
            sync_folder(folder)


def _refuse_a_broken_url(path: str) -> None:
    """Raise for a URL whose slashes pathlib has merged, such as `s3:/bucket`.

    It cannot be repaired, since `hdfs://host/a` and `hdfs:///host/a` both become `hdfs:/host/a`.
    """
    for before, protocol in re.findall(r"(^|/|::)(\w[\w+-]+):(?=/)", path):
        if not before or protocol in {*available_protocols(), *registry}:
            raise ValueError(
                f"{path!r} is a URL that has lost a slash, as in a pathlib.Path, and would be a "
                f"local folder. Pass the URL as a string, '{protocol}://...'. If a local folder "
                f"'{protocol}:' holds checkpoints, rename it"
            )
