"""The limits on this process's memory, and whether one explains a failure."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
_CGROUPS = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # Version 1 of cgroups writes "none" as a number above this.
# What a cgroup cannot give back, unlike its file cache. Versions 2 and 1 name it apart.
_HELD = {"memory.max": "anon|shmem", "memory.limit_in_bytes": "total_rss|total_shmem"}
_ULIMITS = {"-v": (resource.RLIMIT_AS, "address space"), "-d": (resource.RLIMIT_DATA, "data")}

_OUT_OF_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|MemoryError|bad_alloc|out of memory"
    "|(cannot|can't) (allocate memory|start new thread)",
    re.IGNORECASE,
)
_BROKEN_INSTALL = re.compile("undefined symbol|No module named|No such file")
# Under a tight limit, a library fails in whatever way its first refused allocation leads to.
_TIGHT = 16 * 2**30


class Cap(NamedTuple):
    size: int
    name: str
    cure: str
    command: str

    def __str__(self) -> str:
        return f"{self.size / 2**30:.1f} GiB by {self.name}"


def caps() -> list[Cap]:
    return [*_ulimits(), *_cgroup_limit()]


def available_bytes() -> int:
    """What this host could give without swapping, and at most what its cgroups have left."""
    (kibibytes,) = re.findall(r"MemAvailable:\s*(\d+)", _MEMINFO.read_text())
    left = [1024 * int(kibibytes)]
    for limit, file in _cgroup_limits():
        held = re.findall(
            rf"(?m)^(?:{_HELD[file.name]}) (\d+)", _read(file.with_name("memory.stat"))
        )
        left.append(max(limit - sum(map(int, held)), 0))
    return min(left)


def cap_behind(failure: str) -> Cap | None:
    """A ulimit refuses allocations, and a cgroup kills the process."""
    if failure.endswith("Killed"):
        return next(_cgroup_limit(), None)
    cap = min(_ulimits(), default=None)
    is_tight = cap is not None and cap.size < _TIGHT and not _BROKEN_INSTALL.search(failure)
    return cap if is_tight or _OUT_OF_MEMORY.search(failure) else None


def _ulimits() -> Iterator[Cap]:
    for flag, (kind, what) in _ULIMITS.items():
        size, _ = resource.getrlimit(kind)
        if size != resource.RLIM_INFINITY:
            cure = (
                "torch and CUDA reserve far more than they use. Lift the limit where the job is "
                "started, or in a shell run"
            )
            yield Cap(size, f"a limit on its {what}", cure, f"ulimit {flag} unlimited")


def _cgroup_limits() -> list[tuple[int, Path]]:
    """The limits of this process's cgroup and those above it, each with its file."""
    limits = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        files = [root / folder / name for folder in (own, *own.parents)]
        limits += [(int(text), file) for file in files if (text := _read(file)).isdigit()]
    return limits


def _cgroup_limit() -> Iterator[Cap]:
    """The smallest of them, if there is one."""
    size, file = min(_cgroup_limits(), default=(_NO_LIMIT, None))
    if size < _NO_LIMIT:
        cure = (
            "Give the container or job more (--memory for Docker, --mem for Slurm, "
            "resources.limits.memory for Kubernetes), and check it with"
        )
        yield Cap(size, "its cgroup", cure, f"cat {file}")


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
