"""The batches between the caller's iterator and the step.

A `BatchQueue` reads two batches ahead, and has the ranks vote on each so that all stop together.
When a loop ends early, the queued batches go back to their `Source`. `Sources` keeps them until
the same iterator is passed again, so none is lost and none reaches another iterator's pass.
"""

import contextlib
import functools
import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from recsys_monitoring import one_time_logger
from recsys_pipeline import _batch
from recsys_pipeline._agreement import Agreement, PendingVote
from recsys_pipeline._batch import Kind, StagedBatch
from recsys_pipeline._compat import data_loader, kjts
from recsys_pipeline._input.loading_thread import DataLoadingThread
from recsys_pipeline._input.reader import Read, Reader
from recsys_pipeline._input.transfer import Transfer
from recsys_pipeline._overlap.prefetch import Prefetch

_logger = logging.getLogger("recsys_pipeline")

# More unfinished built-in iterators than this suggest that the caller makes and drops them.
_MOST_OWNED_WITHOUT_WARNING = 8


class Source:
    """An iterator, preceded by the batches that were read from it and not used."""

    def __init__(
        self, iterator: Iterator[object], reader: Reader, length: int | None = None
    ) -> None:
        self.iterator, self.reader, self._unread = iterator, reader, length
        # A `DataLoadingThread` has read and staged its batches already.
        self._is_thread = type(iterator).__next__ is DataLoadingThread.__next__

    @property
    def may_read_ahead(self) -> bool:
        return self._is_thread or self.reader.may_read_ahead

    def was_rewound(self) -> bool:
        return self.reader.was_rewound(self.iterator)

    def start(self, is_only_rank: bool) -> None:
        """Prepare for a new queue. Drop unused batches if the iterator may have been rewound."""
        if self._is_thread:
            return
        if self.was_rewound() or not self.reader.detects_rewinds:
            self.reader.unused.clear()
        if not self.reader.unused:
            self.reader.start(self.iterator, uses_each_read=is_only_rank)

    def take(self, transfer: Transfer) -> Read:
        """Return the oldest unused read, or else read and stage a new batch."""
        if self.reader.unused:
            return self.reader.unused.popleft()
        if self._is_thread:
            return self.iterator._next_read()  # type: ignore[attr-defined]
        transfer.wait_for_last_copy()
        if self._unread is not None:
            self._unread -= 1
        return self.reader.read(self.iterator, transfer.stage)

    def count_remaining(self) -> tuple[int, bool]:
        """Return a lower bound on the number of batches left, and whether it is exact."""
        unused = self.reader.unused
        staged = sum(isinstance(read.item, StagedBatch) for read in unused)
        if unused and isinstance(unused[-1].item, StopIteration):
            return staged, True
        unread, iterator = self._unread, self.iterator
        if unread is None and (position := data_loader.loader_position(iterator)) is not None:
            length = _length(iterator)
            unread = None if length is None else length - position
        elif unread is None and hasattr(iterator, "__length_hint__"):
            with contextlib.suppress(TypeError):  # `itertools.repeat` may have no end.
                unread = int(iterator.__length_hint__())
        return (staged, False) if unread is None or unread < 0 else (staged + unread, True)

    def remaining(self, device: torch.device) -> Iterator[object]:
        """Yield the unused batches, which are on `device`, and then the rest of the iterator."""
        if self.was_rewound():
            self.reader.unused.clear()
        with contextlib.suppress(StopIteration):
            while self.reader.unused:
                yield self.reader.unused.popleft().use(device)
            while True:
                yield next(self.iterator)  # A `for` would call `__iter__`, which may rewind it.


def _length(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # It is a DataLoader over an IterableDataset.
        return None


class _Paused(NamedTuple):
    """An iterator that has unused batches, and that the caller may pass again."""

    get_iterator: Callable[[], object]  # A weak reference, unless `is_owned`.
    is_owned: bool
    reader: Reader

    def is_needed(self) -> bool:
        if self.is_owned:
            return any(not isinstance(read.item, StopIteration) for read in self.reader.unused)
        return self.get_iterator() is not None and bool(self.reader.unused)


class Sources:
    """Finds each iterator's `Source`, and keeps its unused batches between loops.

    An iterator is referred to weakly, so one that the caller drops is freed and its workers end.
    Built-in iterators (a list's, `map`, those of `itertools`) take no weak reference. We own such
    an iterator for as long as it has unused batches, or until `clear`.
    """

    def __init__(self) -> None:
        # Both are by the `id` of an iterator.
        self._in_use: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
        self._paused: dict[int, _Paused] = {}

    def of_iterator(self, iterator: Iterator[object]) -> Source:
        """Return the source of an iterator that the caller passed."""
        if (source := self._find(iterator)) is None:
            if not hasattr(iterator, "__next__"):
                raise TypeError(
                    f"expected an iterator, not a {type(iterator).__name__}: call iter() on it"
                    " once, or pass it to train() or evaluate()"
                )
            source = self._in_use[id(iterator)] = Source(iterator, Reader(iterator))
        return source

    def of_iterable(self, batches: Iterable[object]) -> Source:
        """Return the source of a new pass over `batches`."""
        iterator = iter(batches)
        if iterator is batches:
            return self.of_iterator(iterator)
        source = Source(iterator, Reader(iterator, batches), _length(batches))
        # A loader may return one iterator every time. Any other belongs to this pass alone.
        may_return = _takes_weak_references(iterator) or any(
            part is iterator for _, part in _batch.attributes(batches)
        )
        if may_return and source.reader.detects_rewinds:
            if (known := self._find(iterator)) is not None and not known.was_rewound():
                return known
            self._in_use[id(iterator)] = source
        return source

    def pause(self, source: Source) -> None:
        """Keep the unused batches of a source whose queue has closed, and free stale ones."""
        iterator = source.iterator
        if self._in_use.get(id(iterator)) is source:
            is_owned = not _takes_weak_references(iterator)
            get_iterator = (lambda: iterator) if is_owned else weakref.ref(iterator)
            self._paused[id(iterator)] = _Paused(get_iterator, is_owned, source.reader)
        self.drop_stale()
        if sum(paused.is_owned for paused in self._paused.values()) > _MOST_OWNED_WITHOUT_WARNING:
            one_time_logger("recsys_pipeline").warning(
                "The pipeline keeps over %d unfinished built-in iterators (a list's, map, islice)"
                " and the batches read ahead from them, in case they are passed again. If they will"
                " not be, pass limit=n or a generator instead, or call reset() to free them.",
                _MOST_OWNED_WITHOUT_WARNING,
            )

    def drop_stale(self) -> None:
        """Forget the iterators that were freed, or that have no unused batches left."""
        self._paused = {key: paused for key, paused in self._paused.items() if paused.is_needed()}

    def clear(self) -> None:
        self._in_use.clear()
        self._paused.clear()

    def _find(self, iterator: Iterator[object]) -> Source | None:
        if (source := self._in_use.get(key := id(iterator))) is None:
            paused = self._paused.get(key)
            if paused is not None and paused.get_iterator() is iterator:
                source = self._in_use[key] = Source(iterator, paused.reader)
        return source


def _takes_weak_references(iterator: object) -> bool:
    return type(iterator).__weakrefoffset__ != 0


@dataclass(frozen=True)
class Leftover:
    """The batches that were not trained on, because another rank ran out first.

    Attributes:
        counts: How many each rank has left.
        exact: False if `counts` are lower bounds, as for a generator, which is not drained.
        batches: An iterator over this rank's.
    """

    counts: tuple[int, ...]
    exact: bool
    batches: Iterator[Any]

    def __str__(self) -> str:
        ranks = ", ".join(f"{n} on rank {rank}" for rank, n in enumerate(self.counts) if n)
        return f"{'' if self.exact else 'at least '}{sum(self.counts)} batches left over ({ranks})"


class ReadStatus(NamedTuple):
    """The result of the ranks' vote on one read. Ranks count from 1 here, so that 0 means none."""

    rank_with_batch: int
    rank_that_failed: int
    any_ended: int
    any_new_layout: int
    any_on_demand: int  # Some rank may not read the batch after this one ahead of time.

    def is_step(self, training: bool) -> bool:
        """Return whether the ranks run a step. Training needs a batch on all, evaluation on one."""
        stops = self.rank_that_failed or (training and self.any_ended)
        return bool(self.rank_with_batch) and not stops


@dataclass
class QueueEntry:
    """One step's input on this rank."""

    read: Read | None  # None past the source's end or limit.
    vote: PendingVote
    filler: StagedBatch | None = None  # Runs in an evaluation if this rank has no batch of its own.
    prefetch: Prefetch | None = None

    @functools.cached_property
    def status(self) -> ReadStatus:
        """The result of the vote, which the first use waits for."""
        return ReadStatus(*self.vote.result())

    @property
    def item(self) -> StagedBatch | BaseException | None:
        return None if self.read is None else self.read.item

    @property
    def has_own_batch(self) -> bool:
        return isinstance(self.item, StagedBatch)

    @property
    def staged(self) -> StagedBatch:
        """The batch to run: this rank's own, or else the filler."""
        staged = self.item if isinstance(self.item, StagedBatch) else self.filler
        assert staged is not None
        return staged


def _layout(staged: StagedBatch) -> list[tuple[object, ...]]:
    """Describe where a batch has tensors. While that stays the same, so do its ids' paths."""
    layout: list[tuple[object, ...]] = []
    for path, node in staged.nodes.items():
        kind = _batch.kind_of(node)
        if kind is Kind.KJT:
            unweighted, variable = node.weights_or_none() is None, node.variable_stride_per_key()
            empty = (sizes := kjts.bag_sizes(node)) is None or sizes.numel() == 0
            layout.append((path, tuple(node.keys()), unweighted, variable, empty))
        elif kind is Kind.TENSOR:
            layout.append((path,))
    return layout


class BatchQueue:
    """Reads two batches ahead for one uninterrupted run of steps over one source.

    The ranks vote on each read, and wait for the result a step later. If any rank's source cannot
    be read ahead, all ranks read on demand. Every rank must make the same calls.
    """

    def __init__(
        self,
        source: Source,
        limit: int | None,
        transfer: Transfer,
        agreement: Agreement,
        device: torch.device,
    ) -> None:
        source.start(is_only_rank=agreement.size == 1)
        self.source = source
        self.leftover: Leftover | None = None
        self._transfer, self._agreement, self._device = transfer, agreement, device
        self._reads_left = math.inf if limit is None else limit
        self._entries: deque[QueueEntry] = deque()
        self._current: QueueEntry | None = None  # The entry that is running, or ran last.
        self._layout: list[tuple[object, ...]] | None = None
        self._has_ended = self._is_evaluating = False

    def fill(self) -> None:
        """Read ahead as far as all ranks may."""
        while len(self._entries) < 2:
            last = self._entries[-1] if self._entries else self._current
            if last is None or last.status.any_on_demand:
                return
            self._read()

    def _read(self) -> None:
        read = None if self._has_ended or not self._reads_left else self.source.take(self._transfer)
        item = None if read is None else read.item
        self._reads_left -= read is not None
        self._has_ended = not isinstance(item, StagedBatch)
        new_layout = False
        if isinstance(item, StagedBatch):
            previous, self._layout = self._layout, _layout(item)
            new_layout = previous != self._layout
        failed = isinstance(item, BaseException) and not isinstance(item, StopIteration)
        on_demand = not self._has_ended and self._reads_left > 0 and not self.source.may_read_ahead
        self._entries.append(QueueEntry(read, self._vote(failed, new_layout, on_demand)))

    def _vote(self, failed: bool, new_layout: bool, on_demand: bool) -> PendingVote:
        number, ended = self._agreement.rank + 1, self._has_ended
        return self._agreement.vote(
            number * (not ended), number * failed, ended, new_layout, on_demand
        )

    def advance(self, training: bool) -> QueueEntry | None:
        """Return the entry to run now, or None on every rank at once when the pass has ended.

        If reading the entry failed on any rank, raise on every rank.
        """
        if not self._entries:
            self._read()
        self.fill()
        self._is_evaluating = False
        head = self._entries[0]
        status = head.status
        if status.is_step(training) and (not status.any_ended or self._continue_with_filler(head)):
            self._is_evaluating = not training
            self._current = self._use_head()
            return head
        if not head.has_own_batch:
            self._use_head()
        if status.rank_that_failed:
            if isinstance(head.item, BaseException) and not isinstance(head.item, StopIteration):
                raise head.item
            raise RuntimeError(f"rank {status.rank_that_failed - 1} failed to load its next batch")
        if training and status.rank_with_batch:
            self._report_leftover()
        return None

    def _use_head(self) -> QueueEntry:
        head = self._entries.popleft()
        if head.read is not None:
            head.read.mark_used()
        return head

    def may_continue(self, training: bool) -> bool:
        """Return whether another step may follow the one that is running."""
        return not self._entries or self._entries[0].status.is_step(training)

    def upcoming(self, current: QueueEntry, training: bool) -> QueueEntry | None:
        """Return the entry after `current`, if every rank can start its input dist now."""
        if not self._entries or not self.may_continue(training):
            return None
        entry = self._entries[0]
        if not entry.has_own_batch:
            # A rank that has run out repeats a batch, to serve its shards to the others. An empty
            # batch would be cheaper, but many models fail on one.
            entry.filler = current.staged
        return None if entry.status.any_new_layout else entry

    def wait_for_input_dist(self) -> None:
        """Wait for the next batch's ids. A gloo collective still in flight can abort an exit."""
        if self._entries and (prefetch := self._entries[0].prefetch) is not None:
            prefetch.received_ids()

    def _continue_with_filler(self, head: QueueEntry) -> bool:
        """Give `head` a filler batch if it needs one. False if any rank has left its loop."""
        if not head.has_own_batch and self._current is not None:
            head.filler = self._current.staged
        needs_batch = not head.has_own_batch and head.filler is None
        anyone_left, anyone_needs_batch = self._agreement.vote(False, needs_batch).result()
        if anyone_needs_batch and not anyone_left:
            self._share_batch(head, lender=head.status.rank_with_batch - 1, borrowing=needs_batch)
        return not anyone_left

    def _share_batch(self, head: QueueEntry, lender: int, borrowing: bool) -> None:
        batch = None
        if self._agreement.rank == lender:
            if head.staged.copied is not None:
                head.staged.copied.synchronize()
            batch = _batch.map_tensors(head.staged.batch, lambda t: t.to("cpu", copy=True))
        batch = self._agreement.broadcast(batch, lender)
        if borrowing:
            head.filler = self._transfer.stage(batch)

    def _report_leftover(self) -> None:
        may_read = not self._has_ended and self._reads_left and self.source.may_read_ahead
        if may_read and not self.source.reader.unused:  # It may reach the end, for an exact count.
            read = self.source.take(self._transfer)
            self._entries.append(QueueEntry(read, PendingVote((), None)))
        ran_out = not (self._entries and self._entries[0].has_own_batch)
        self.close()
        count, exact = (0, True) if ran_out else self.source.count_remaining()
        self.leftover = Leftover(
            tuple(self._agreement.gather(count)),
            self._agreement.everyone(exact),
            iter(()) if ran_out else self.source.remaining(self._device),
        )
        if count or self._agreement.rank == 0:
            _logger.warning("Training ended when a rank ran out of batches: %s", self.leftover)

    def close(self) -> None:
        """Give the queued batches back to their source."""
        if self._is_evaluating:
            self._release_filler_ranks()
        self._is_evaluating = False
        reads = [entry.read for entry in self._entries if entry.read is not None]
        self.source.reader.unused.extendleft(reversed(reads))
        self._entries.clear()

    def _release_filler_ranks(self) -> None:
        """Tell the ranks that wait in `_continue_with_filler` that this one has left its loop."""
        assert self._current is not None
        if self._entries:
            status = self._entries[0].status
        elif self._current.status.any_ended:  # They are waiting for the vote on the next read.
            vote = self._vote(failed=False, new_layout=False, on_demand=True)
            status = ReadStatus(*vote.result())
        else:
            return
        if status.is_step(training=False) and status.any_ended:
            self._agreement.vote(True, False)
