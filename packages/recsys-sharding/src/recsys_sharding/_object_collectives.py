"""Collectives on Python objects, and `failing_together`, which raises one rank's error on all.

Every function but `rank_and_size` is collective. `group` is a process group, None for the default
one, or a `Channel` such as `ALONE`.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, TypeVar

import torch.distributed as dist

from recsys_sharding._common.channel import Channel

# Stands for a group of this process only, and needs no `init_process_group`.
ALONE: Final = Channel(None)
Ranks = dist.ProcessGroup | Channel | None
Value = TypeVar("Value")


def rank_and_size(group: Ranks = None) -> tuple[int, int]:
    """Return this process's rank in `group`, and the number of ranks."""
    if group is None:
        return dist.get_rank(), dist.get_world_size()
    return (group.rank, group.size) if isinstance(group, Channel) else (group.rank(), group.size())


def gather(value: Value, group: Ranks = None) -> list[Value]:
    """Return every rank's `value`, on every rank."""
    if isinstance(group, Channel):
        return group.gather(value)
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def gather_on_first_rank(value: Value, group: Ranks = None) -> list[Value]:
    """Return every rank's `value` on the group's first rank, and an empty list on the others."""
    rank, size = rank_and_size(group)
    if isinstance(group, Channel):
        sent: list[Any] = [value, *[None] * (size - 1)]
        (received,) = group.wait(group.start_all_to_all([sent]))
        return received if rank == 0 else []
    values = [value] * size if rank == 0 else []
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values


def scatter(values: list[Value], source: int, group: Ranks = None) -> Value:
    """Return this rank's item of the `values` that the group's rank `source` passed."""
    if isinstance(group, Channel):
        sent: list[Any] = values if group.rank == source else [None] * group.size
        return group.wait(group.start_all_to_all([sent]))[0][source]
    received: list[Any] = [None]
    dist.scatter_object_list(received, values, group=group, group_src=source)
    return received[0]


@contextlib.contextmanager
def failing_together(group: Ranks = None) -> Iterator[None]:
    """If the block raises on any rank, raise on all, so that none hangs in a later collective.

    The block must run no collective itself. A rank that failed raises its own error. The others
    raise an `OSError` with the same errno, a `TypeError`, or else a `ValueError`.
    """
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:
        errno = error.errno if isinstance(error, OSError) else None
        gather((errno, isinstance(error, TypeError), f"{type(error).__name__}: {error}"), group)
        raise
    for rank, failure in enumerate(gather(None, group)):
        if failure is not None:
            errno, is_type_error, cause = failure
            message = f"rank {rank} failed: {cause}"
            if errno:
                raise OSError(errno, message)
            raise (TypeError if is_type_error else ValueError)(message)


def from_first_rank(compute: Callable[[], Value], group: Ranks = None) -> Value:
    """Call `compute` on the group's first rank, and return its result or raise on every rank."""
    with failing_together(group):
        result: list[Any] = [compute() if rank_and_size(group)[0] == 0 else None]
    if isinstance(group, Channel):
        return group.broadcast(result[0], source=0)
    dist.broadcast_object_list(result, group=group, group_src=0)
    return result[0]


def require_same(settings: Mapping[str, object], group: Ranks = None) -> None:
    """Raise a `ValueError` on every rank, naming a setting, unless all ranks pass the same ones."""
    mine = {name: _describe(value) for name, value in settings.items()}
    # Only differences are gathered: a thousand ranks' full lists would be large.
    first = from_first_rank(lambda: mine, group)
    differing = next((name for name in first | mine if first.get(name) != mine.get(name)), None)
    difference = None if differing is None else (differing, mine.get(differing, "none"))
    for rank, found in enumerate(gather(difference, group)):
        if found is not None:
            name, value = found
            raise ValueError(
                f"ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, "
                f"rank {rank} has {value}"
            )


def _describe(value: object) -> str:
    """Format plain data. Other objects show only their type, since a repr may hold an address."""
    if isinstance(value, Mapping):
        items = sorted(f"{key}: {_describe(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_describe, value)) + "]"
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type):
        return value.__name__
    if value is None or isinstance(value, str | int | float):
        return str(value)
    return type(value).__name__
