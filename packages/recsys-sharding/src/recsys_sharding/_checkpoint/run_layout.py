"""The checkpoints of `recsys train` 0.1.0: a JSON index, CRC-32s, and one optimizer key."""

from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from recsys_sharding._adapters.dcp import Extent

RUN_HEADER = {"format": 1, "optimizer": "KeyedOptimizerWrapper"}


def run_index(tensors: dict[str, Any]) -> Metadata:
    """Under today's keys. All its tensors are float32."""
    index = Metadata({}, planner_data={}, storage_data={})
    properties = TensorProperties(torch.float32)
    for stored_key, entry in tensors.items():
        path = _path_of(stored_key)
        key, chunks = ".".join(path), []
        for piece in entry["pieces"]:
            chunks.append(
                ChunkStorageMetadata(*map(torch.Size, (piece["offsets"], piece["sizes"])))
            )
            extent = Extent(piece["file"], piece["start"], piece["length"])
            index.storage_data[MetadataIndex(key, piece["offsets"])] = extent
        size = torch.Size(entry["size"])
        index.state_dict_metadata[key] = TensorStorageMetadata(properties, size, chunks)
        index.planner_data[key] = path
    return index


def _path_of(key: str) -> tuple[str, ...]:
    if key.startswith("model."):
        return "model", key.removeprefix("model.")
    key = key.removeprefix("optimizer.state.")
    if key.endswith(".momentum1"):
        parameter, table, state = key.rsplit(".", 2)
        return "fused_optimizer", "state", parameter, f"{table}.{state}"
    return "optimizer", *key.rsplit(".", 1)
