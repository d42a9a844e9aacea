"""JSON files that carry a version, are replaced in one step, and show if they have changed."""

import json
import zlib
from typing import Any

from recsys_tools.locations import Location, replacing

SEAL = "content_checksum"


def write_json(path: Location, version: int, content: dict[str, Any], sealed: bool = True) -> None:
    content = {"format_version": version} | content
    if sealed:
        content[SEAL] = checksum(content)
    with replacing(path) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())


def unsealed(saved: dict[str, Any]) -> dict[str, Any]:
    """What was written, if it is as it was written. Layout and the order of keys may differ."""
    content = {key: value for key, value in saved.items() if key != SEAL}
    if saved.get(SEAL) != checksum(content):
        raise ValueError("it has changed since it was written")
    return content


def checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
