"""Names without the `_orig_mod` that `torch.compile` adds, so that compiling changes no key."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

from torch.distributed.checkpoint.metadata import Metadata

Value = TypeVar("Value")
_ADDED = re.compile(r"\._orig_mod\b|\b_orig_mod\b\.?")


def plain(name: str) -> str:
    return _ADDED.sub("", name)


def plain_keys(values: Mapping[str, Value]) -> dict[str, Value]:
    return {plain(name): value for name, value in values.items()}


def plain_index(index: Metadata) -> Metadata:
    """For a checkpoint that was saved with those names."""
    if not any(map(_ADDED.search, index.state_dict_metadata)):
        return index
    paths = {
        plain(key): tuple(plain(part) if isinstance(part, str) else part for part in path)
        for key, path in (index.planner_data or {}).items()
    }
    extents = {
        dataclasses.replace(at, fqn=plain(at.fqn)): extent
        for at, extent in index.storage_data.items()
    }
    return Metadata(plain_keys(index.state_dict_metadata), paths, extents)
