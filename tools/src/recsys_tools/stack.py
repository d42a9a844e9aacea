"""Start torch, FBGEMM and TorchRec in one of the command's processes."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from recsys_tools.doctor import require_working_stack


def start_torch(device: str) -> str:
    """Import the stack, or exit with the doctor's advice.

    `device` is "auto", "cpu" or "cuda". Returns the device type to use: "cpu" or "cuda".
    """
    # With fewer hardware queues, a CUDA graph with collectives blocks the side streams. CUDA reads
    # the variable when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    with gc_paused():
        require_working_stack(device)
    import torch

    _hide_third_party_notices()
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection in the block. If it imports anything, freeze the live objects.

    The stack's imports make a million objects that are never freed. Scanning them would take
    seconds: during the imports, in pauses of the training loop, and at exit.
    """
    modules, was_collecting = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_collecting:
            gc.enable()


def _hide_third_party_notices() -> None:
    """Hide deprecations and advice that the command's user cannot act on. Errors still show."""
    libraries = ("torch", "torchrec", "torchmetrics", "fbgemm_gpu", "triton")
    warnings.filterwarnings("ignore", module=rf"({'|'.join(libraries)})(\.|$)")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)
    # FBGEMM logs through the root logger, so the level is raised there and lowered for ours.
    for name in ("", *libraries):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in ("kernels", "metrics", "monitoring", "pipeline", "sharding"):
        logging.getLogger(f"recsys_{name}").setLevel(logging.WARNING)
