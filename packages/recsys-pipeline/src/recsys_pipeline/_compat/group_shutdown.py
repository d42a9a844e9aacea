"""Frees a CUDA graph before a process group whose collectives it captured is shut down.

NCCL waits forever to destroy or abort a communicator that a graph still uses. Torch has no hook for
the end of a group, and a `ProcessGroup` object accepts neither an attribute nor another class. So
the class's `shutdown` and `abort` are wrapped while such a graph exists, and restored when the last
one is gone. The wrappers pass the calls on other groups straight through.
"""

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist


class _Guard(NamedTuple):
    groups: set[dist.ProcessGroup]
    free: Callable[[], None]


_guards: dict[weakref.ref[object], _Guard] = {}  # by graph
_wrappers = contextlib.ExitStack()
_lock = threading.RLock()  # Reentrant, because a graph may be garbage-collected at any point.


@contextlib.contextmanager
def guarding(graph: object, device: torch.device, free: Callable[[], None]) -> Iterator[None]:
    """Wrap a capture, so that `free` is called before any group that it used ends, and at exit.

    Args:
        graph: The graph being captured. The guard lasts as long as it does.
        device: The device of its collectives.
        free: Releases the graph's communicators. It must not refer to `graph` strongly.
    """
    before = _collective_counts(device)
    yield
    after = _collective_counts(device)
    used = {group for group, count in after.items() if count != before.get(group)}
    unknown = {group for group, count in after.items() if count is None}
    # If no count moved, this backend may not count captured collectives, so every group is suspect.
    guard = _Guard(used | unknown if used else set(after), free)
    _free_at_exit()
    with _lock:
        _guards[weakref.ref(graph, _forget)] = guard
        if len(_guards) == 1:
            _wrappers.close()  # in case the previous graph was collected only just now
            for method in ("shutdown", "abort"):
                _wrappers.enter_context(_freeing_before(method))


def _collective_counts(device: torch.device) -> dict[dist.ProcessGroup, int | None]:
    """Return how many collectives each group has issued on `device`, or None if it cannot say."""
    counts: dict[dist.ProcessGroup, int | None] = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        try:
            backend = group._get_backend(device)
            counts[group] = backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except (AttributeError, RuntimeError):
            counts[group] = None
    return counts


@contextlib.contextmanager
def _freeing_before(method: str) -> Iterator[None]:
    original, end = vars(dist.ProcessGroup)[method], getattr(dist.ProcessGroup, method)

    @functools.wraps(end)
    def wrapper(group: dist.ProcessGroup) -> None:
        _free_graphs(group)
        end(group)

    setattr(dist.ProcessGroup, method, wrapper)
    try:
        yield
    finally:
        if vars(dist.ProcessGroup)[method] is wrapper:  # Otherwise someone has wrapped ours.
            setattr(dist.ProcessGroup, method, original)


def _free_graphs(group: dist.ProcessGroup | None = None) -> None:
    """Free the graphs that use `group`, or all of them."""
    for graph, guard in _guards.copy().items():
        if group is None or group in guard.groups:
            guard.free()
            _forget(graph)


def _forget(graph: weakref.ref[object]) -> None:
    with _lock:
        _guards.pop(graph, None)
        if not _guards:
            _wrappers.close()


@functools.cache
def _free_at_exit() -> None:
    atexit.register(_free_graphs)
