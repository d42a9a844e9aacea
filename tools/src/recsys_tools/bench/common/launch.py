"""Runs a benchmark on local ranks, or as one of torchrun's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from recsys_tools.bench.common import machine
from recsys_tools.bench.common.options import Device
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError
from recsys_tools.ranks import run_ranks, torchrun_group, torchrun_world_size, under_torchrun
from recsys_tools.stack import start_torch

Settings = TypeVar("Settings")
Result = TypeVar("Result")


def world_size(ranks: int | None, group_size: int) -> int:
    """Return the number of ranks that will run. Raise unless they form two or more groups."""
    ranks = torchrun_world_size(ranks) if under_torchrun() else ranks or 4
    if ranks % group_size or ranks == group_size:
        raise UserError(
            f"--sharding-group-size {group_size} must divide the {ranks} rank(s) into two or more "
            "equal groups"
        )
    return ranks


def require_memory(bytes_a_rank: int, ranks: int, device: Device, advice: str) -> None:
    """Refuse a run that cannot fit in this host, before it starts to swap."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else ranks
    if device is Device.cuda:
        require_working_stack(device.value)
        import torch

        memory = torch.cuda.get_device_properties(0).total_memory * torch.cuda.device_count()
    else:
        memory = machine.host_memory_bytes()
    if bytes_a_rank * ranks > memory:
        raise UserError(
            f"{ranks} rank(s) would need about {bytes_a_rank * ranks / 1e9:,.0f} GB, and this host "
            f"has {memory / 1e9:,.0f} GB; {advice}"
        )


def launch(
    measure: Callable[[Settings], Result], settings: Settings, ranks: int, device: Device
) -> tuple[Result, str] | None:
    """Run `measure(settings)` on each rank, and return rank 0's result and the hardware's text.

    Under torchrun, the other ranks get None.
    """
    with machine.nccl_log(device) as log:
        if under_torchrun():
            with torchrun_group(device.value):
                outcome = _run(measure, settings, device, log)
            return outcome if os.environ["RANK"] == "0" else None
        arguments = (measure, settings, device, log)
        return run_ranks(_run, ranks, *arguments, device=device.value, timeout=3600)[0]


def _run(
    measure: Callable[[Settings], Result], settings: Settings, device: Device, log: Path | None
) -> tuple[Result, str]:
    start_torch(device.value)
    return measure(settings), machine.describe_ranks(device, log)
