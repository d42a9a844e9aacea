"""Reads the memory limits of the host and of this process's cgroups.

It uses only the standard library, because `recsys doctor` must run where torch does not import.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

_MEMINFO = Path("/proc/meminfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # cgroup v1 writes "no limit" as a number above this.


class MemoryLimit(NamedTuple):
    """The memory of the host or of one cgroup, in bytes."""

    total: int
    available: int  # Includes the file cache, which Linux frees on demand.
    file: Path | None = None  # The file that sets a cgroup's limit. None for the host.


def memory_limits() -> list[MemoryLimit]:
    """Return every limit that applies to this process: the host's, then `cgroup_limits()`."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = 1024 * _sum_fields(_MEMINFO, "MemAvailable:")
    return [MemoryLimit(total, min(available or total, total)), *cgroup_limits()]


def cgroup_limits() -> list[MemoryLimit]:
    """Return the limits of this process's cgroup and of its ancestors, under cgroup v1 or v2."""
    limits = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name, used = _CGROUPS, "memory.max", "anon|shmem"
        elif "memory" in controllers.split(","):  # cgroup v1
            root, name, used = _CGROUPS / "memory", "memory.limit_in_bytes", "total_rss|total_shmem"
        else:
            continue
        # A container sees its own cgroup at the root, whatever path is listed.
        own = Path(group.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents)):
            if (text := _read(file)).isdigit() and (total := int(text)) < _NO_LIMIT:
                available = total - _sum_fields(file.with_name("memory.stat"), used)
                limits.append(MemoryLimit(total, max(available, 0), file))
    return limits


def _sum_fields(file: Path, pattern: str) -> int:
    """Add up the numbers of the `name number` lines whose name matches `pattern`."""
    return sum(map(int, re.findall(rf"^(?:{pattern}) +(\d+)", _read(file), re.MULTILINE)))


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
