"""Turn one rank's bad set-up into an error on every rank, in place of a hang."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")
# In place of a group: this process by itself, which needs no process group.
ALONE: Any = object()


def rank_and_size(group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    if group is None:
        return dist.get_rank(), dist.get_world_size()
    return (0, 1) if group is ALONE else (group.rank(), group.size())


def gather(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Every rank's `value`."""
    if group is ALONE:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def gather_on_first_rank(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Every rank's `value` there, and nothing on the others."""
    if group is ALONE:
        return [value]
    rank, size = rank_and_size(group)
    values: list[Any] = [None] * size if rank == 0 else []
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values


def scatter(values: list[Value], source: int, group: dist.ProcessGroup | None = None) -> Value:
    """This rank's item of the `values` of the group's rank `source`."""
    if group is ALONE:
        return values[0]
    box: list[Any] = [None]
    dist.scatter_object_list(box, values, group=group, group_src=source)
    return box[0]


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the block, which runs no collective, raises on any rank, raise on all of them."""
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


def from_first_rank(compute: Callable[[], Value], group: dist.ProcessGroup | None = None) -> Value:
    """The result of `compute` on the group's first rank."""
    if group is ALONE:
        return compute()
    with failing_together(group):
        box: list[Any] = [compute() if dist.get_rank(group) == 0 else None]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def require_same(settings: Mapping[str, Any], group: dist.ProcessGroup | None = None) -> None:
    """Raise on every rank, naming a setting, unless all ranks have the same ones."""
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


def _describe(value: Any) -> str:
    """Like repr, but other objects show only their type: theirs may hold an address or a rank."""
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
