"""Run a benchmark on local ranks, or as one of torchrun's, and name what carried its bytes."""

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from recsys_tools.bench.device import Device
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError
from recsys_tools.ranks import (
    choose_gpu,
    passing_on_user_errors,
    run_ranks,
    torchrun_world_size,
    under_torchrun,
)
from recsys_tools.stack import start_torch

Result = TypeVar("Result")

_MAX_LOCAL_RANKS = 64

Ranks = Annotated[
    int | None, typer.Option(min=2, max=_MAX_LOCAL_RANKS, show_default="4", help="Local ranks.")
]
GroupSize = Annotated[int, typer.Option(min=1, help="Ranks in a replica.")]
InterHost = Annotated[
    bool, typer.Option("--inter-host", help="Make sharding groups of consecutive ranks.")
]


def world_size(ranks: int | None, group_size: int) -> int:
    """The number of ranks that will run, checked to hold at least two sharding groups."""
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
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if bytes_a_rank * ranks > memory:
        raise UserError(
            f"{ranks} rank(s) would need about {bytes_a_rank * ranks / 1e9:,.0f} GB, and this host "
            f"has {memory / 1e9:,.0f} GB; {advice}"
        )


def launch(
    measure: Callable[[Any], Result], settings: Any, ranks: int, device: Device
) -> tuple[Result, str] | None:
    """The first rank's result and a description of the machine; None on torchrun's other ranks."""
    with _nccl_log(device) as log:
        if under_torchrun():
            return _join_torchrun(measure, settings, device, log)
        with passing_on_user_errors():
            arguments = (measure, settings, device, log)
            return run_ranks(_run, ranks, *arguments, device=device.value, timeout=3600)[0]


def _join_torchrun(
    measure: Callable[[Any], Result], settings: Any, device: Device, log: Path | None
) -> tuple[Result, str] | None:
    import torch.distributed as dist

    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    if device is Device.cuda:
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        choose_gpu(rank, local_rank, local_ranks, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if device is Device.cuda else "gloo")
    result = _run(measure, settings, device, log)
    dist.destroy_process_group()
    return result if rank == 0 else None


def _run(
    measure: Callable[[Any], Result], settings: Any, device: Device, log: Path | None
) -> tuple[Result, str]:
    start_torch(device.value)
    return measure(settings), _describe_machine(device, log)


@contextlib.contextmanager
def _nccl_log(device: Device) -> Iterator[Path | None]:
    """A folder for NCCL's log, the only place where it says which links it chose."""
    wanted_by_user = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if device is Device.cpu or wanted_by_user or "NCCL_DEBUG_FILE" in os.environ:
        yield None
        return
    before = os.environ.get("NCCL_DEBUG")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{folder}/%p")
        try:
            yield Path(folder)
        finally:
            del os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_FILE"]
            os.environ.update({} if before is None else {"NCCL_DEBUG": before})


def _describe_machine(device: Device, log: Path | None) -> str:
    import torch
    import torch.distributed as dist
    import torchrec

    text = "".join(file.read_text(errors="replace") for file in log.iterdir()) if log else ""
    links = set(re.findall(r" via (P2P|SHM|NET/\w+)", text))
    gpu = torch.cuda.current_device() if device is Device.cuda else None
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (socket.gethostname(), gpu, links))
    hosts = len({host for host, _, _ in everyone})
    if device is Device.cuda:
        used = " and ".join(sorted(set().union(*(links for _, _, links in everyone))))
        gpus = len({(host, gpu) for host, gpu, _ in everyone})
        transport = f"NCCL via {used or 'the links in its log'}"
        hardware = f"{gpus} × {torch.cuda.get_device_name()}"
        if gpus < len(everyone):
            transport += " (loopback, not NVLink, as ranks share a GPU)"
    else:
        transport = "gloo via TCP" + (" loopback" if hosts == 1 else "")
        hardware = f"{len(os.sched_getaffinity(0))} cores" + (" each" if hosts > 1 else "")
    return (
        f"{transport}; {len(everyone)} ranks on {hosts} host(s), {hardware}; "
        f"torch {torch.__version__}, TorchRec {torchrec.__version__}"
    )
