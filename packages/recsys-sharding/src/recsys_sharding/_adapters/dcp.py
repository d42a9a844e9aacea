"""The parts of torch.distributed.checkpoint that it does not export."""

import copy
import os
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict

__all__ = ["flatten_state_dict", "open_reader", "open_writer", "shard_like", "unflatten_state_dict"]


def _is_url(path: str | os.PathLike) -> bool:
    return isinstance(path, str) and "://" in path


def open_reader(path: str | os.PathLike) -> Any:
    return FsspecReader(path) if _is_url(path) else dcp.FileSystemReader(path)


def open_writer(path: str | os.PathLike) -> Any:
    return FsspecWriter(path) if _is_url(path) else dcp.FileSystemWriter(path)


def shard_like(weight: ShardedTensor, parameter: Tensor, local: Tensor) -> ShardedTensor:
    """Views of `local`, placed as `weight` is. `parameter` spans the weight's local shards."""
    shards = []
    for shard in weight.local_shards():
        start = shard.tensor.storage_offset() - parameter.storage_offset()
        piece = local.view(-1).narrow(0, start, shard.tensor.numel()).view_as(shard.tensor)
        shards.append(Shard(piece, shard.metadata))
    metadata = copy.deepcopy(weight.metadata())
    metadata.tensor_properties.dtype = local.dtype
    metadata.tensor_properties.requires_grad = False
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=weight._process_group
    )
