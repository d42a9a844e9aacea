"""2D parallelism for TorchRec whose replica sync moves only the rows that changed."""

from recsys_sharding._all_reduce import all_reduce_coalesced
from recsys_sharding._checkpoint import load_checkpoint, save_checkpoint
from recsys_sharding._exchange import SyncStats
from recsys_sharding._fused_params import fused_params
from recsys_sharding._model_parallel import ModelParallel2D
from recsys_sharding._replica_sync import ReplicaSync

__all__ = [
    "ModelParallel2D",
    "ReplicaSync",
    "SyncStats",
    "all_reduce_coalesced",
    "fused_params",
    "load_checkpoint",
    "save_checkpoint",
]
