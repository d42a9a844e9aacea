"""A meeting of a group's ranks that some of them may never come to."""

import time

import torch.distributed as dist

_PATIENCE_SECONDS = 5.0


def all_ranks_come(topic: str, group: dist.ProcessGroup) -> bool:
    """Whether every rank calls this with `topic` within seconds. All that do get the same answer.

    It goes through the group's store, since a collective would wait for ever.
    """
    store, size = group.get_group_store(), group.size()
    key = f"recsys_metrics/{topic}"
    key += f"/{store.add(f'{key}/calls of {group.rank()}', 1)}"
    deadline = time.monotonic() + _PATIENCE_SECONDS
    present = store.add(key, 1)
    while present < size and time.monotonic() < deadline:
        time.sleep(0.02)
        present = store.add(key, 0)
    # The first answer stands, also for a rank that comes too late.
    return store.compare_set(f"{key}/answer", "", "yes" if present == size else "no") == b"yes"
