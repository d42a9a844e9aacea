"""The exported program: a run's model from raw cells to scores, in only torch's operators."""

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

_INPUTS_VERSION = 1  # Of `inputs.json`.


class Program(nn.Module):
    """A trained model together with the hashing and binning that the readers do for it."""

    def __init__(self, model: ClickModel, record: RunRecord) -> None:
        super().__init__()
        self.model, self._schema, self._tables = model, record.schema, list(table_sizes(record))
        self.hasher = (
            Hasher(record.schema, record.settings.decimal) if record.schema.sparse else None
        )

    def forward(
        self, numbers: Tensor | None = None, ids: Tensor | None = None, lists: Tensor | None = None
    ) -> Tensor:
        """Return `[batch]` probabilities. `describe_inputs` documents the arguments."""
        schema = self._schema
        if numbers is None:
            given = lists if ids is None else ids
            assert given is not None
            numbers = given.new_zeros(given.shape[0], 0, dtype=torch.float64)
        refusals = Refusals(numbers.new_zeros((), dtype=torch.int64))
        refusals.add(numbers.abs() > torch.finfo(torch.float32).max, Refusal.INFINITE)
        hashes = [self._bins(numbers, schema.dense.index(name)) for name in schema.binned]
        bags: tuple[Tensor, ...] = ()
        if self.hasher is not None:
            id_hashes, item_hashes = self.hasher(numbers, ids, lists, refusals)
            hashes += [] if id_hashes is None else id_hashes.unbind(1)
            bags = () if item_hashes is None else item_hashes.unbind(1)
        elif not hashes:  # A model without ids has one table, and always looks up its row 0.
            hashes.append(numbers.new_zeros(numbers.shape[0], dtype=torch.int64))
        refusals.raise_any()
        vectors = [self._look_up(table, column) for table, column in enumerate(hashes)]
        for table, items in enumerate(bags, len(hashes)):  # Mean pooling, without the padding.
            is_item = items[..., None] >= 0
            total = (self._look_up(table, items) * is_item).sum(1)
            vectors.append(total / is_item.sum(1).clamp(min=1))
        return self.model.logits(numbers.float(), torch.stack(vectors, 1)).sigmoid()

    def _look_up(self, table: int, hashes: Tensor) -> Tensor:
        bags = self.model.dlrm.sparse_arch.embedding_bag_collection.embedding_bags
        weight = bags[self._tables[table]].weight
        return embedding(hashes % len(weight), weight)

    def _bins(self, numbers: Tensor, column: int) -> Tensor:
        """Return the bins of one dense column, as `Features.bins` does."""
        values = numbers[:, column].float().double()
        logs = values.sign() * values.abs().log1p()
        scaled = (logs - self.model.means[column]) / self.model.deviations[column]
        scaled = scaled.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        bins = ((scaled + MAX_DEVIATIONS) * BINS_PER_DEVIATION).round()
        return bins.nan_to_num(BINS - 1).long()


def save_program(
    model: ClickModel, record: RunRecord, file: BinaryIO, extras: dict[str, str]
) -> None:
    """Export the model for any batch size and id length.

    Args:
        model: The trained model, on the CPU.
        record: Its run's record.
        file: Where to write the `.pt2` archive.
        extras: The archive's extra files, by name.
    """
    widths, batch, free = record.schema.widths, torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    inputs = {  # An example of each, and its dynamic dimensions.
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
    # Tracing runs a branch twice and keeps the symbolic sizes of both runs. Loading would warn
    # about each unused one.
    graphs = [
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    ]
    in_use = free_symbols([node.meta.get("val") for graph in graphs for node in graph.nodes])
    for symbol in program.range_constraints.keys() - in_use:
        del program.range_constraints[symbol]
    deferring = _DeferredErrorFile(file)
    torch.export.save(program, deferring, extra_files=extras)
    if deferring.failure:
        raise deferring.failure


class _DeferredErrorFile(io.BytesIO):
    """A file that stores a write's error in `failure` instead of raising it.

    An exception from a write inside `torch.export.save` aborts the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file
        self.failure: OSError | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        """Do nothing: torch writes in order, and rewinds only at the end."""
        return offset

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                self._file.write(data)
        except OSError as error:
            self.failure = error
        return len(data)


def describe_inputs(schema: Schema) -> dict[str, object]:
    """Return the content of `inputs.json`, which describes the program's keyword arguments.

    An argument with no columns is left out.
    """
    inputs: dict[str, dict[str, object]] = {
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
        "format_version": _INPUTS_VERSION,
        "inputs": {name: fields for name, fields in inputs.items() if fields["columns"]},
        "spelling": "As in a file. The program raises an error for an id such as 2.6E+02 or 1,234, "
        "and for a number that is given only as text.",
        "keep_case": schema.keep_case,
        "columns_that_keep_case": list(filter(schema.keeps_case, schema.sparse)),
        "output": {"dtype": "float32", "shape": ["batch"], "probability_of": str(schema.label)},
    }
