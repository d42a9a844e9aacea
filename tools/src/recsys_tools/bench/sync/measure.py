"""Check, then time, the sync; and measure what tracking costs and what full sharding frees."""

import collections
import functools
import gc
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from recsys_tools.bench.common import timing
from recsys_tools.bench.common.traffic import Traffic
from recsys_tools.bench.sync.gradients import Draw, GradientSync, measure_gradients
from recsys_tools.bench.sync.workload import Kind, Settings, Workload

_STEP_PAIRS_A_REPEAT = 30


@dataclass(frozen=True)
class Comparison:
    """The busiest rank's counts, and the median of the slowest rank's times."""

    between_syncs: str
    rows: int
    collectives: int
    nbytes: int
    dense_nbytes: int
    ms: float
    stock_ms: float
    in_place_ms: float


@dataclass(frozen=True)
class Report:
    comparisons: list[Comparison]
    step_ms: float
    tracking_ms: float
    table_bytes: int
    freed_bytes: int
    gradients: list[GradientSync]


def measure(settings: Settings) -> Report:
    cases: list[tuple[str, Draw]] = [
        (f"{steps} step" + "s" * (steps > 1), functools.partial(_random_batches, steps))
        for steps in settings.steps
    ]
    cases += [(f"{p:g}% of rows", functools.partial(_touching, p)) for p in settings.percents]
    workload = Workload(settings)

    def train(draw: Draw) -> None:
        for batch in draw(workload):
            workload.step(batch)

    train(functools.partial(_random_batches, 2))
    workload.model.sync()
    comparisons = [
        _compare(workload, title, functools.partial(train, draw), settings) for title, draw in cases
    ]
    step_ms, tracking_ms = _tracking(workload, settings.repeats * _STEP_PAIRS_A_REPEAT)
    table_bytes, freed_bytes = _memory(settings)
    gc.collect()
    gradients = measure_gradients(settings, cases)
    return Report(comparisons, step_ms, tracking_ms, table_bytes, freed_bytes, gradients)


def _random_batches(steps: int, workload: Workload) -> Iterator[KeyedJaggedTensor]:
    return (workload.random_batch() for _ in range(steps))


def _touching(percent: float, workload: Workload) -> Iterator[KeyedJaggedTensor]:
    yield workload.batch_touching(percent)


def _compare(
    workload: Workload, title: str, train: Callable[[], None], settings: Settings
) -> Comparison:
    model, replicas, tensors = workload.model, workload.replicas, workload.tensors()
    every = [tensor for kind in tensors for tensor in kind]

    def stock() -> None:
        """Make the calls of `DMPCollection.sync`. That class cannot be built on a CPU."""
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = dist.ReduceOp.AVG
        for kind in tensors:
            replicas.allreduce_coalesced([tensor.data for tensor in kind], options).wait()

    def in_place(targets: list[torch.Tensor] = every) -> None:
        for tensor in targets:
            dist.all_reduce(tensor.data, dist.ReduceOp.AVG, replicas)

    train()
    expected = [tensor.clone() for tensor in every]
    in_place(expected)
    with Traffic() as traffic:
        rows = model.sync().rows
    right = all(map(functools.partial(torch.allclose, atol=1e-10), every, expected))
    timing.require_on_every_rank(right, f"the sync after {title}")
    del expected

    times = []
    for _ in range(settings.repeats):
        train()
        times.append([timing.milliseconds(sync) for sync in (model.sync, stock, in_place)])
        # Averaging equal rows can still round them, which the next sync would take for a write.
        model.sync()
    counts = [rows, traffic.collectives, traffic.nbytes, sum(tensor.nbytes for tensor in every)]
    medians = timing.highest(times).quantile(0.5, dim=0).tolist()
    return Comparison(title, *timing.highest(counts).long().tolist(), *medians)


def _tracking(workload: Workload, pairs: int) -> tuple[float, float]:
    """Time a step without the hooks that record rows, and what they add. It spoils the model."""
    hooks = [tbe._forward_hooks for tbe in workload.tbes]

    def time_step(tracked: bool) -> float:
        for tbe, its_hooks in zip(workload.tbes, hooks, strict=True):
            tbe._forward_hooks = its_hooks if tracked else collections.OrderedDict()
        return timing.milliseconds(functools.partial(workload.step, workload.random_batch()))

    times = []
    for pair in range(pairs):
        order = (False, True) if pair % 2 else (True, False)
        by_tracked = {tracked: time_step(tracked) for tracked in order}
        times.append([by_tracked[False], by_tracked[True]])
    plain, tracked = timing.highest(times).T
    return statistics.median(plain.tolist()), statistics.median((tracked - plain).tolist())


def _memory(settings: Settings) -> tuple[int, int]:
    """Return the size of a rank's tables, and the least that any rank frees when fully sharded."""
    workload = Workload(settings, Kind.fully_sharded)
    table_bytes = sum(table.nbytes for table in workload.tensors()[0])
    workload.step(workload.random_batch())
    batch = workload.random_batch()
    gc.collect()
    before = _allocated_bytes()
    loss = workload.model(batch)
    grown = _allocated_bytes() - before
    loss.backward()
    return table_bytes, -int(timing.highest([grown]).item())


def _allocated_bytes() -> int:
    if timing.my_device().type == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
