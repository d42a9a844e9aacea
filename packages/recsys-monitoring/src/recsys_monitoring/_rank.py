"""This process's rank, without importing torch."""

import os
import sys


def current_rank() -> int:
    """The default process group's rank; without a group, `RANK`; without that, 0."""
    distributed = sys.modules.get("torch.distributed")
    # The name is missing from builds without distributed support, and while torch is importing.
    is_initialized = getattr(distributed, "is_initialized", None)
    if distributed is not None and is_initialized is not None and is_initialized():
        return distributed.get_rank()
    try:
        return int(os.environ.get("RANK", "0"))
    except ValueError:
        return 0
