"""Seeded input batches for a workload, and the memory traffic that no kernel can avoid."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys_tools.bench.tbe.workloads import Call, Workload

# More than one, so that no batch finds its own rows in the cache.
BATCHES = 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    grad: Tensor | None  # None in an evaluation.
    sizes: list[list[int]] | None = None  # In a variable batch, each feature's.


def make_batches(workload: Workload, device: torch.device, count: int = BATCHES) -> list[Batch]:
    generator = torch.Generator(device).manual_seed(0)
    sizes, lengths, ids = workload.batch_sizes, [], []
    for rows, bag, size in zip(workload.rows, workload.bags, sizes, strict=True):
        low, high = (0, 2 * bag) if workload.ragged else (bag, bag)
        drawn = torch.randint(low, high + 1, (count, size), generator=generator, device=device)
        lengths.append(drawn)
        counts = drawn.sum(1).tolist()
        ids.append(_draw_rows(rows, workload.zipf, sum(counts), generator).split(counts))

    is_variable = workload.call is Call.variable_batch
    batches: list[Batch] = []
    grads: list[Tensor] = []
    for number in range(count):
        indices = torch.cat([table[number] for table in ids])
        ends = torch.cat([table[number] for table in lengths]).cumsum(0)
        weights = torch.rand(len(indices), generator=generator, device=device)
        shape = [workload.batch, sum(workload.dims)]
        if workload.pooling == "none":
            shape = [len(indices), workload.dims[0]]
        elif is_variable:
            shape = [sum(size * dim for size, dim in zip(sizes, workload.dims, strict=True))]
        if number >= BATCHES and len(grads[number - BATCHES]) >= shape[0]:
            grads.append(grads[number - BATCHES][: shape[0]])  # Only the ids must be fresh.
        else:
            grad = torch.randn(shape, generator=generator, device=device)
            grads.append(grad.to(DTYPES[workload.output]))
        weights.requires_grad_(workload.call is Call.weight_gradients)
        batches.append(
            Batch(
                indices,
                torch.cat([ends.new_zeros(1), ends]),
                weights if workload.weighted else None,
                None if workload.call is Call.evaluation else grads[-1],
                [[size] for size in sizes] if is_variable else None,
            )
        )
    return batches


def join_batches(workload: Workload, batches: list[Batch]) -> Batch:
    """Concatenate batches into one."""
    counts = [batch.offsets[:: workload.batch].diff().tolist() for batch in batches]

    def by_table(tensors: list[Any]) -> Tensor:
        parts = (each.split(sizes) for each, sizes in zip(tensors, counts, strict=True))
        return torch.cat([part for table in zip(*parts, strict=True) for part in table])

    indices, offsets, weights, grads, _ = map(list, zip(*batches, strict=True))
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


def first_bags(workload: Workload) -> list[int]:
    """Return the number of each feature's first bag, and then the count of all bags."""
    return list(accumulate(workload.batch_sizes, initial=0))


def compulsory_bytes(workload: Workload, batch: Batch) -> int:
    """Count the bytes that a training step must move, without optimizer state.

    They are the ids, the output and its gradient, and two reads and a write of each distinct row.
    """
    assert batch.grad is not None
    starts = batch.offsets[first_bags(workload)].tolist()
    elements = sum(
        len(batch.indices[start:stop].unique()) * dim
        for start, stop, dim in zip(starts, starts[1:], workload.dims, strict=False)
    )
    row_bytes = elements * DTYPES[workload.precision].itemsize
    return batch.indices.nbytes + 2 * batch.grad.nbytes + 3 * row_bytes
