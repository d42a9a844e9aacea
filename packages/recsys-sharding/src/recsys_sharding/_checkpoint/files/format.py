"""A checkpoint's keys and index, including those that older releases wrote.

A checkpoint is a nested state dict, which DCP flattens to dotted keys. Its top-level keys are
called sections here. The index, DCP's `Metadata`, gives each key's shape and blocks, and where each
block lies in the files. docs/checkpoints.md describes every key.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from recsys_sharding._adapters.dcp import Extent, unflatten_state_dict

# Increase it only when an older release would misread a key that it knows. Older releases ignore
# new keys and older checkpoints lack them, so every new key needs a meaning for when it is absent.
FORMAT = 1
HEADER = "recsys_sharding"  # The section that holds a `Header`.

StateDict = dict[str, Any]  # Modules, optimizers and the user's objects may store any value.
Value = TypeVar("Value")


class Header(TypedDict, total=False):
    """What a checkpoint stores beside the state dicts. Older ones lack some of the keys."""

    format: int
    checksums: str  # The name of the hash. If this is set, the checksum file must exist.
    steps: dict[str, int]  # The fused optimizer's step count, by table.
    forwards: dict[str, int]  # The step count of the embedding statistics, by table.
    rates: str  # JSON: the fused optimizer's options and learning rate, by table.
    optimizer: str  # The class names of the dense optimizers.
    groups: str  # JSON: the dense optimizers' parameter groups.


def tensor_entry(index: Metadata, key: str) -> TensorStorageMetadata:
    """Return the shape, dtype and blocks of a saved tensor. Raise if `key` has another value."""
    entry = index.state_dict_metadata[key]
    if not isinstance(entry, TensorStorageMetadata):
        raise ValueError(f"{key!r} is not a tensor in the checkpoint")
    return entry


def section_keys(index: Metadata, section: str) -> list[str]:
    """Return the flat keys of everything that was saved in a section."""
    return [key for key, path in (index.planner_data or {}).items() if path[0] == section]


def section_template(index: Metadata, section: str) -> StateDict:
    """Return a section, nested as it was saved, with meta tensors and None for other values."""
    values = dict.fromkeys(section_keys(index, section))
    for key in values:
        if isinstance(saved := index.state_dict_metadata[key], TensorStorageMetadata):
            values[key] = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta")
    return unflatten_state_dict(values, index.planner_data).get(section, {})


# Canonical names, which are the same whether or not a module is compiled.

_ORIG_MOD = re.compile(r"\._orig_mod\b|\b_orig_mod\b\.?")


def canonical(name: str) -> str:
    """Return `name` without the `_orig_mod` that `torch.compile` adds to it."""
    return _ORIG_MOD.sub("", name)


def canonical_keys(values: Mapping[str, Value]) -> dict[str, Value]:
    """Return the same values under canonical names."""
    return {canonical(name): value for name, value in values.items()}


def canonical_index(index: Metadata) -> Metadata:
    """Return the index with canonical keys. Older releases and DCP itself save `_orig_mod`."""
    if not any(map(_ORIG_MOD.search, index.state_dict_metadata)):
        return index
    paths = {
        canonical(key): tuple(canonical(part) if isinstance(part, str) else part for part in path)
        for key, path in (index.planner_data or {}).items()
    }
    extents = {
        dataclasses.replace(block, fqn=canonical(block.fqn)): extent
        for block, extent in index.storage_data.items()
    }
    return Metadata(canonical_keys(index.state_dict_metadata), paths, extents)


# Manifest version 1, which `recsys train` 0.1.0 wrote. The manifest holds the index as JSON, there
# is no header, and the fused and the dense optimizer share one section.

HEADER_OF_MANIFEST_1: Header = {"format": 1, "optimizer": "KeyedOptimizerWrapper"}


def index_of_manifest_1(tensors: Mapping[str, Any]) -> Metadata:
    """Convert the manifest's "tensors", which are all float32, to an index with today's keys."""
    index = Metadata({}, planner_data={}, storage_data={})
    properties = TensorProperties(torch.float32)
    for old_key, entry in tensors.items():
        path = _current_path(old_key)
        key, chunks = ".".join(path), []
        for piece in entry["pieces"]:
            offsets, sizes = torch.Size(piece["offsets"]), torch.Size(piece["sizes"])
            chunks.append(ChunkStorageMetadata(offsets, sizes))
            extent = Extent(piece["file"], piece["start"], piece["length"])
            index.storage_data[MetadataIndex(key, offsets)] = extent
        size = torch.Size(entry["size"])
        index.state_dict_metadata[key] = TensorStorageMetadata(properties, size, chunks)
        index.planner_data[key] = path
    return index


def _current_path(old_key: str) -> tuple[str, ...]:
    if old_key.startswith("model."):
        return "model", old_key.removeprefix("model.")
    key = old_key.removeprefix("optimizer.state.")
    if key.endswith(".momentum1"):
        parameter, table, state = key.rsplit(".", 2)
        return "fused_optimizer", "state", parameter, f"{table}.{state}"
    return "optimizer", *key.rsplit(".", 1)
