"""Times several deferred passes and their step beside as many ordinary steps."""

import functools
import gc
from dataclasses import dataclass

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
from recsys_tools.bench.tbe import timing
from recsys_tools.bench.tbe.batches import join_batches, make_batches
from recsys_tools.bench.tbe.measure import build, require_same_tables, take_step
from recsys_tools.bench.tbe.workloads import Workload


@dataclass(frozen=True)
class Accumulation:
    """Times of all the passes of one update: device time, or wall time on a CPU."""

    name: str
    fbgemm_ms: float  # As many ordinary steps, at its default settings.
    ordinary_ms: float
    deferred_ms: float
    clipped_ms: float  # Deferred, with a norm and a scale before the step.
    peak_bytes: int | None


def measure_accumulation(workload: Workload, device: torch.device, passes: int) -> Accumulation:
    batches = make_batches(workload, device)
    group = [batches[number % len(batches)] for number in range(passes)]
    ours = build(TableBatchedEmbeddingBags, workload, device)
    updates = defer_updates(ours)

    def deferred(clips: bool, _number: int) -> None:
        for batch in group:
            take_step(ours, batch)
        if clips:
            updates.scale_gradients(1 / updates.grad_norm())
        updates.step()
        updates.zero_grad()

    def ordinary(_number: int) -> None:
        for batch in group:
            take_step(other, batch)

    other = build(SplitTableBatchedEmbeddingBagsCodegen, workload, device)
    deferred(False, 0)
    take_step(other, join_batches(workload, group))
    require_same_tables(workload, ours, other)
    (fbgemm_ms,) = _times([ordinary], device)
    other = None
    gc.collect()  # Two copies of the tables may be all that fits.
    other = build(TableBatchedEmbeddingBags, workload, device)

    steps: list[timing.Step] = [ordinary, *(functools.partial(deferred, c) for c in (False, True))]
    ordinary_ms, deferred_ms, clipped_ms = _times(steps, device)
    peak = timing.peak_bytes(steps[1]) if device.type == "cuda" else None
    return Accumulation(workload.name, fbgemm_ms, ordinary_ms, deferred_ms, clipped_ms, peak)


def _times(steps: list[timing.Step], device: torch.device) -> list[float]:
    for step in steps * 2:
        step(0)
    if device.type == "cpu":
        return timing.wall_ms(steps, device)
    return [timing.device_ms(step, steps=1) for step in steps]
