"""TorchRec's optimizers."""

from typing import Any

from torch import Tensor
from torchrec.optim.fused import FusedOptimizer


def wrapped_optimizer(wrapper: Any) -> Any:
    return wrapper._optimizer


def kernel_module(fused_optimizer: Any) -> Any:
    """None for the empty optimizer of a table that this rank does not hold."""
    return getattr(fused_optimizer, "_emb_module", None)


def in_backward_optimizers(parameter: Tensor) -> list[Any]:
    return getattr(parameter, "_in_backward_optimizers", [])


def is_fused(parameter: Tensor) -> bool:
    """Whether it stands for a table that its kernel updates, on this rank or on others."""
    return any(isinstance(each, FusedOptimizer) for each in in_backward_optimizers(parameter))


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return zero_redundancy_optimizer._overlap_with_ddp
