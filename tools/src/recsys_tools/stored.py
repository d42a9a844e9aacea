"""JSON files with a format version and a checksum, which are replaced atomically."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from recsys_tools.locations import Location, replacing

CHECKSUM_KEY = "content_checksum"


def write_json(
    path: Location, version: int, content: Mapping[str, object], with_checksum: bool = True
) -> None:
    """Write `content` to `path`, with `version` as its "format_version".

    With `with_checksum`, `verified` can tell later whether the file was changed.
    """
    content = {"format_version": version, **content}
    if with_checksum:
        content[CHECKSUM_KEY] = checksum(content)
    with replacing(path) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())


def verified(saved: Mapping[str, object]) -> dict[str, Any]:
    """Return parsed JSON without its checksum. Raise `ValueError` if the checksum is wrong."""
    content = {key: value for key, value in saved.items() if key != CHECKSUM_KEY}
    if saved.get(CHECKSUM_KEY) != checksum(content):
        raise ValueError("it has changed since it was written")
    return content


def checksum(content: Mapping[str, object]) -> int:
    """Return a CRC-32 of `content` that ignores white space and the order of keys."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
