"""Small collectives on the host, by which the ranks agree on what to run next.

They go through a `Channel`, so they never queue behind GPU work, and take log2(ranks) hops. A vote
or an all-to-all travels in the messages of the group's next collective that is waited for.
"""

import functools
import logging
import operator
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from recsys_pipeline._common.channel import Channel
from recsys_pipeline._common.gloo import timeout_of

T = TypeVar("T")

_logger = logging.getLogger("recsys_pipeline")

_WARN_AFTER = timedelta(seconds=7)
_TIME_TO_COMPILE = timedelta(minutes=30)

_agreements: "weakref.WeakKeyDictionary[dist.ProcessGroup, Agreement]" = weakref.WeakKeyDictionary()


class PendingVote:
    """An asynchronous maximum of a few integers. Without `channel`, there is only one rank."""

    def __init__(self, values: Sequence[int], channel: Channel | None) -> None:
        self._values, self._channel = list(values), channel
        if channel is not None:
            self._maximum = channel.start_reduce(list(map(int, values)), max)

    def result(self) -> list[int]:
        """Wait for every rank, and return each value's maximum over the ranks."""
        if self._channel is not None:
            alarm = (_WARN_AFTER.total_seconds(), _warn_of_waiting)
            self._values, self._channel = self._channel.wait(self._maximum, alarm), None
        return self._values


def _warn_of_waiting() -> None:
    _logger.warning(
        "This rank has waited %d s for the others to take their next step or end this"
        " pass. They may only be slow. But if they left their loop after n batches and"
        " this rank has a different number, it will wait until the process group's"
        " timeout. Pass limit=n to train() or evaluate(), and run the loop to its end.",
        _WARN_AFTER.total_seconds(),
    )


class Agreement:
    """The host collectives of one process group. Every rank must call them in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._channel = None
        if group is not None and self.size > 1:
            self._channel = Channel(dist.get_process_group_ranks(group), timeout_of(group))

    def vote(self, *values: int) -> PendingVote:
        """Start finding each value's maximum over the ranks."""
        return PendingVote(values, self._channel)

    def everyone(self, agrees: bool) -> bool:
        """Return whether `agrees` is true on every rank."""
        return agrees if self._channel is None else not self.vote(not agrees).result()[0]

    def wait_for_compilers(self, agrees: bool = True, may_compile: bool = True) -> bool:
        """Do as `everyone` does, without a warning, and with more time if a rank `may_compile`."""
        if self._channel is None:
            return agrees
        with self._channel.allowing(_TIME_TO_COMPILE * may_compile):
            return not self._channel.wait(self._channel.start_reduce([int(not agrees)], max))[0]

    def union(self, *masks: int) -> list[int]:
        """Return the bitwise or of each mask over the ranks. A mask may have any number of bits."""
        if self._channel is None:
            return list(masks)
        return self._channel.wait(self._channel.start_reduce(list(map(int, masks)), operator.or_))

    def gather(self, count: int) -> list[int]:
        """Return each rank's `count`, which must not be negative."""
        return self.vote(*self.at_own_rank(count)).result()

    def at_own_rank(self, count: int) -> list[int]:
        """Return `count` at this rank's index and zeros elsewhere. A vote on that gathers it."""
        return [count * (rank == self.rank) for rank in range(self.size)]

    def all_to_all(self, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
        """Start sending each rank its column of `rows`, which has shape (any, ranks).

        Return a function that waits, and gives the columns that this rank received.
        """
        assert self._channel is not None
        return functools.partial(self._channel.wait, self._channel.start_all_to_all(rows))

    def broadcast(self, value: T, source: int) -> T:
        """Return the `value` of rank `source`, which is sent as a pickle."""
        return value if self._channel is None else self._channel.broadcast(value, source)


def agreement_among(group: dist.ProcessGroup | None) -> Agreement:
    """Return the group's one `Agreement`. The first call for a group is collective."""
    if group is None:
        return Agreement(None)
    if group not in _agreements:
        _agreements[group] = Agreement(group)
    return _agreements[group]
