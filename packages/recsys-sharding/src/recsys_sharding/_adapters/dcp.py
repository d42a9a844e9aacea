"""The private parts of torch.distributed.checkpoint (DCP) and `ShardedTensor` that we use."""

import copy
import io
from typing import IO, cast

from torch import Size, Tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

# A block's file, offset and length. DCP's own reader expects this class in a checkpoint's index.
from torch.distributed.checkpoint.filesystem import _StorageInfo as Extent
from torch.distributed.checkpoint.utils import _create_file_view, find_tensor_shard

__all__ = ["Extent", "flatten_state_dict", "set_element", "unflatten_state_dict"]


def file_view(file: IO[bytes], extent: Extent) -> IO[bytes]:
    """Return the part of `file` that `extent` describes, as a file, without reading it."""
    return cast(IO[bytes], _create_file_view(cast(io.IOBase, file), extent.offset, extent.length))


def local_shards(tensor: Tensor) -> list[tuple[Size, Tensor]]:
    """Return `(offsets, shard)` for each local shard of a plain, sharded or distributed tensor."""
    items = create_default_local_save_plan({"": tensor}, is_coordinator=False).items
    return [
        (Size(item.index.offset or ()), find_tensor_shard(tensor, item.index).detach())
        for item in items
    ]


def shard_like(weight: ShardedTensor, parameter: Tensor, local: Tensor) -> ShardedTensor:
    """Return views of `local` as a tensor that is sharded like `weight`.

    Args:
        weight: a table, from the model's state dict.
        parameter: its parameter on this rank, which spans the local shards of `weight`.
        local: a tensor of the parameter's shape, such as its optimizer state.
    """
    shards = []
    for shard in weight.local_shards():
        start = shard.tensor.storage_offset() - parameter.storage_offset()
        view = local.view(-1).narrow(0, start, shard.tensor.numel()).view_as(shard.tensor)
        shards.append(Shard(view, shard.metadata))
    metadata = copy.deepcopy(weight.metadata())
    metadata.tensor_properties.dtype = local.dtype
    metadata.tensor_properties.requires_grad = False
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=weight._process_group
    )
