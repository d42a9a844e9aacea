"""Run the host's collectives of a step on the first 2, 4, 8 and so on of the ranks."""

import functools
import operator
import pickle
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from recsys_tools._common.channel import Channel
from recsys_tools.bench.common import timing

_WARM_UP = 10
_VOTES, _MASKS = 5, 8
_SIZE_ROWS = 3  # The lengths, ids and samples that a lookup sends to each rank.


@dataclass(frozen=True)
class Settings:
    lookups: int
    work_us: int
    steps: int


class _Ours:
    """The pipeline's collectives. Each method starts one, and returns a function that waits."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._channel = Channel(dist.get_process_group_ranks(group))

    def vote(self, values: list[int]) -> Callable[[], list[int]]:
        return functools.partial(self._channel.wait, self._channel.start_reduce(values, max))

    def union(self, masks: list[int]) -> Callable[[], list[int]]:
        union = self._channel.start_reduce(masks, operator.or_)
        return functools.partial(self._channel.wait, union)

    def all_to_all(self, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
        return functools.partial(self._channel.wait, self._channel.start_all_to_all(rows))


class _Gloo:
    """The same methods, on gloo's own all-reduce and all-to-all."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self._group = group.rank(), group.size(), group

    def vote(self, values: list[int]) -> Callable[[], list[int]]:
        tensor = torch.tensor(values)
        return functools.partial(_read, self._group.allreduce(tensor, dist.ReduceOp.MAX), tensor)

    def union(self, masks: list[int]) -> Callable[[], list[int]]:
        tensor = torch.tensor(masks)
        return functools.partial(_read, self._group.allreduce(tensor, dist.ReduceOp.BOR), tensor)

    def all_to_all(self, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
        sent = torch.tensor(list(zip(*rows, strict=True)))
        received = torch.empty_like(sent)
        work = self._group.alltoall_base(received, sent, [], [])
        return functools.partial(_read, work, received.T)


def _read(work: dist.Work, tensor: torch.Tensor) -> list[Any]:
    work.wait()
    return tensor.tolist()


class _Steps:
    """The timed cases. Each does a step's other work once, and returns whether it was right."""

    def __init__(self, ranks: _Ours | _Gloo, settings: Settings) -> None:
        self._ranks, self._settings = ranks, settings
        rank, size = ranks.rank, ranks.size
        self._masks, self._union = [1 << rank % 63] * _MASKS, [(1 << min(size, 63)) - 1] * _MASKS
        self._sent = [[rank * size + other for other in range(size)]] * _SIZE_ROWS
        self._received = [[other * size + rank for other in range(size)]] * _SIZE_ROWS
        self._vote = ranks.vote([rank] * _VOTES)

    def graph_step(self) -> bool:
        return self.next_vote() & self.all_reduce()

    def eager_step(self) -> bool:
        is_right, lookups = self.next_vote(), range(self._settings.lookups)
        sizes = [self._ranks.all_to_all(self._sent) for _ in lookups]
        for _ in lookups:
            is_right &= self._ranks.vote([0])() == [0]
        self._work()
        return is_right & ([wait() for wait in sizes] == [self._received] * len(sizes))

    def all_reduce(self) -> bool:
        union = self._ranks.union(self._masks)()
        self._work()
        return union == self._union

    def all_to_all(self) -> bool:
        received = self._ranks.all_to_all(self._sent)()
        self._work()
        return received == self._received

    def next_vote(self) -> bool:
        """Wait for the previous step's vote, and start this step's."""
        highest = self._vote()
        self._vote = self._ranks.vote([self._ranks.rank] * _VOTES)
        return highest == [self._ranks.size - 1] * _VOTES

    def finish(self) -> None:
        self._vote()

    def _work(self) -> None:
        end = time.perf_counter() + self._settings.work_us / 1e6
        while time.perf_counter() < end:
            torch.empty(0)  # It releases the GIL, as a step's operators do.


def measure(settings: Settings) -> dict[int, dict[str, dict[str, float]]]:
    """Return the microseconds by number of ranks, by case, and by side: "ours" or "gloo"."""
    world = dist.get_world_size()
    results: dict[int, dict[str, dict[str, float]]] = {}
    for size in sorted({min(2 << power, world) for power in range(world.bit_length())}):
        group = dist.new_group(list(range(size)))
        for name, case in {
            "graph step": _Steps.graph_step,
            "eager step": _Steps.eager_step,
            "all-reduce": _Steps.all_reduce,
            "all-to-all": _Steps.all_to_all,
        }.items():
            for side, connect in {"ours": _Ours, "gloo": _Gloo}.items():
                median, is_right = 0.0, True
                if isinstance(group, dist.ProcessGroup):  # The other ranks sleep in the check.
                    median, is_right = _time(case, connect(group), settings)
                timing.require_on_every_rank(is_right, f"the {name} on {size} ranks")
                times = results.setdefault(size, {}).setdefault(name, {})
                times[side] = timing.highest([median]).item()
    return results


def _time(case: Callable[[_Steps], bool], ranks: Any, settings: Settings) -> tuple[float, bool]:
    """Return the median microseconds that `case` adds to a step, and whether it was right."""
    steps, times, is_right = _Steps(ranks, settings), [], True
    for _ in range(_WARM_UP + settings.steps):
        start = time.perf_counter()
        is_right &= case(steps)
        times.append((time.perf_counter() - start) * 1e6 - settings.work_us)
    steps.finish()
    return statistics.median(times[_WARM_UP:]), is_right


def packing_us(ranks: int) -> float:
    """Time what one round of our all-to-all does with a lookup's sizes, for `ranks` ranks."""
    slots = list(range(_SIZE_ROWS * ranks))
    times = timeit.repeat(lambda: slots[::2] + pickle.loads(pickle.dumps(slots[1::2])), number=20)
    return statistics.median(times) / 20 * 1e6
