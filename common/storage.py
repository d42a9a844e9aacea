"""What the packages need of local disks and object stores that fsspec does not provide."""

import contextlib
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def has_bucket(store: "AbstractFileSystem", key: str) -> bool:
    """Return whether the bucket that `key` starts with exists. Raise if the store fails.

    `exists` alone is also False when the store fails, or when we may access only some prefixes.
    """
    if not store.exists(bucket := re.sub(r"(?<=[^/])/.*", "", key)):
        try:
            with contextlib.suppress(PermissionError):
                store.ls(bucket)
        except FileNotFoundError:
            return False
    return True


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make the creations, renames and deletions in a local folder survive a power cut."""
    # Some file systems cannot sync a folder, and we may lack the permission to open it.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
