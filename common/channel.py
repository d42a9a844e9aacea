"""Host collectives on Python values that take ceil(log2(ranks)) hops, over the shared gloo backend.

Every collective has the same rounds: in round i, a rank sends to the rank 2**i after it and
receives from the rank 2**i before it. So collectives in flight together share one message a round.

Starting a collective only queues it, and a caller that waits runs the rounds itself: a thread would
compete with training for the GIL at every message. A thread steps in only for a collective that
stays queued for several milliseconds, since other ranks may be waiting for it.
"""

import contextlib
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from .gloo import shared_gloo, timeout_of

T = TypeVar("T")
# Yields what to send in each round, is sent what arrived in that round, and returns the result.
Rounds = Generator[Any, Any, T]
# After how many seconds of waiting to call a function, and that function.
Alarm = tuple[float, Callable[[], None]]

# Gloo needs a buffer before it knows a message's length. A longer message takes a second trip.
_BUFFER_BYTES = 64 << 10
_TICK_SECONDS = 0.005
_IDLE_SECONDS = 1.0
# How long a process that is exiting waits for the others to join a collective that it started.
_EXIT_SECONDS = 10.0
_UNUSED_TAG = 0


class Collective(Generic[T]):
    """A collective that this rank has started. `Channel.wait` gives its result."""

    result: T

    def __init__(self, rounds: Rounds[T]) -> None:
        self.is_done = False
        self.sends: list[dist.Work] = []
        self._rounds = rounds
        self.advance(None)

    def advance(self, received: object) -> None:
        """Take in one round's value, and set `outgoing` for the next round, or else `result`."""
        try:
            self.outgoing = self._rounds.send(received)
        except StopIteration as end:
            self.result = end.value


class Channel:
    """An ordered series of collectives among some ranks, independent of every other channel's.

    The constructor is collective among `ranks` only. They must start the same collectives in the
    same order, and one thread at a time may wait. After a failure, every wait raises.

    Args:
        ranks: Global ranks, with this one among them. None stands for this process alone, and needs
            no process group.
        timeout: How long to wait for another rank. By default, as long as the default group does.
    """

    def __init__(self, ranks: Sequence[int] | None, timeout: timedelta | None = None) -> None:
        self.rank, self.size = (ranks.index(dist.get_rank()), len(ranks)) if ranks else (0, 1)
        self._distances = [1 << i for i in range((self.size - 1).bit_length())]
        self._links: list[_Link] = []
        self._unsent: deque[Collective[Any]] = deque()
        self._unfinished: deque[Collective[Any]] = deque()
        self._running, self._watching = threading.Lock(), threading.Lock()
        self._is_awaited = False
        self._alarm: Alarm | None = None
        self._started_at = self._awaited_at = 0.0
        self._error: BaseException | None = None
        if ranks and self.size > 1:
            targets = [ranks[(self.rank + distance) % self.size] for distance in self._distances]
            sources = [ranks[self.rank - distance] for distance in self._distances]
            self._peers = _Peers(sorted({*targets, *sources}), timeout)
            self._links = [_Link(self._peers, *pair) for pair in zip(targets, sources, strict=True)]

    def start_reduce(self, values: list[T], combine: Callable[[T, T], T]) -> Collective[list[T]]:
        """Start combining each value over the ranks, by dissemination.

        A rank's value may be counted twice, so `combine` must be idempotent, as `max` is.
        """

        def rounds(values: list[T]) -> Rounds[list[T]]:
            for _ in self._distances:
                values = list(map(combine, values, (yield from _swap(values))))
            return values

        return self._start(rounds(values))

    def start_all_to_all(self, rows: Sequence[list[T]]) -> Collective[list[list[T]]]:
        """Start sending each rank its column of `rows`, by Bruck's algorithm.

        `rows` has shape (any, ranks). So has the result, whose column r came from rank r.
        """
        count, padding = len(rows), [None] * (2 ** len(self._distances) - self.size)
        slots: list[Any] = []
        for row in rows:
            slots += row[self.rank :] + row[: self.rank] + padding

        def rounds(slots: list[T]) -> Rounds[list[list[T]]]:
            # A row's value i must travel i ranks: one hop for each bit of i. Each round sends the
            # values whose index is odd, and rotates that bit to the top, which ends in a transpose.
            for _ in self._distances:
                slots = slots[::2] + (yield from _swap(slots[1::2]))
            return [self._by_rank(slots[row::count][: self.size]) for row in range(count)]

        return self._start(rounds(slots))

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""

        def rounds(known: list[bytes]) -> Rounds[list[bytes]]:
            for distance in self._distances:
                known = known + (yield known[: self.size - distance])
            return self._by_rank(known)

        if self.size == 1:
            return [value]
        return list(map(pickle.loads, self.wait(self._start(rounds([pickle.dumps(value)])))))

    def broadcast(self, value: T, source: int) -> T:
        """Return the `value` of rank `source`, which travels down a binomial tree."""
        offset = (self.rank - source) % self.size

        def rounds(data: bytes) -> Rounds[bytes]:
            for distance in self._distances:
                received = yield data if offset + distance < self.size else b""
                data = data or received
            return data

        if self.size == 1:
            return value
        data = self.wait(self._start(rounds(b"" if offset else pickle.dumps(value))))
        return pickle.loads(data) if offset else value

    def wait(self, collective: Collective[T], alarm: Alarm | None = None) -> T:
        """Return the collective's result. Another thread calls `alarm`'s function if it is late."""
        try:
            self._awaited_at, self._alarm, self._is_awaited = time.monotonic(), alarm, True
            if not collective.is_done:
                self._finish(collective)
        finally:
            self._alarm, self._is_awaited = None, False
        return collective.result

    @contextlib.contextmanager
    def allowing(self, time: timedelta) -> Iterator[None]:
        """Add `time` to the timeout during the block. It needs several ranks."""
        self._peers.timeout += time
        try:
            yield
        finally:
            self._peers.timeout -= time

    def _by_rank(self, by_distance: list[T]) -> list[T]:
        """Reorder a list whose item i came from the rank i before this one."""
        return by_distance[self.rank :: -1] + by_distance[: self.rank : -1]

    def _start(self, rounds: Rounds[T]) -> Collective[T]:
        collective = Collective(rounds)
        if self.size == 1:
            collective.is_done = True
            return collective
        self._started_at = time.monotonic()
        self._unsent.append(collective)
        self._unfinished.append(collective)
        if self._watching.acquire(blocking=False) and not _start_thread(self._watch):
            self._watching.release()
            self._finish(collective)
        return collective

    def _finish(self, collective: Collective[Any]) -> None:
        with self._running:
            while not collective.is_done:
                if self._error is not None:
                    raise RuntimeError(f"a host collective failed: {self._error!r}")
                try:
                    self._finish_oldest()
                except BaseException as error:
                    self._error = error
                    # Ranks that have no link to a dead one learn of it this way. An exception from
                    # a signal handler leaves the connections open, for a last checkpoint.
                    if isinstance(error, RuntimeError):
                        self._peers.disconnect()
                    raise

    def _finish_oldest(self) -> None:
        """Run the oldest collective's rounds, and take later ones as far as they get with it.

        It never blocks on a later one, which other ranks may not start until this call returns.
        """
        oldest = self._unfinished[0]
        ready = [self._unsent.popleft() for _ in range(len(self._unsent))]
        for link in self._links:  # Gloo sends nothing until it hears that a buffer is waiting.
            link.expect(len(ready))
        for link in self._links:
            if ready:
                link.send(ready)
            if link.waiting and link.waiting[0] is oldest and not link.arrived:
                link.receive()
            ready = link.deliver()
        for collective in ready:
            for work in collective.sends:  # Dropping a send, or exiting, would cancel it.
                work.wait(self._peers.timeout)
            collective.sends.clear()
            collective.is_done = True
            self._unfinished.popleft()

    def _watch(self) -> None:
        """Watch the collectives until there have been none for a while, or Python is exiting."""
        while True:
            self._watch_until_idle()
            self._watching.release()
            # One may have started just before the release.
            if self._error or not self._unfinished or not self._watching.acquire(blocking=False):
                return

    def _watch_until_idle(self) -> None:
        """Ring alarms, and give a neglected collective a thread. This one never blocks in gloo."""
        seen, seen_at, helped = None, 0.0, None
        while self._error is None:
            time.sleep(_TICK_SECONDS)
            now, is_exiting = time.monotonic(), not threading.main_thread().is_alive()
            try:
                oldest = self._unfinished[0]
            except IndexError:
                if is_exiting or now - self._started_at > _IDLE_SECONDS:
                    return
                continue
            if oldest is not seen:
                seen, seen_at = oldest, now
            elif self._is_awaited:
                if (alarm := self._alarm) and now - self._awaited_at > alarm[0]:
                    self._alarm = None
                    alarm[1]()
            elif oldest is not helped:
                helped = oldest
                if not _start_thread(self._finish_quietly, oldest):
                    self._finish_quietly(oldest)
            elif is_exiting and now - seen_at > _EXIT_SECONDS:
                self._peers.disconnect()

    def _finish_quietly(self, collective: Collective[Any]) -> None:
        with contextlib.suppress(Exception):  # The next `wait` raises it.
            self._finish(collective)


def _swap(values: list[T]) -> Rounds[list[T]]:
    """Run one round, in which every rank sends equally many values."""
    received = yield values
    if not isinstance(received, list) or len(received) != len(values):
        raise RuntimeError("the ranks have started different collectives")
    return received


def _start_thread(target: Callable[..., None], *args: object) -> bool:
    """Start a thread, or return False if Python can start no more."""
    if sys.is_finalizing():
        return False
    try:
        # A daemon thread that returned from gloo while Python exits would abort the process.
        threading.Thread(target=target, args=args, name="host collectives", daemon=False).start()
    except RuntimeError:
        return False
    return True


class _Peers:
    """A channel's connections to other ranks, each with a tag that no other channel has."""

    def __init__(self, ranks: list[int], timeout: timedelta | None) -> None:
        shared, own = shared_gloo(), dist.get_rank()
        assert dist.group.WORLD is not None
        self.timeout = timeout or timeout_of(dist.group.WORLD)
        # Two ranks open their common channels in the same order, so they count alike.
        shared.last_tags.update(ranks)
        self._backend, self._tags = shared.backend, {r: shared.last_tags[r] for r in ranks}
        # Gloo would wait for a missing rank with the world's timeout, and block other channels.
        for rank, tag in self._tags.items():
            shared.store.set(f"{own} to {rank}, tag {tag}", "")
        keys = [f"{rank} to {own}, tag {tag}" for rank, tag in self._tags.items()]
        shared.store.wait(keys, self.timeout)
        # A pair's first message blocks until both ends connect. In ascending order, none deadlocks.
        greetings = [start(_tensor(b"0"), r) for r in ranks for start in (self.receive, self.send)]
        for work in greetings:
            work.wait(self.timeout)

    def send(self, data: torch.Tensor, rank: int) -> dist.Work:
        return self._backend.send([data], rank, self._tags[rank])

    def receive(self, buffer: torch.Tensor, rank: int) -> dist.Work:
        return self._backend.recv([buffer], rank, self._tags[rank])

    def disconnect(self) -> None:
        """Close all of this rank's connections, which fails every wait on them at both ends."""
        for rank in self._tags:  # Gloo has no call for it, but does it when a wait times out.
            with contextlib.suppress(RuntimeError):
                work = self._backend.recv([_tensor(b"0")], rank, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


class _Link:
    """One round's messages. Each is a pickled list, with a value for each of some collectives.

    Attributes:
        waiting: The collectives that have sent this round's value and need the source's.
        arrived: The source's values that no collective has taken yet, in the same order.
    """

    def __init__(self, peers: _Peers, target: int, source: int) -> None:
        self.waiting: deque[Collective[Any]] = deque()
        self.arrived: deque[object] = deque()
        self._peers, self._target, self._source = peers, target, source
        self._bytes = bytearray(_BUFFER_BYTES)
        self._buffer = torch.frombuffer(self._bytes, dtype=torch.uint8)
        self._receiving: dist.Work | None = None
        self._expected = 0  # Negative while the source is ahead of this rank.

    def expect(self, count: int) -> None:
        """Expect `count` more values, and start receiving if any is still to come."""
        self._expected += count
        if self._expected > 0 and self._receiving is None:
            self._receiving = self._peers.receive(self._buffer, self._source)

    def send(self, collectives: list[Collective[Any]]) -> None:
        """Start sending the collectives' values. A long message is preceded by its length."""
        data = pickle.dumps([collective.outgoing for collective in collectives])
        for part in [data] if len(data) <= _BUFFER_BYTES else [pickle.dumps(len(data)), data]:
            collectives[0].sends.append(self._peers.send(_tensor(part), self._target))
        self.waiting += collectives

    def receive(self) -> None:
        """Wait for one message."""
        assert self._receiving is not None
        self._receiving.wait(self._peers.timeout)
        self._receiving, message = None, pickle.loads(self._bytes)
        if isinstance(message, int):
            data = bytearray(message)
            buffer = torch.frombuffer(data, dtype=torch.uint8)
            self._peers.receive(buffer, self._source).wait(self._peers.timeout)
            message = pickle.loads(data)
        self.arrived += message
        self._expected -= len(message)

    def deliver(self) -> list[Collective[Any]]:
        """Give the arrived values to their collectives, and return those collectives."""
        served = []
        while self.waiting and self.arrived:
            served.append(collective := self.waiting.popleft())
            collective.advance(self.arrived.popleft())
        return served


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
