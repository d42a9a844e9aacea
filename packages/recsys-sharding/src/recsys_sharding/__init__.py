"""2D parallelism, checkpoints and updates for servers, which all move only changed rows."""

from recsys_sharding._adapters.fused_options import fused_params
from recsys_sharding._all_reduce import all_reduce_coalesced
from recsys_sharding._checkpoint.manager import CheckpointManager
from recsys_sharding._checkpoint.save_load import load_checkpoint, save_checkpoint
from recsys_sharding._model_parallel import ModelParallel2D, ReplicaSync
from recsys_sharding._publishing.folders import Update
from recsys_sharding._publishing.publisher import Publisher
from recsys_sharding._publishing.serving import apply_updates
from recsys_sharding._sync.exchange import SyncStats

__all__ = [
    "CheckpointManager",
    "ModelParallel2D",
    "Publisher",
    "ReplicaSync",
    "SyncStats",
    "Update",
    "all_reduce_coalesced",
    "apply_updates",
    "fused_params",
    "load_checkpoint",
    "save_checkpoint",
]
