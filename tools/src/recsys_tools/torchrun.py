"""Take part in a job whose ranks torchrun has started."""

import contextlib
import os
from collections.abc import Iterator

from recsys_tools.errors import UserError
from recsys_tools.ranks import backend_for, choose_gpu


def started_this_process() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def world_size(ranks: int | None) -> int:
    """The number of ranks that torchrun started, which `--ranks` must not contradict."""
    if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise UserError(f"torchrun has started {started} rank(s) already; leave out --ranks")
    return started


@contextlib.contextmanager
def join(device: str) -> Iterator[tuple[int, int]]:
    """Be in the default process group, on this rank's GPU. Yields the rank and the local rank."""
    import torch.distributed as dist

    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    if device == "cuda":
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        choose_gpu(rank, local_rank, local_ranks, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group(backend_for(device))
    yield rank, local_rank
    # Not after an error: this can wait for the other ranks, which torchrun ends once we exit.
    dist.destroy_process_group()
