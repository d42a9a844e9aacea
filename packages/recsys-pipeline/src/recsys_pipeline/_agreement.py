"""Small votes among ranks, held on the host so that they never queue behind GPU work."""

import contextlib
import logging
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from recsys_pipeline._compat import (
    process_groups,
)

_logger = logging.getLogger("recsys_pipeline")

_PATIENCE = timedelta(seconds=7)
# Far more collectives than are ever under way at once.
_KEPT_WORKS = 64

_agreements: "weakref.WeakKeyDictionary[dist.ProcessGroup, Agreement]" = weakref.WeakKeyDictionary()


class Ballot:
    """A vote under way. Its result is each value's maximum over the ranks."""

    def __init__(self, values: Sequence[int], start: Callable[[torch.Tensor], Any] | None) -> None:
        self._values = list(values)
        self._work = None
        if start is not None:
            self._tensor = torch.tensor(self._values, dtype=torch.int64, device="cpu")
            self._work = start(self._tensor)

    def result(self) -> list[int]:
        if self._work is not None:
            with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                self._work.wait(_PATIENCE)
            if not self._work.is_completed():
                _logger.warning(
                    "This rank has waited %d s for the others to take their next step, or to end"
                    " this pass. They may only be slow. But if they stopped after n batches and"
                    " this rank has another number, it waits until the process group's timeout:"
                    " pass limit=n to train() or evaluate() instead, and run that loop to its end.",
                    _PATIENCE.total_seconds(),
                )
            self._work.wait()
            self._values, self._work = self._tensor.tolist(), None
        return self._values


class Agreement:
    """Every rank of the group must cast the same votes in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._backend = process_groups.gloo_beside(group) if group and self.size > 1 else None
        # A gloo thread that drops the last reference to a collective needs the GIL to free its
        # tensors. If Python begins to exit meanwhile, that aborts the process. So we drop it last.
        self._works: deque[Any] = deque(maxlen=_KEPT_WORKS)

    def cast(self, *values: int) -> Ballot:
        return Ballot(values, None if self._backend is None else self._start_maximum)

    def _start_maximum(self, values: torch.Tensor) -> Any:
        assert self._backend is not None
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        return self._kept(self._backend.allreduce([values], options))

    def _kept(self, work: Any) -> Any:
        self._works.append(work)
        return work

    def everyone(self, agrees: bool) -> bool:
        return agrees if self._backend is None else not self.cast(not agrees).result()[0]

    def gather(self, count: int) -> list[int]:
        """Each rank's `count`, which must not be negative."""
        return self.cast(*self.own_place(count)).result()

    def own_place(self, count: int) -> list[int]:
        """What to cast so that the result holds each rank's `count`."""
        return [count * (rank == self.rank) for rank in range(self.size)]

    def all_to_all(self, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
        """Send each rank its column of `rows`. The result waits for the columns sent here."""
        assert self._backend is not None
        sent = torch.tensor(list(zip(*rows, strict=True)), dtype=torch.int64, device="cpu")
        received = torch.empty_like(sent)
        options = dist.AllToAllOptions()
        work = self._kept(self._backend.alltoall_base(received, sent, [], [], options))

        def wait() -> list[list[int]]:
            work.wait()
            return received.T.tolist()

        return wait

    def broadcast(self, value: Any, source: int) -> Any:
        assert self._backend is not None
        sending = self.rank == source
        data = bytearray(pickle.dumps(value) if sending else b"")
        (size,) = self.cast(len(data)).result()
        data = data if sending else bytearray(size)
        message = torch.frombuffer(data, dtype=torch.uint8)
        self._kept(self._backend.broadcast(message, source)).wait()
        return value if sending else pickle.loads(data)


def agreement_among(group: dist.ProcessGroup | None) -> Agreement:
    """The group's one `Agreement`. The first call waits for every rank of the group."""
    if group is None:
        return Agreement(None)
    if group not in _agreements:
        _agreements[group] = Agreement(group)
    return _agreements[group]
