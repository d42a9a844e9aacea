"""Times incremental saves and updates, with a hundredth of each table's rows changed for each."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.keyed import KeyedOptimizer

from recsys_sharding import CheckpointManager, Publisher
from recsys_tools.bench.common.timing import milliseconds, my_device, require_on_every_rank

_ROWS_PER_CHANGED_ROW, _NUMBER_BYTES = 100, 8


def measure_changed_rows(
    model: DistributedModelParallel, optimizer: KeyedOptimizer, folder: Path, updates: int
) -> dict[str, list[float]]:
    """Return this rank's figures for the longest chain of checkpoints, and for some updates."""
    figures, generator = defaultdict(list), torch.Generator(my_device()).manual_seed(0)
    manager = CheckpointManager(model, folder, optimizer=optimizer, keep=None, incremental=True)
    manager.save(0)
    dense = [v for v in model.state_dict().values() if not isinstance(v, ShardedTensor)]
    dense_bytes = 2 * sum(weight.nbytes for weight in dense)  # Adagrad's state is as large.
    for step in itertools.count(1):
        last = fingerprint(model)
        needed = _change_rows(model, optimizer, generator) + dense_bytes
        time = milliseconds(functools.partial(manager.save, step))
        if not (files := folder / f"step-{step:09d}").joinpath(".incremental").exists():
            break
        figures["incremental_ms"].append(time)
        figures["incremental_bytes"].append(sum(file.stat().st_size for file in files.iterdir()))
        figures["needed_bytes"].append(needed)
    figures["chain_saves"].append(step - 1)
    dist.barrier()
    if dist.get_rank() == 0:
        files.rename(folder / "the next full one")
    manager.restore()  # The full checkpoint's restore also finds its files in the page cache.
    figures["chain_restore_ms"].append(milliseconds(manager.restore))
    require_on_every_rank(fingerprint(model) == last, "the incremental checkpoint")

    publisher = Publisher(model, folder)
    figures["first_update_ms"].append(milliseconds(publisher.publish))
    for _ in range(updates):
        _change_rows(model, optimizer, generator)
        figures["update_ms"].append(milliseconds(publisher.publish))
    return figures


def _change_rows(
    model: DistributedModelParallel, optimizer: KeyedOptimizer, generator: torch.Generator
) -> int:
    """Change all dense state, and random rows with their state. Return those rows' bytes."""
    states, nbytes = (
        optimizer.state_dict()["state"] | model.fused_optimizer.state_dict()["state"],
        0,
    )
    for name, value in model.state_dict().items():
        if not isinstance(value, ShardedTensor):
            for array in (value, *states[name].values()):
                array.add_(0.01)
        elif arrays := [*_local_parts([value, *states[name].values()])]:
            rows = torch.randperm(len(arrays[0]), generator=generator, device=generator.device)
            rows = rows[: len(rows) // _ROWS_PER_CHANGED_ROW]
            for array in arrays:
                array.data[rows] += 0.01
            nbytes += len(rows) * (sum(array[0].nbytes for array in arrays) + _NUMBER_BYTES)
    dist.all_reduce(total := torch.tensor(nbytes, device=generator.device))
    return int(total)


def fingerprint(model: torch.nn.Module) -> list[int]:
    parts = _local_parts(list(model.state_dict().values()))
    return [int(part.detach().view(torch.int32).sum(dtype=torch.int32)) for part in parts]


def _local_parts(values: list[Tensor]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, ShardedTensor):
            yield from (shard.tensor for shard in value.local_shards())
        else:
            yield value
