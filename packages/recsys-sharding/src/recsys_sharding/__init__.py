"""2D parallelism for TorchRec with a sync that moves only changed rows, and checkpoints."""

from recsys_sharding._adapters.fused_options import fused_params
from recsys_sharding._all_reduce import all_reduce_coalesced
from recsys_sharding._checkpoint.manager import CheckpointManager
from recsys_sharding._checkpoint.save_load import load_checkpoint, save_checkpoint
from recsys_sharding._model_parallel import ModelParallel2D, ReplicaSync
from recsys_sharding._sync.exchange import SyncStats

__all__ = [
    "CheckpointManager",
    "ModelParallel2D",
    "ReplicaSync",
    "SyncStats",
    "all_reduce_coalesced",
    "fused_params",
    "load_checkpoint",
    "save_checkpoint",
]
