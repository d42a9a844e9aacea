"""JSON files that carry a version, are replaced in one step, and show if they have changed."""

import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

SEAL = "content_checksum"


def write_json(path: Path, version: int, content: dict[str, Any], sealed: bool = True) -> None:
    content = {"format_version": version} | content
    if sealed:
        content[SEAL] = _checksum(content)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(json.dumps(content, indent=1) + "\n")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def unsealed(saved: dict[str, Any]) -> dict[str, Any]:
    """What was written, if it is as it was written. Layout and the order of keys may differ."""
    content = {key: value for key, value in saved.items() if key != SEAL}
    if saved.get(SEAL) != _checksum(content):
        raise ValueError("it has changed since it was written")
    return content


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
