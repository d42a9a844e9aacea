"""Moves bytes to and from a device, and between the ranks of a group."""

import time
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def to_device(data: bytes, device: torch.device) -> Tensor:
    return copy_async(torch.frombuffer(bytearray(data), dtype=torch.uint8), device)


def copy_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for the work queued there."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def from_device(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.cpu().numpy()]


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The device types on which `group` communicates directly, the CPU first."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    # Gloo takes CUDA tensors too, but only by copying them to the host.
    direct = [kind for kind, backend in backends.items() if kind == "cpu" or backend != "gloo"]
    return sorted(direct or backends, key=lambda kind: kind != "cpu")


def pick_device(device_type: str, in_use: Collection[torch.device]) -> torch.device:
    for device in in_use:
        if device.type == device_type:
            return device
    return torch.empty(0, device=device_type).device


def start_gather(message: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, list[dist.Work]]:
    """Start gathering equally long messages into a row for each rank."""
    if group.size() == 1:
        return message[None], []
    rows = message.new_empty(group.size(), len(message))
    # Newer torch deprecates the older name.
    gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return rows, [gather(rows.view(-1), message, group=group, async_op=True)]


def start_sum(values: Tensor, group: dist.ProcessGroup) -> list[dist.Work]:
    return [] if group.size() == 1 else [dist.all_reduce(values, group=group, async_op=True)]


def gather_bytes(data: bytes, group: dist.ProcessGroup, device: torch.device) -> list[bytes]:
    """Gather every rank's `data`, of any length, in two collectives."""

    def gather(message: bytes) -> list[bytes]:
        rows, works = start_gather(to_device(message, device), group)
        for work in works:
            work.wait()
        return from_device(rows)

    lengths = [int.from_bytes(row, "little") for row in gather(len(data).to_bytes(8, "little"))]
    rows = gather(data.ljust(max(lengths), b"\0"))
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


_PATIENCE_SECONDS = 5.0


def all_ranks_arrive(topic: str, group: dist.ProcessGroup) -> bool:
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
