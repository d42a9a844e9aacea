"""TorchRec's managed-collision modules, which map raw ids to a table's rows."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

from recsys_sharding._adapters.sharded_model import modules_of_type

# The buffers of the sorted kind. A shard's last slot, and its last row, stand for unknown ids.
IDS, ROWS, SEGMENTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_output_segments_tensor"
FREE = torch.iinfo(torch.int64).max
_BESIDE_A_TABLE = re.compile(r"(.*)_managed_collision_collection\._managed_collision_modules\.(.*)")


def find_maps(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return modules_of_type(ManagedCollisionModule, module)


def weight_names(path: str) -> list[str]:
    """The names that the table of the map at `path` may have."""
    if match := _BESIDE_A_TABLE.fullmatch(path):
        kinds = "embedding_bags", "embeddings"
        return [f"{match[1]}_embedding_module.{kind}.{match[2]}.weight" for kind in kinds]
    return []


def is_sorted(module: Any) -> bool:
    """Whether any id may have any row. The hashed kind works an id's row out from its size."""
    return isinstance(module, MCHManagedCollisionModule)


def first_row(module: Any) -> int:
    return module._output_global_offset


def usage_buffers(module: Any) -> list[str]:
    """Those by which the eviction policy ranks ids. A larger value keeps an id longer."""
    return [f"_mch_{name}" for name in module._mch_metadata]


def shard_of_each(ids: Tensor, module: Any) -> Tensor:
    """The number of the shard to which TorchRec sends each raw id."""
    shards = module.buckets()
    lengths, _, _, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
        ids.new_tensor([len(ids)]),
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=ids.new_tensor([-(-module.input_size() // shards)]),
        total_num_blocks=ids.new_tensor([shards]),
        my_size=shards,
        keep_orig_idx=True,
    )
    return torch.searchsorted(lengths.cumsum(0), places, right=True)


def forget_history(module: Any) -> None:
    """Drop the ids that wait for the next eviction, and read the step from its buffer again."""
    module._current_iter, module._current_history_buffer_offset = -1, 0
