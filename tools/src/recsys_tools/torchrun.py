"""Take part in a job whose ranks torchrun has started."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from recsys_tools.errors import UserError
from recsys_tools.ranks import backend_for, choose_gpu

_SECONDS_BETWEEN_POLLS = 0.1


def started_this_process() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def world_size(ranks: int | None) -> int:
    """The number of ranks that torchrun started, which `--ranks` must not contradict."""
    if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise UserError(f"torchrun has started {started} rank(s) already; leave out --ranks")
    return started


@contextlib.contextmanager
def join(device: str) -> Iterator[tuple[int, int, Any]]:
    """Be in the default process group, on this rank's GPU.

    Yields the rank, the local rank, and a store that lasts while torchrun restarts the ranks.
    """
    import torch.distributed as dist

    store, rank, ranks = next(dist.rendezvous("env://"))
    store, local_rank = dist.PrefixStore("recsys", store), int(os.environ["LOCAL_RANK"])
    if device == "cuda":
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        choose_gpu(rank, local_rank, local_ranks, ranks)
    # The keys of an earlier attempt are still there, with the addresses of ranks that are dead.
    fresh = dist.PrefixStore(f"attempt {_agree_on_attempt(store, ranks)}", store)
    dist.init_process_group(backend_for(device), store=fresh, rank=rank, world_size=ranks)
    yield rank, local_rank, store
    # Not after an error: this can wait for the other ranks, which torchrun ends once we exit.
    dist.destroy_process_group()


def _agree_on_attempt(store: Any, ranks: int) -> int:
    """A number that all living ranks get, and that no earlier ranks had.

    TORCHELASTIC_RESTART_COUNT will not do: each host counts its own failures, and none counts a
    restart for a host that joins. So the number is that of all arrivals so far. Each waiting rank
    confirms it whenever it grows, and a rank that died while it waited confirms no more.
    """
    deadline = time.monotonic() + store.timeout.total_seconds()
    attempt, is_new = store.add("arrivals", 1), True
    while (present := store.add(f"confirmed {attempt}", int(is_new))) < ranks:
        if time.monotonic() > deadline:
            raise UserError(f"only {present} of {ranks} ranks have started; see the other hosts")
        time.sleep(_SECONDS_BETWEEN_POLLS)
        latest = store.add("arrivals", 0)
        attempt, is_new = latest, latest != attempt
    return attempt
