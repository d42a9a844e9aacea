"""Times tables in host memory, where a batch must never come twice."""

import gc
import math
import statistics
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_tools.bench.common.timing import seconds_when_idle
from recsys_tools.bench.tbe.batches import DTYPES, Batch, make_batches
from recsys_tools.bench.tbe.measure import (
    TBE,
    Figures,
    Result,
    best_of,
    build,
    check_agreement,
    require_same_tables,
    take_step,
)
from recsys_tools.bench.tbe.workloads import Optimizer, Workload
from recsys_tools.errors import UserError, quoted
from recsys_tools.memory_cap import available_bytes

_STEPS_TO_FILL_A_CACHE, _STEPS_TO_COMPILE = 80, 3
_ROUNDS, _STEPS = 3, 8
_STATES_PER_ELEMENT = dict.fromkeys(Optimizer, 1) | {
    Optimizer.exact_sgd: 0,
    Optimizer.exact_row_wise_adagrad: 0,
    Optimizer.adam: 2,
    Optimizer.lamb: 2,
}


def measure_on_host(workload: Workload, device: torch.device) -> Result:
    """Measure wall time, and all the device memory that each module takes."""
    _require_memory(workload)
    is_cached = workload.location == "managed_caching"
    policies = {each.name: {"cache_algorithm": each} for each in CacheAlgorithm if is_cached}
    warm_up = _STEPS_TO_FILL_A_CACHE if is_cached else _STEPS_TO_COMPILE
    batches = make_batches(workload, device, warm_up + _ROUNDS * _STEPS)
    ours, our_bytes = _build(TableBatchedEmbeddingBags, workload, device)
    by_policy: dict[str, Figures] = {}
    for policy, options in (policies or {"uncached": {}}).items():
        theirs, its_bytes = _build(SplitTableBatchedEmbeddingBagsCodegen, workload, device, options)
        if by_policy:
            by_policy[policy] = _figures(theirs, its_bytes, batches[1:])
        else:
            before = torch.cuda.memory_allocated()
            first_call_s = check_agreement(workload, ours, theirs, batches[0])
            our_bytes += torch.cuda.memory_allocated() - before  # Its buffer for uncached rows.
            figures = _figures(ours, our_bytes, batches[1:])
            by_policy[policy] = _figures(theirs, its_bytes, batches[1:])
            # By now rows have come and gone. Each side's rounding is a random walk, and this is
            # five deviations of their difference.
            require_same_tables(workload, ours, theirs, 3 * math.sqrt(len(batches)))
        del theirs
        gc.collect()
    ids, best = len(batches[0].indices), best_of(by_policy.values())
    return Result(workload.name, workload, ids, None, first_call_s, figures, best, by_policy)


def _require_memory(workload: Workload) -> None:
    elements = sum(rows * dim for rows, dim in zip(workload.rows, workload.dims, strict=True))
    states = _STATES_PER_ELEMENT[Optimizer(workload.optimizer)]
    needed = 2 * elements * (DTYPES[workload.precision].itemsize + 4 * states)
    if needed > (free := available_bytes()):
        raise UserError(
            f"workload {quoted(workload.name)} needs {needed / 1e9:,.0f} GB of host memory for two "
            f"copies of its tables, and {free / 1e9:,.0f} GB is free"
        )


def _build(
    kind: type[TBE], workload: Workload, device: torch.device, options: Any = None
) -> tuple[TBE, int]:
    before = torch.cuda.memory_allocated()
    module = build(kind, workload, device, **(options or {}))
    return module, torch.cuda.memory_allocated() - before


def _figures(module: TBE, its_bytes: int, batches: list[Batch]) -> Figures:
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - its_bytes
    first_timed, times = len(batches) - _ROUNDS * _STEPS, []
    for batch in batches[:first_timed]:
        take_step(module, batch)
    for first in range(first_timed, len(batches), _STEPS):
        start = seconds_when_idle("cuda")
        for batch in batches[first : first + _STEPS]:
            take_step(module, batch)
        times.append((seconds_when_idle("cuda") - start) * 1e3 / _STEPS)
    peak = torch.cuda.max_memory_allocated() - others
    return Figures(statistics.median(times), scratch_bytes=peak)
