"""Seeded input batches for a workload, and the memory traffic that no kernel can avoid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys_tools.bench.tbe.workloads import Workload

# More than one, so that no batch finds its own rows in the cache.
BATCHES = 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    grad: Tensor


def make_batches(workload: Workload, device: torch.device, count: int = BATCHES) -> list[Batch]:
    generator = torch.Generator(device).manual_seed(0)
    shape = (count, workload.batch)
    lengths, ids = [], []
    for rows, bag in zip(workload.rows, workload.bags, strict=True):
        low, high = (0, 2 * bag) if workload.ragged else (bag, bag)
        lengths.append(torch.randint(low, high + 1, shape, generator=generator, device=device))
        counts = lengths[-1].sum(1).tolist()
        ids.append(_draw_rows(rows, workload.zipf, sum(counts), generator).split(counts))

    batches: list[Batch] = []
    for number in range(count):
        indices = torch.cat([table[number] for table in ids])
        ends = torch.cat([table[number] for table in lengths]).cumsum(0)
        weights = torch.rand(len(indices), generator=generator, device=device)
        size = (workload.batch, sum(workload.dims))
        if workload.pooling == "none":
            size = (len(indices), workload.dims[0])
        if number >= BATCHES and len(batches[number - BATCHES].grad) >= size[0]:
            grad = batches[number - BATCHES].grad[: size[0]]  # Only the ids must be fresh.
        else:
            grad = torch.randn(size, generator=generator, device=device)
            grad = grad.to(DTYPES[workload.output])
        offsets = torch.cat([ends.new_zeros(1), ends])
        batches.append(Batch(indices, offsets, weights if workload.weighted else None, grad))
    return batches


def join_batches(workload: Workload, batches: list[Batch]) -> Batch:
    """Concatenate batches into one."""
    counts = [batch.offsets[:: workload.batch].diff().tolist() for batch in batches]

    def by_table(tensors: list[Any]) -> Tensor:
        parts = (each.split(sizes) for each, sizes in zip(tensors, counts, strict=True))
        return torch.cat([part for table in zip(*parts, strict=True) for part in table])

    indices, offsets, weights, grads = map(list, zip(*batches, strict=True))
    ends = (
        torch.cat([each.diff().view(-1, workload.batch) for each in offsets], 1).view(-1).cumsum(0)
    )
    return Batch(
        by_table(indices),
        torch.cat([ends.new_zeros(1), ends]),
        by_table(weights) if workload.weighted else None,
        by_table(grads) if workload.pooling == "none" else torch.cat(grads),
    )


def _draw_rows(rows: int, zipf: float, count: int, generator: torch.Generator) -> Tensor:
    """Draw ids. The k-th most popular row, at a random index, has a weight of k ** -zipf."""
    device = generator.device
    if zipf == 0:
        return torch.randint(rows, (count,), generator=generator, device=device)
    shares = torch.arange(1, rows + 1, dtype=torch.float64, device=device).pow_(-zipf).cumsum_(0)
    draws = torch.rand(count, dtype=torch.float64, generator=generator, device=device)
    ranks = torch.searchsorted(shares, draws * shares[-1]).clamp_(max=rows - 1)
    return torch.randperm(rows, generator=generator, device=device)[ranks]


def compulsory_bytes(workload: Workload, batch: Batch) -> int:
    """Count the bytes that a step must move, without optimizer state.

    They are the ids, the output and its gradient, and two reads and a write of each distinct row.
    """
    starts = batch.offsets[:: workload.batch].tolist()
    elements = sum(
        len(batch.indices[start:stop].unique()) * dim
        for start, stop, dim in zip(starts, starts[1:], workload.dims, strict=False)
    )
    row_bytes = elements * DTYPES[workload.precision].itemsize
    return batch.indices.nbytes + 2 * batch.grad.nbytes + 3 * row_bytes
