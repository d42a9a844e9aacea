"""Finds the limits on this process's memory, and whether one of them explains a failure."""

import re
import resource
from typing import NamedTuple

from recsys_tools._common.memory import cgroup_limits, memory_limits

_ULIMITS = {"-v": (resource.RLIMIT_AS, "address space"), "-d": (resource.RLIMIT_DATA, "data")}
_ULIMIT_REMEDY = (
    "torch and CUDA reserve far more than they use. Lift the limit where the job is started, or in "
    "a shell run"
)
_CGROUP_REMEDY = (
    "Give the container or job more (--memory for Docker, --mem for Slurm, "
    "resources.limits.memory for Kubernetes), and check it with"
)

_OUT_OF_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|MemoryError|bad_alloc|out of memory"
    "|(cannot|can't) (allocate memory|start new thread)",
    re.IGNORECASE,
)
_BROKEN_INSTALL = re.compile("undefined symbol|No module named|No such file")
# Under a ulimit below this, a refused allocation can surface as almost any error.
_TIGHT_BYTES = 16 * 2**30


class Cap(NamedTuple):
    """A limit on this process's memory, with the advice that `recsys doctor` gives about it."""

    size: int  # In bytes.
    name: str
    remedy: str  # A sentence that leads up to `command`.
    command: str

    def __str__(self) -> str:
        return f"{self.size / 2**30:.1f} GiB by {self.name}"


def caps() -> list[Cap]:
    """Return this process's memory ulimits, then its smallest cgroup limit if it has one."""
    cgroup = _cgroup_cap()
    return _ulimit_caps() + ([cgroup] if cgroup else [])


def available_bytes() -> int:
    """Return how much this process can allocate without swapping or exceeding a cgroup's limit."""
    return min(limit.available for limit in memory_limits())


def cap_behind(failure: str) -> Cap | None:
    """Return the limit that most likely caused the error message `failure`, or None.

    A cgroup's limit kills the process, whereas a ulimit makes allocations fail.
    """
    if failure.endswith("Killed"):
        return _cgroup_cap()
    cap = min(_ulimit_caps(), default=None)
    is_tight = cap is not None and cap.size < _TIGHT_BYTES and not _BROKEN_INSTALL.search(failure)
    return cap if is_tight or _OUT_OF_MEMORY.search(failure) else None


def _ulimit_caps() -> list[Cap]:
    return [
        Cap(size, f"a limit on its {what}", _ULIMIT_REMEDY, f"ulimit {flag} unlimited")
        for flag, (kind, what) in _ULIMITS.items()
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def _cgroup_cap() -> Cap | None:
    if (smallest := min(cgroup_limits(), default=None)) is None:
        return None
    return Cap(smallest.total, "its cgroup", _CGROUP_REMEDY, f"cat {smallest.file}")
