"""Check, then time, each collective at each size."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll, PooledEmbeddingsReduceScatter

from recsys_sharding import all_reduce_coalesced
from recsys_tools.bench.common import timing

_WARM_UP = 2


@dataclass(frozen=True)
class Settings:
    group_size: int
    inter_host: bool
    sizes: list[int]
    dim: int
    repeats: int


@dataclass(frozen=True)
class Result:
    collective: str
    ranks: int
    nbytes: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    bus_gb_per_s: float


@dataclass(frozen=True)
class _Case:
    name: str
    group: dist.ProcessGroup
    nbytes: int
    prepare: Callable[[], Callable[[], Tensor]]  # untimed work, which returns the timed call
    expected: Tensor
    passes: int = 1  # how often each byte crosses the bus


def measure(settings: Settings) -> list[Result]:
    ranks = torch.arange(dist.get_world_size())
    size = settings.group_size
    groups = ranks.view(-1, size) if settings.inter_host else ranks.view(size, -1).T
    sharding, replicas = _own_group(groups), _own_group(groups.T)
    results = []
    for nbytes in settings.sizes:
        rows = max(nbytes // (4 * settings.dim * size), 1) * size
        shape = (rows, settings.dim)
        makers = [(_reduce_scatter, sharding), (_all_to_all, sharding), (_all_reduce, replicas)]
        for make, group in makers:
            if group.size() > 1:
                results += [_time(case, settings.repeats) for case in make(group, shape)]
    order = list(dict.fromkeys(result.collective for result in results))
    return sorted(results, key=lambda result: order.index(result.collective))


def _own_group(rows_of_ranks: Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(rows_of_ranks.tolist())[0]


def _time(case: _Case, repeats: int) -> Result:
    def check() -> None:
        found = case.prepare()()
        right = found.shape == case.expected.shape and torch.allclose(found, case.expected)
        timing.require_on_every_rank(right, f"the {case.name} of {case.nbytes:,} bytes")

    check()
    times = [timing.milliseconds(case.prepare()) for _ in range(_WARM_UP + repeats)]
    check()
    shares = torch.tensor([0.5, 0.9, 0.99], dtype=torch.float64)
    p50, p90, p99 = timing.highest(times[_WARM_UP:]).quantile(shares).tolist()
    ranks = case.group.size()
    on_the_bus = case.nbytes * case.passes * (ranks - 1) / ranks
    return Result(case.name, ranks, case.nbytes, p50, p90, p99, on_the_bus / p50 / 1e6)


def _values(rank: int, shape: tuple[int, int]) -> Tensor:
    """Return integers that differ by rank and position, so that any rank can check them."""
    positions = torch.arange(shape[0] * shape[1], device=timing.my_device())
    return positions.mul_(2 * rank + 1).add_(rank).remainder_(1021).float().view(shape)


def _reduce_scatter(group: dist.ProcessGroup, shape: tuple[int, int]) -> Iterator[_Case]:
    peers, me = dist.get_process_group_ranks(group), dist.get_rank(group)
    part = (shape[0] // len(peers), shape[1])
    yield from _forward_and_backward(
        "reduce-scatter",
        PooledEmbeddingsReduceScatter(group),
        group,
        shape,
        output=_sum(_values(peer, shape).chunk(len(peers))[me] for peer in peers),
        gradient=torch.cat([_values(peer, part) for peer in peers]),
    )


def _all_to_all(group: dist.ProcessGroup, shape: tuple[int, int]) -> Iterator[_Case]:
    peers, me = dist.get_process_group_ranks(group), dist.get_rank(group)
    count = len(peers)
    wide = (shape[0] // count, shape[1] * count)
    yield from _forward_and_backward(
        "all-to-all",
        PooledEmbeddingsAllToAll(group, [shape[1]] * count, timing.my_device()),
        group,
        shape,
        output=torch.cat([_values(peer, shape).chunk(count)[me].clone() for peer in peers], 1),
        gradient=torch.cat([_values(peer, wide).chunk(count, 1)[me].clone() for peer in peers]),
    )


def _forward_and_backward(
    name: str,
    module: torch.nn.Module,
    group: dist.ProcessGroup,
    shape: tuple[int, int],
    output: Tensor,
    gradient: Tensor,
) -> Iterator[_Case]:
    mine = _values(dist.get_rank(), shape).requires_grad_()
    output_gradient = _values(dist.get_rank(), (output.shape[0], output.shape[1]))

    def forward() -> Tensor:
        return module(mine).wait()

    def prepare_backward() -> Callable[[], Tensor]:
        result, given = forward(), output_gradient.clone()
        return lambda: torch.autograd.grad(result, mine, given)[0]

    yield _Case(f"{name} forward", group, mine.nbytes, lambda: forward, output)
    # TorchRec divides gradients by the size of the group.
    yield _Case(f"{name} backward", group, mine.nbytes, prepare_backward, gradient / group.size())


def _all_reduce(group: dist.ProcessGroup, shape: tuple[int, int]) -> Iterator[_Case]:
    peers = dist.get_process_group_ranks(group)
    mine = _values(dist.get_rank(), shape)
    buffer = torch.empty_like(mine)

    def reduce() -> Tensor:
        all_reduce_coalesced([buffer], group, dist.ReduceOp.AVG)
        return buffer

    def prepare() -> Callable[[], Tensor]:
        buffer.copy_(mine)
        return reduce

    average = _sum(_values(peer, shape) for peer in peers) / len(peers)
    yield _Case("replica all-reduce", group, mine.nbytes, prepare, average, passes=2)


def _sum(tensors: Iterator[Tensor]) -> Tensor:
    return functools.reduce(torch.add, tensors)
