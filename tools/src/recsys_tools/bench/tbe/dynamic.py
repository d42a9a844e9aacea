"""Times full dynamic tables, which get new ids at every step, beside static ones."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys_kernels import DynamicIds, TableBatchedEmbeddingBags
from recsys_tools.bench.tbe import timing
from recsys_tools.bench.tbe.batches import Batch, make_batches
from recsys_tools.bench.tbe.measure import (
    Figures,
    build,
    measure,
    require_same,
    require_same_tables,
    take_step,
)
from recsys_tools.bench.tbe.workloads import Workload

_STRIDE = 2_654_435_761  # Makes a raw id of a row's number.
_IDS_PER_NEW_ID = 100
_FILLED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class DynamicResult:
    name: str
    fbgemm: Figures  # On row numbers, as `static` is.
    static: Figures
    dynamic: Figures
    map_bytes_per_row: float


def measure_dynamic(workload: Workload, device: torch.device) -> DynamicResult:
    on_row_numbers = measure(workload, device, None)
    batches = make_batches(workload, device)
    every_table = dict.fromkeys(range(len(workload.rows)), DynamicIds())
    static = build(TableBatchedEmbeddingBags, workload, device)
    dynamic = build(TableBatchedEmbeddingBags, workload, device, dynamic_ids=every_table)
    _fill(dynamic, static, workload)
    raw = [batch._replace(indices=batch.indices * _STRIDE) for batch in batches]
    require_same(workload, "outputs", take_step(dynamic, raw[0]), take_step(static, batches[0]))
    require_same_tables(workload, dynamic, static)

    steps: list[timing.Step] = [
        lambda number: take_step(static, batches[number % len(batches)]),
        functools.partial(NewIds(workload, raw).step, dynamic),
    ]
    for step, number in itertools.product(steps, range(2 * len(batches))):
        step(number)
    figures = [Figures(wall_ms) for wall_ms in timing.wall_ms(steps, device)]
    if device.type == "cuda":
        figures = [
            dataclasses.replace(each, step_ms=timing.device_ms(step))
            for each, step in zip(figures, steps, strict=True)
        ]
    ours, plain = (sum(each.nbytes for each in module.buffers()) for module in (dynamic, static))
    per_row = (ours - plain) / sum(workload.rows)
    return DynamicResult(workload.name, on_row_numbers.fbgemm, figures[0], figures[1], per_row)


def _fill(
    dynamic: TableBatchedEmbeddingBags, static: TableBatchedEmbeddingBags, workload: Workload
) -> None:
    """Give each row the raw id of its number, and the static table's values."""
    tables = dynamic.split_embedding_weights()
    device, size = tables[0].device, max(_FILLED_AT_ONCE // len(tables), 1)
    for start in range(0, max(workload.rows), size):
        counts = [min(max(rows - start, 0), size) for rows in workload.rows]
        numbers = torch.cat([torch.arange(start, start + n, device=device) for n in counts])
        dynamic(numbers * _STRIDE, torch.tensor([0, *counts], device=device).cumsum(0))
    for table, values in zip(tables, static.split_embedding_weights(), strict=True):
        table.copy_(values)


class NewIds:
    """Gives each step 1% of ids that no step has had, up to 1% of each table's rows."""

    def __init__(self, workload: Workload, batches: list[Batch]) -> None:
        self._batches, self._lowest = batches, -2  # The known ids are not negative.
        self._places = [self._choose(workload, batch) for batch in batches]
        self._order = torch.arange(max(map(len, self._places)), device=batches[0].indices.device)

    @staticmethod
    def _choose(workload: Workload, batch: Batch) -> Tensor:
        ranges = itertools.pairwise(batch.offsets[:: workload.batch].tolist())
        places = [
            torch.arange(start, stop, _IDS_PER_NEW_ID)[: rows // _IDS_PER_NEW_ID]
            for (start, stop), rows in zip(ranges, workload.rows, strict=True)
        ]
        return torch.cat(places).to(batch.indices.device)

    def step(self, module: TableBatchedEmbeddingBags, number: int) -> Tensor:
        number %= len(self._batches)
        batch, places = self._batches[number], self._places[number]
        batch.indices.scatter_(0, places, self._lowest - self._order[: len(places)])
        self._lowest -= len(places)
        return take_step(module, batch)
