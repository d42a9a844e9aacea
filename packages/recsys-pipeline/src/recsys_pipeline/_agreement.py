"""Small collectives on the host, by which the ranks agree on what to run next.

They use a gloo backend of their own, so that they never queue behind GPU work.
"""

import contextlib
import logging
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from recsys_pipeline._compat import distributed

T = TypeVar("T")

_logger = logging.getLogger("recsys_pipeline")

_WARN_AFTER = timedelta(seconds=7)
# Far more collectives than are ever in flight at once.
_KEPT_WORKS = 64

_agreements: "weakref.WeakKeyDictionary[dist.ProcessGroup, Agreement]" = weakref.WeakKeyDictionary()


class PendingVote:
    """An asynchronous all-reduce of a few integers. Without `start`, there is only one rank."""

    def __init__(
        self, values: Sequence[int], start: Callable[[torch.Tensor], dist.Work] | None
    ) -> None:
        self._values = list(values)
        self._work = None
        if start is not None:
            self._tensor = torch.tensor(self._values, dtype=torch.int64, device="cpu")
            self._work = start(self._tensor)

    def result(self) -> list[int]:
        """Wait for every rank, and return each value's maximum over the ranks."""
        if self._work is not None:
            with contextlib.suppress(RuntimeError):  # A real failure is raised again below.
                self._work.wait(_WARN_AFTER)
            if not self._work.is_completed():
                _logger.warning(
                    "This rank has waited %d s for the others to take their next step or end this"
                    " pass. They may only be slow. But if they left their loop after n batches and"
                    " this rank has a different number, it will wait until the process group's"
                    " timeout. Pass limit=n to train() or evaluate(), and run the loop to its end.",
                    _WARN_AFTER.total_seconds(),
                )
            self._work.wait()
            self._values, self._work = self._tensor.tolist(), None
        return self._values


class Agreement:
    """The host collectives of one process group. Every rank must call them in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._backend = distributed.new_gloo_backend(group) if group and self.size > 1 else None
        # A gloo thread that drops the last reference to a collective needs the GIL to free its
        # tensors, which aborts the process if Python is exiting. So this thread drops it last.
        self._works: deque[dist.Work] = deque(maxlen=_KEPT_WORKS)

    def vote(self, *values: int) -> PendingVote:
        """Start finding each value's maximum over the ranks."""
        return PendingVote(values, None if self._backend is None else self._start_maximum)

    def everyone(self, agrees: bool) -> bool:
        """Return whether `agrees` is true on every rank."""
        return agrees if self._backend is None else not self.vote(not agrees).result()[0]

    def union(self, *masks: int) -> list[int]:
        """Return the bitwise or of each mask over the ranks. A mask has up to 63 bits."""
        if self._backend is None:
            return list(masks)
        bits, options = (
            torch.tensor(masks, dtype=torch.int64, device="cpu"),
            dist.AllreduceOptions(),
        )
        options.reduceOp = dist.ReduceOp.BOR
        self._keep(self._backend.allreduce([bits], options)).wait()
        return bits.tolist()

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
        assert self._backend is not None
        sent = torch.tensor(list(zip(*rows, strict=True)), dtype=torch.int64, device="cpu")
        received = torch.empty_like(sent)
        options = dist.AllToAllOptions()
        work = self._keep(self._backend.alltoall_base(received, sent, [], [], options))

        def wait() -> list[list[int]]:
            work.wait()
            return received.T.tolist()

        return wait

    def broadcast(self, value: T, source: int) -> T:
        """Return the `value` of rank `source`, which is sent as a pickle."""
        assert self._backend is not None
        sending = self.rank == source
        data = bytearray(pickle.dumps(value) if sending else b"")
        (size,) = self.vote(len(data)).result()
        data = data if sending else bytearray(size)
        message = torch.frombuffer(data, dtype=torch.uint8)
        self._keep(self._backend.broadcast(message, source)).wait()
        return value if sending else pickle.loads(data)

    def _start_maximum(self, values: torch.Tensor) -> dist.Work:
        assert self._backend is not None
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        return self._keep(self._backend.allreduce([values], options))

    def _keep(self, work: dist.Work) -> dist.Work:
        self._works.append(work)
        return work


def agreement_among(group: dist.ProcessGroup | None) -> Agreement:
    """Return the group's one `Agreement`. The first call for a group is collective."""
    if group is None:
        return Agreement(None)
    if group not in _agreements:
        _agreements[group] = Agreement(group)
    return _agreements[group]
