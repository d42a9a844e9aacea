"""Time and check work that all ranks do together."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from recsys_tools.errors import UserError


def my_device() -> torch.device:
    on_cuda = dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_cuda else torch.device("cpu")


def wait_for_device() -> None:
    if dist.get_backend() == "nccl":
        torch.cuda.synchronize()


def milliseconds(action: Callable[[], object]) -> float:
    """This rank's wall time for `action`, from a common start until its device is idle."""
    wait_for_device()
    dist.barrier()
    start = time.perf_counter()
    action()
    wait_for_device()
    return (time.perf_counter() - start) * 1e3


def highest(values: list) -> torch.Tensor:
    """Each value's maximum over the ranks: a collective is done when its slowest rank is."""
    tensor = torch.tensor(values, dtype=torch.float64, device=my_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.cpu()


def require_on_every_rank(is_right: bool, what: str) -> None:
    if highest([not is_right]).item():
        raise UserError(f"{what} gave a wrong result, so no time is reported")
