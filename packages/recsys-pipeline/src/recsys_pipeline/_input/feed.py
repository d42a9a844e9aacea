"""One unbroken run of steps over one source: what is queued, and when the ranks stop."""

import functools
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from recsys_pipeline import _batch
from recsys_pipeline._agreement import Agreement, Ballot
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import (
    kjts,
)
from recsys_pipeline._input.reader import Read
from recsys_pipeline._input.source import Source
from recsys_pipeline._input.transfer import Transfer
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._streams import Staged

_logger = logging.getLogger("recsys_pipeline")


@dataclass(frozen=True)
class Leftover:
    """What was not trained on because another rank ran out of batches first.

    `counts` has one entry per rank; unless `exact`, they are lower bounds. `batches` yields this
    rank's.
    """

    counts: tuple[int, ...]
    exact: bool
    batches: Iterator[Any]

    def __str__(self) -> str:
        ranks = ", ".join(f"{n} on rank {rank}" for rank, n in enumerate(self.counts) if n)
        return f"{'' if self.exact else 'at least '}{sum(self.counts)} batches left over ({ranks})"


class Tally(NamedTuple):
    """What the ranks found at one position. Ranks are numbered from 1, so that 0 means none."""

    rank_with_batch: int
    rank_that_failed: int
    any_ended: int
    any_new_layout: int
    any_on_demand: int  # Some rank may not read its next batch before that is due.

    def is_step(self, training: bool) -> bool:
        stops = self.rank_that_failed or (training and self.any_ended)
        return bool(self.rank_with_batch) and not stops


@dataclass
class Position:
    """One place in the queue. Past the source's end, `read` is None."""

    read: Read | None
    ballot: Ballot
    padding: Staged | None = None
    prefetch: Prefetch | None = None

    @functools.cached_property
    def tally(self) -> Tally:
        return Tally(*self.ballot.result())

    @property
    def item(self) -> Staged | BaseException | None:
        return None if self.read is None else self.read.item

    @property
    def staged(self) -> Staged:
        staged = self.item if isinstance(self.item, Staged) else self.padding
        assert staged is not None
        return staged

    @property
    def is_real(self) -> bool:
        return isinstance(self.item, Staged)


def _layout(staged: Staged) -> list[Any]:
    """What must stay the same for the last step to say where this batch's ids are."""
    layout: list[Any] = []
    for path, node in staged.nodes.items():
        kind = _batch.kind_of(node)
        if kind is Kind.KJT:
            weighted, variable = node.weights_or_none() is None, node.variable_stride_per_key()
            empty = (sizes := kjts.bag_sizes(node)) is None or sizes.numel() == 0
            layout.append((path, tuple(node.keys()), weighted, variable, empty))
        elif kind is not Kind.CONSTANT:
            layout.append((path, kind))
    return layout


class Feed:
    """Reads two batches ahead. Each read is put to a vote, whose result is due a step later.

    If a rank's source cannot be read ahead, all ranks read each batch on demand, when it is due.
    """

    def __init__(
        self,
        source: Source,
        limit: int | None,
        transfer: Transfer,
        agreement: Agreement,
        device: torch.device,
    ) -> None:
        self._reads_left = math.inf if limit is None else limit
        source.start(is_only_rank=agreement.size == 1)
        self.leftover: Leftover | None = None
        self._source, self._transfer, self._agreement = source, transfer, agreement
        self._device = device
        self._queue: deque[Position] = deque()
        self._current: Position | None = None  # The one that ran last.
        self._layout: list[Any] | None = None
        self._dry = False
        self._evaluating = False

    def fill(self) -> None:
        """Read ahead as far as all ranks may."""
        while len(self._queue) < 2:
            last = self._queue[-1] if self._queue else self._current
            if last is None or last.tally.any_on_demand:
                return
            self._read()

    def _read(self) -> None:
        read = None if self._dry or not self._reads_left else self._source.take(self._transfer)
        item = None if read is None else read.item
        self._reads_left -= read is not None
        self._dry = not isinstance(item, Staged)
        new_layout = False
        if isinstance(item, Staged):
            previous, self._layout = self._layout, _layout(item)
            new_layout = previous != self._layout
        failed = isinstance(item, BaseException) and not isinstance(item, StopIteration)
        on_demand = not self._dry and self._reads_left > 0 and not self._source.may_read_ahead
        self._queue.append(Position(read, self._vote(failed, new_layout, on_demand)))

    def _vote(self, failed: bool, new_layout: bool, on_demand: bool) -> Ballot:
        number = self._agreement.rank + 1
        return self._agreement.cast(
            number * (not self._dry), number * failed, self._dry, new_layout, on_demand
        )

    def advance(self, training: bool) -> Position | None:
        """The position to run now, or None on every rank at once. After None, the feed is spent."""
        if not self._queue:
            self._read()
        self.fill()
        self._evaluating = False
        head = self._queue[0]
        tally = head.tally
        if tally.is_step(training) and (not tally.any_ended or self._keep_padding(head)):
            self._evaluating = not training
            self._current = self._use_head()
            return head
        if not head.is_real:
            self._use_head()
        if tally.rank_that_failed:
            if isinstance(head.item, BaseException) and not isinstance(head.item, StopIteration):
                raise head.item
            raise RuntimeError(f"rank {tally.rank_that_failed - 1} failed to load its next batch")
        if training and tally.rank_with_batch:
            self._report_leftover()
        return None

    def _use_head(self) -> Position:
        head = self._queue.popleft()
        if head.read is not None:
            head.read.mark_used()
        return head

    def goes_on(self, training: bool) -> bool:
        """Whether another step may follow the one that is running."""
        return not self._queue or self._queue[0].tally.is_step(training)

    def upcoming(self, current: Position, training: bool) -> Position | None:
        """The next position, if every rank may send its ids now."""
        if not self._queue or not self.goes_on(training):
            return None
        position = self._queue[0]
        if not position.is_real:
            # A rank that has run out repeats a batch, to serve its shards to the others. An empty
            # batch would be cheaper, but many models fail on one.
            position.padding = current.staged
        return None if position.tally.any_new_layout else position

    def finish_sending(self) -> None:
        """Wait for the next batch's ids. A gloo collective left under way can abort an exit."""
        if self._queue and (prefetch := self._queue[0].prefetch) is not None:
            prefetch.received_ids()

    def _keep_padding(self, head: Position) -> bool:
        """Whether an uneven evaluation goes on: the ranks with batches may have left its loop."""
        if not head.is_real and self._current is not None:
            head.padding = self._current.staged
        needs_batch = not head.is_real and head.padding is None
        anyone_left, anyone_needs_batch = self._agreement.cast(False, needs_batch).result()
        if anyone_needs_batch and not anyone_left:
            self._share_batch(head, lender=head.tally.rank_with_batch - 1, borrowing=needs_batch)
        return not anyone_left

    def _share_batch(self, head: Position, lender: int, borrowing: bool) -> None:
        batch = None
        if self._agreement.rank == lender:
            if head.staged.ready is not None:
                head.staged.ready.synchronize()
            batch = _batch.map_tensors(head.staged.batch, lambda each: each.to("cpu", copy=True))
        batch = self._agreement.broadcast(batch, lender)
        if borrowing:
            head.padding = self._transfer.stage(batch)

    def _report_leftover(self) -> None:
        may_read = not self._dry and self._reads_left and self._source.may_read_ahead
        if may_read and not self._source.held:
            self._queue.append(Position(self._source.take(self._transfer), Ballot((), None)))
        ran_out = not (self._queue and self._queue[0].is_real)
        self.close()
        count, exact = (0, True) if ran_out else self._source.count_remaining()
        self.leftover = Leftover(
            tuple(self._agreement.gather(count)),
            self._agreement.everyone(exact),
            iter(()) if ran_out else self._source.remaining(self._device),
        )
        if count or self._agreement.rank == 0:
            _logger.warning("Training ended when a rank ran out of batches: %s", self.leftover)

    def close(self) -> None:
        """Give the queued batches back to their source."""
        if self._evaluating:
            self._release_padding_ranks()
        self._evaluating = False
        reads = [position.read for position in self._queue if position.read is not None]
        self._source.held.extendleft(reversed(reads))
        self._queue.clear()

    def _release_padding_ranks(self) -> None:
        """Answer `_keep_padding` on the ranks that have run out of batches to evaluate."""
        assert self._current is not None
        if self._queue:
            tally = self._queue[0].tally
        elif self._current.tally.any_ended:  # They are waiting for the vote on the next batch.
            tally = Tally(*self._vote(failed=False, new_layout=False, on_demand=True).result())
        else:
            return
        if tally.is_step(training=False) and tally.any_ended:
            self._agreement.cast(True, False)
