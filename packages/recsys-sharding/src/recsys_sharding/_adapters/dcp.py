"""The parts of torch.distributed.checkpoint that it does not export."""

import copy

from torch import Size, Tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo as Extent
from torch.distributed.checkpoint.utils import _create_file_view as file_view
from torch.distributed.checkpoint.utils import find_tensor_shard

__all__ = ["Extent", "file_view", "flatten_state_dict", "set_element", "unflatten_state_dict"]


def local_shards(tensor: Tensor) -> list[tuple[Size, Tensor]]:
    """This rank's parts of a plain, sharded or distributed tensor, each with its offsets."""
    items = create_default_local_save_plan({"": tensor}, is_coordinator=False).items
    return [
        (Size(i.index.offset or ()), find_tensor_shard(tensor, i.index).detach()) for i in items
    ]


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
