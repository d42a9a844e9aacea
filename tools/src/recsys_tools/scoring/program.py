"""A run's model, from cells to scores, in torch's own operators."""

import io
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.nn.functional import embedding

from recsys_tools.data.features import BINS, BINS_PER_DEVIATION, MAX_DEVIATIONS
from recsys_tools.data.schema import Schema
from recsys_tools.scoring.refusals import Refusal, Refusals, name_refusals
from recsys_tools.scoring.torch_ids import Hasher
from recsys_tools.train.model import ClickModel, table_sizes
from recsys_tools.train.record import RunRecord


class Program(nn.Module):
    def __init__(self, model: ClickModel, record: RunRecord) -> None:
        super().__init__()
        self.model, self._schema, self._tables = model, record.schema, list(table_sizes(record))
        self.hasher = (
            Hasher(record.schema, record.settings.decimal) if record.schema.sparse else None
        )

    def forward(self, numbers: Any = None, ids: Any = None, lists: Any = None) -> Tensor:
        schema = self._schema
        if numbers is None:
            some = lists if ids is None else ids
            numbers = some.new_zeros(some.shape[0], 0, dtype=torch.float64)
        refusals = Refusals(numbers.new_zeros((), dtype=torch.int64))
        refusals.add(numbers.abs() > torch.finfo(torch.float32).max, Refusal.INFINITE)
        hashes = [self._bins(numbers, schema.dense.index(name)) for name in schema.binned]
        if self.hasher is not None:
            of_ids, items = self.hasher(numbers, ids, lists, refusals)
            hashes += [] if of_ids is None else of_ids.unbind(1)
        elif not hashes:  # The constant table.
            hashes.append(numbers.new_zeros(numbers.shape[0], dtype=torch.int64))
        refusals.raise_any()
        vectors = [self._rows(table, each) for table, each in enumerate(hashes)]
        for at in range(len(schema.multi_hot)):
            counts = items[:, at, :, None] >= 0
            total = (self._rows(len(hashes) + at, items[:, at]) * counts).sum(1)
            vectors.append(total / counts.sum(1).clamp(min=1))
        return self.model.logits(numbers.float(), torch.stack(vectors, 1)).sigmoid()

    def _rows(self, table: int, hashes: Tensor) -> Tensor:
        bags = self.model.dlrm.sparse_arch.embedding_bag_collection.embedding_bags
        weight = bags[self._tables[table]].weight
        return embedding(hashes % len(weight), weight)

    def _bins(self, numbers: Tensor, column: int) -> Tensor:
        values = numbers[:, column].float().double()
        logs = values.sign() * values.abs().log1p()
        scaled = (logs - self.model.means[column]) / self.model.deviations[column]
        bins = (
            (scaled.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS) + MAX_DEVIATIONS) * BINS_PER_DEVIATION
        ).round()
        return bins.nan_to_num(BINS - 1).long()


def save_program(
    model: ClickModel, record: RunRecord, file: BinaryIO, extras: dict[str, str]
) -> None:
    widths, batch, free = record.schema.widths, torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    inputs: dict[str, Any] = {
        "numbers": (torch.zeros(3, widths.dense, dtype=torch.float64), {0: batch}),
        "ids": (torch.zeros(3, widths.ids, 19, dtype=torch.uint8), {0: batch, 2: free}),
        "lists": (
            torch.zeros(3, widths.bags, 5, 21, dtype=torch.uint8),
            {0: batch, 2: free, 3: free},
        ),
    }
    examples = {name: example for name, (example, _) in inputs.items() if example.numel()}
    shapes = {name: inputs[name][1] for name in examples}
    module = Program(model, record).requires_grad_(False)
    program = torch.export.export(module, (), examples, dynamic_shapes=shapes)
    name_refusals(program)
    # Tracing runs a branch twice, and loading would warn of each size that is left from one run.
    graphs = [
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    ]
    in_use = free_symbols([node.meta.get("val") for graph in graphs for node in graph.nodes])
    for symbol in program.range_constraints.keys() - in_use:
        del program.range_constraints[symbol]
    patient: Any = _PatientFile(file)
    torch.export.save(program, patient, extra_files=extras)
    if patient.failure:
        raise patient.failure


class _PatientFile(io.RawIOBase):
    """Keeps a failed write for later, since one inside `torch.export.save` aborts the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.failure: OSError | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """torch writes in order, and only rewinds at the end."""
        return offset

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                self._file.write(data)
        except OSError as error:
            self.failure = error
        return len(data)


_VERSION = 1


def describe_inputs(schema: Schema) -> dict[str, Any]:
    """The program takes each input as a keyword. One with no columns is left out."""
    inputs: dict[str, dict[str, Any]] = {
        "numbers": {
            "dtype": "float64",
            "shape": ["batch", len(schema.dense)],
            "columns": schema.dense,
            "values": "As they are in a file, not scaled. NaN is a missing one.",
        },
        "ids": {
            "dtype": "uint8",
            "shape": ["batch", len(schema.categorical), "bytes"],
            "columns": schema.categorical,
            "values": "Each id's UTF-8 text, padded with zeros. Empty text is a missing one. For a "
            "column that is among the numbers too, the text counts only where the number is NaN.",
        },
        "lists": {
            "dtype": "uint8",
            "shape": ["batch", len(schema.multi_hot), "items", "bytes"],
            "columns": schema.multi_hot,
            "separators": schema.separators,
            "values": "Each item as an id. Empty items pad a list, and do not count.",
        },
    }
    return {
        "format_version": _VERSION,
        "inputs": {name: each for name, each in inputs.items() if each["columns"]},
        "spelling": "As in a file. The program raises an error for an id such as 2.6E+02 or 1,234, "
        "and for a number that is given only as text.",
        "keep_case": schema.keep_case,
        "columns_that_keep_case": list(filter(schema.keeps_case, schema.sparse)),
        "output": {"dtype": "float32", "shape": ["batch"], "probability_of": str(schema.label)},
    }
