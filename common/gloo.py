"""The one gloo backend that all the packages share, and the network interface that it uses.

It spans the world, but connects two ranks only when they first exchange a message. So opening it
needs no other rank, and a rank has sockets only to the peers that it talks to.
"""

import contextlib
import fcntl
import os
import socket
import struct
import weakref
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_NAME: Any = "recsys_gloo"
_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40  # From Linux's headers.


class SharedGloo(dist.ProcessGroup):
    """Holds the backend in torch's registry of named groups, where each package finds it.

    The instance may come from another package's version of this file, so its attributes are fixed.

    Attributes:
        store: The store through which the ranks find each other.
        backend: A `ProcessGroupGloo`, for `send` and `recv` only. Torch's stubs lack them.
        last_tags: For each peer, the last tag that was taken for messages to and from it.
    """

    def __init__(self, world: dist.ProcessGroup) -> None:
        super().__init__(world.rank(), world.size())  # type: ignore[call-arg]  # A gap in the stubs.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timeout_of(world), 1
        if name := interface():
            options._devices = [gloo.create_device(interface=name, lazy_init=True)]
        else:
            options._devices = [gloo.create_default_device(lazy_init=True)]
        self.store = dist.PrefixStore(_NAME, world.get_group_store())
        self.backend = gloo(self.store, world.rank(), world.size(), options)
        self.last_tags: Counter[int] = Counter()


def shared_gloo() -> SharedGloo:
    """Return the default process group's `SharedGloo`, and open it if no package has yet."""
    registry: Any = torch._C._distributed_c10d
    with contextlib.suppress(RuntimeError):
        return registry._resolve_process_group(_NAME)
    world = dist.group.WORLD
    assert world is not None
    shared = SharedGloo(world)
    # Destroying the world empties the registry. Until then every rank must keep its backend, whose
    # address the others know, and the registry's reference is weak.
    registry._register_process_group(_NAME, shared)
    weakref.finalize(world, lambda _: None, shared).atexit = False
    return shared


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout of the group's collectives, or torch's default if its backend has none."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return timedelta(minutes=30)


def interface() -> str | None:
    """Return the interface that the environment selects, or None to leave the choice to gloo."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return names.split(",")[0]
    if pattern := os.environ.get("NCCL_SOCKET_IFNAME"):
        return _first_match(pattern, _running_interfaces())
    return None


def _first_match(pattern: str, names: Sequence[str]) -> str | None:
    """Apply NCCL's syntax: a list of prefixes, after "^" to exclude and "=" for exact names."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, listed = pattern.startswith("="), pattern.removeprefix("=").split(",")
    prefixes = tuple(filter(None, listed))
    for name in names:
        if (name in listed if is_exact else name.startswith(prefixes)) != excludes:
            return name
    return None


def _running_interfaces() -> list[str]:
    """Return the running interfaces that have an address, in NCCL's order: IPv4 before IPv6."""
    names = [name for _, name in sorted(socket.if_nameindex())]
    ipv6: list[str] = []
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as addresses:
        ipv6 = [line.split()[-1] for line in addresses]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:

        def ask(request: int, name: str) -> int:
            """Return the first field of the answer, or 0 if the interface has no such property."""
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(handle, request, struct.pack("40s", os.fsencode(name)))
                return struct.unpack_from("H", answer, 16)[0]
            return 0

        running = [name for name in names if ask(_SIOCGIFFLAGS, name) & _IFF_RUNNING]
        ipv4 = [name for name in running if ask(_SIOCGIFADDR, name)]
    return ipv4 + [name for name in running if name in ipv6 and name not in ipv4]
