"""Describes what a benchmark ran on: the host, the stack, and the links between its ranks."""

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recsys_tools.bench.common.options import Device


def cores() -> str:
    return f"{len(os.sched_getaffinity(0))} cores"


def gpus(count: int) -> str:
    import torch

    return f"{count} × {torch.cuda.get_device_name()}"


def versions() -> str:
    import torch
    import torchrec

    return f"torch {torch.__version__}, TorchRec {torchrec.__version__}"


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def nccl_log(device: Device) -> Iterator[Path | None]:
    """Send NCCL's log to a temporary folder. Only that log says which links NCCL chose."""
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


def describe_ranks(device: Device, log: Path | None) -> str:
    """Describe the ranks' hardware and transport, from `nccl_log`'s folder. Collective.

    Call it after the benchmark's collectives, which NCCL logs.
    """
    import torch
    import torch.distributed as dist

    text = "".join(file.read_text(errors="replace") for file in log.iterdir()) if log else ""
    links = set(re.findall(r" via (P2P|SHM|NET/\w+)", text))
    gpu = torch.cuda.current_device() if device is Device.cuda else None
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (socket.gethostname(), gpu, links))
    hosts = len({host for host, _, _ in everyone})
    if device is Device.cuda:
        used = " and ".join(sorted(set().union(*(links for _, _, links in everyone))))
        distinct_gpus = len({(host, gpu) for host, gpu, _ in everyone})
        transport = f"NCCL via {used or 'the links in its log'}" if everyone[1:] else "NCCL"
        hardware = gpus(distinct_gpus)
        if distinct_gpus < len(everyone):
            transport += " (loopback, not NVLink, as ranks share a GPU)"
    else:
        transport = "gloo via TCP" + (" loopback" if hosts == 1 else "")
        hardware = cores() + (" each" if hosts > 1 else "")
    return f"{transport}; {len(everyone)} ranks on {hosts} host(s), {hardware}; {versions()}"
