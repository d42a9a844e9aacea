"""The private attributes of TorchRec's and torch's optimizers."""

from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper


def wrapped_optimizer(wrapper: OptimizerWrapper | KeyedOptimizerWrapper) -> Optimizer:
    """Return the optimizer directly inside `wrapper`."""
    return wrapper._optimizer


def tbe_of(fused: FusedOptimizer) -> nn.Module | None:
    """Return the table-batched embedding module that `fused` updates, or None if on other ranks."""
    return getattr(fused, "_emb_module", None)


def in_backward_optimizers(parameter: Tensor) -> list[Optimizer]:
    """Return the optimizers that step `parameter` during the backward pass."""
    return getattr(parameter, "_in_backward_optimizers", [])


def is_fused(parameter: Tensor) -> bool:
    """Return whether `parameter` is a table with a fused optimizer, on this rank or on others."""
    return any(isinstance(found, FusedOptimizer) for found in in_backward_optimizers(parameter))


def overlaps_with_ddp(optimizer: ZeroRedundancyOptimizer) -> bool:
    """Return whether it was built with `overlap_with_ddp=True`."""
    return optimizer._overlap_with_ddp
