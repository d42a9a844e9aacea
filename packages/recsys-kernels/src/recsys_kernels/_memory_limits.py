"""Refuses tables that the host, or a cgroup of this process, has no memory for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class _Limit(NamedTuple):
    owner: str
    total: int
    free: int  # With the file cache, which the kernel gives up.


def require_memory(needed: int) -> None:
    """Raise `MemoryError` unless `needed` bytes are free, and each local rank can have as many.

    Ranks build their modules at the same time, and need not all build one. So they can neither
    ask each other, nor rely on what is free alone.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    need = f"the tables in host memory and their optimizer state need {_gib(needed)}"
    cure = "Use fewer rows, 16-bit tables or a row-wise optimizer, or give the job more memory"
    for owner, total, free in _limits():
        if needed > free:
            raise MemoryError(f"{need}, and {owner} has {_gib(free)} free of {_gib(total)}. {cure}")
        if needed * ranks > total:
            raise MemoryError(
                f"{need} on each of this host's {ranks} ranks, and {owner} has {_gib(total)}. "
                f"{cure}. If the other ranks hold less, lower LOCAL_WORLD_SIZE while building this"
            )


def _limits() -> Iterator[_Limit]:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = 1024 * _sum_of(_PROC / "meminfo", "MemAvailable:")
    yield _Limit("this host", total, min(available or total, total))
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name, held = _CGROUPS, "memory.max", "anon|shmem"
        elif "memory" in controllers.split(","):  # Version 1.
            root, name, held = _CGROUPS / "memory", "memory.limit_in_bytes", "total_rss|total_shmem"
        else:
            continue
        # A container sees its own cgroup at the root, whatever path is listed.
        own = Path(group.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            if (limit := _read(folder / name).strip()).isdigit():
                free = max(int(limit) - _sum_of(folder / "memory.stat", held), 0)
                yield _Limit(f"the cgroup {folder}", int(limit), free)


def _sum_of(file: Path, names: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}) +(\d+)", _read(file), re.MULTILINE)))


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
