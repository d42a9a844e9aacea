"""TorchRec's `DMPCollection`, adapted to run on the CPU or on ranks that share a GPU."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.remote_device import _remote_device
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection


class _PlacedOnCpu(DistributedModelParallel):
    def __init__(self, module, env, _device, plan, *args, **kwargs):
        for tables in plan.plan.values():
            for shard in (s for table in tables.values() for s in table.sharding_spec.shards):
                shard.placement = _remote_device(f"rank:{shard.placement.rank()}/cpu")
        super().__init__(module, env, torch.device("cpu"), plan, *args, **kwargs)


class _StockOnCpu(DMPCollection, _PlacedOnCpu):
    """DMPCollection, told that its device is CUDA and then given the CPU."""

    _device = property(lambda _: torch.device("cpu"), lambda *_: None)


def stock_collection(module, *, device, **options):
    """Return a `DMPCollection` over all ranks, which may be on the CPU or share a GPU."""
    options.update(world_size=dist.get_world_size(), global_pg=dist.group.WORLD)
    if device.type == "cpu":
        return _StockOnCpu(module, device=torch.device("cuda"), **options)
    # It places rank r on GPU r % get_local_size().
    with mock.patch("torchrec.distributed.model_parallel.get_local_size", torch.cuda.device_count):
        return DMPCollection(module, device=device, **options)
