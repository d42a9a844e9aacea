"""How TorchRec is told where ranks and shards are."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.remote_device import _remote_device
from torchrec.distributed import comm
from torchrec.distributed.types import ShardingEnv2D


def environment_2d(model: Any) -> Any:
    """The model's ShardingEnv2D, or None if it is not sharded in two dimensions."""
    env = getattr(model, "_env", None)
    return env if isinstance(env, ShardingEnv2D) else None


def make_environment(mesh: DeviceMesh, node_group_size: int, inter_host: bool) -> Any:
    env = ShardingEnv2D(
        sharding_pg=mesh.get_group("shard"),
        replica_pg=mesh.get_group("replicate"),
        global_pg=dist.group.WORLD,
        device_mesh=mesh,
        node_group_size=node_group_size,
        use_inter_host_allreduce=inter_host,
    )
    # State dicts then hold ShardedTensors, as those of DistributedModelParallel do.
    env.output_dtensor = False
    # TorchRec keeps the first model's per-host groups, which are wrong under another layout.
    comm._INTRA_PG_2D = comm._CROSS_PG_2D = None
    return env


def placement(rank: int, device: str) -> Any:
    return _remote_device(f"rank:{rank}/{device}")
