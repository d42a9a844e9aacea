"""Makes the ShardedTensors of a 2D model's state dicts serve code that was written for 1D."""

import inspect
from typing import Any

import torch.distributed as dist
from torchrec.distributed.types import ShardedTensor

from recsys_sharding._adapters.sharded_model import sharded_modules


def bind_state_to_the_world(model: Any, is_first_replica: bool) -> None:
    """Put the state dicts' ShardedTensors in the default group, as they are under 1D sharding.

    Their shards name global ranks, so `gather`, pickling and deep copies fail in any other group.
    """
    tensors = []
    for _, sharded in sharded_modules(model.module):
        if tables := getattr(sharded, "_model_parallel_name_to_sharded_tensor", None):
            tensors += tables.values()
            sharded._register_load_state_dict_pre_hook(_require_own_shards, with_module=True)
    tensors += [tensor for state in model._optim.state.values() for tensor in state.values()]
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            tensor._process_group = dist.group.WORLD
            if not is_first_replica:
                tensor.local_shards = _SpareShards(tensor)


class _SpareShards:
    """`local_shards` on a replica other than the first.

    TorchRec's `state_dict_to_device` builds a new tensor from every rank's shards, which must not
    overlap. It reads them as loading does, so only the caller's name can tell the two apart.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __call__(self) -> list[Any]:
        frame: Any = inspect.currentframe()
        caller = frame.f_back
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        if (package, caller.f_code.co_name) != ("torchrec", "state_dict_to_device"):
            return ShardedTensor.local_shards(self._tensor)
        if dist.get_world_size(caller.f_locals["pg"]) != dist.get_world_size():
            raise ValueError("for a 2D state dict, give state_dict_to_device a group of all ranks")
        return []


def _require_own_shards(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """By now TorchRec has made an empty tensor of each table that has no shard here, and would
    leave this rank's as it is without a word."""
    for name, weight in module.named_parameters():
        given = state.get(prefix + name)
        if given is not None and given.numel() == 0 < weight.numel():
            raise ValueError(
                f"the state dict has no shard of {name!r} for this rank. state_dict_to_device "
                "keeps one replica's shards; to keep all, call .to(device) on each value"
            )
