"""Time work on a device, and time and check work that all ranks do together."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from recsys_tools.errors import UserError


def current_device(device_type: str) -> torch.device:
    on_cuda = device_type == "cuda"
    return torch.device("cuda", torch.cuda.current_device()) if on_cuda else torch.device("cpu")


def my_device() -> torch.device:
    """The device of this rank's collectives."""
    return current_device("cuda" if dist.get_backend() == "nccl" else "cpu")


def synchronize(device_type: str) -> None:
    if device_type == "cuda":
        torch.cuda.synchronize()


def seconds_when_idle(device_type: str) -> float:
    """Wait until the device is idle, and read the host's clock."""
    synchronize(device_type)
    return time.perf_counter()


def milliseconds(action: Callable[[], object]) -> float:
    """Time `action` on this rank, from a barrier until its device is idle."""
    device_type = my_device().type
    synchronize(device_type)
    dist.barrier()
    start = time.perf_counter()
    action()
    return (seconds_when_idle(device_type) - start) * 1e3


def highest(values: list) -> torch.Tensor:
    """Return each value's maximum over the ranks, since the slowest rank sets a time."""
    tensor = torch.tensor(values, dtype=torch.float64, device=my_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.cpu()


def require_on_every_rank(is_right: bool, what: str) -> None:
    if highest([not is_right]).item():
        raise UserError(f"{what} gave a wrong result, so no time is reported")
