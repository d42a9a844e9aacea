"""The internals of TorchRec's managed-collision modules, which map raw ids to a table's rows."""

import re

import torch
from torch import Tensor
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

# The buffers of a sorted id map. Slot i maps the raw id IDS[i] to the row ROWS[i]. A shard's last
# slot and last row stand for unknown ids. SEGMENTS lists the shards' boundaries, and then -1.
IDS, ROWS, SEGMENTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_output_segments_tensor"
FREE_SLOT = torch.iinfo(torch.int64).max  # In IDS.
_ID_MAP_PATH = re.compile(r"(.*)_managed_collision_collection\._managed_collision_modules\.(.*)")


def weight_names(path: str) -> list[str]:
    """Return the names that the table of the id map at `path` may have in the state dict."""
    if match := _ID_MAP_PATH.fullmatch(path):
        kinds = "embedding_bags", "embeddings"
        return [f"{match[1]}_embedding_module.{kind}.{match[2]}.weight" for kind in kinds]
    return []


def is_sorted(id_map: ManagedCollisionModule) -> bool:
    """Return whether any id may have any row. A hashed map derives the row from its own size."""
    return isinstance(id_map, MCHManagedCollisionModule)


def first_row(id_map: MCHManagedCollisionModule) -> int:
    """Return the table row at which this rank's shard starts."""
    return id_map._output_global_offset


def usage_buffers(id_map: MCHManagedCollisionModule) -> list[str]:
    """Return the names of the eviction policy's buffers. A larger value keeps an id longer."""
    return [f"_mch_{name}" for name in id_map._mch_metadata]


def shard_of(ids: Tensor, id_map: MCHManagedCollisionModule) -> Tensor:
    """Return the index of the shard to which TorchRec's input dist sends each raw id."""
    shards = id_map.buckets()
    lengths, _, _, _, positions = torch.ops.fbgemm.block_bucketize_sparse_features(
        ids.new_tensor([len(ids)]),
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=ids.new_tensor([-(-id_map.input_size() // shards)]),
        total_num_blocks=ids.new_tensor([shards]),
        my_size=shards,
        keep_orig_idx=True,
    )
    return torch.searchsorted(lengths.cumsum(0), positions, right=True)


def reset_history(id_map: MCHManagedCollisionModule) -> None:
    """Drop the ids seen since the last eviction, and make it reread its step from its buffer."""
    id_map._current_iter, id_map._current_history_buffer_offset = -1, 0
