"""The exported program: a run's model from raw cells to scores, in only torch's operators."""

import io
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.nn.functional import embedding, pad

from recsys_tools._common.contracts import NO_ID, saved_ids
from recsys_tools.data.features import BINS, BINS_PER_DEVIATION, MAX_DEVIATIONS
from recsys_tools.data.schema import Schema
from recsys_tools.data.times import HOURS, NO_TIME, WRITTEN, serial_day
from recsys_tools.scoring.refusals import Refusal, Refusals, name_refusals
from recsys_tools.scoring.torch_ids import Hasher
from recsys_tools.scoring.torch_times import hour_of_week, hours_of_numbers, hours_of_text
from recsys_tools.train.model import ClickModel
from recsys_tools.train.record import RunRecord
from recsys_tools.train.tables import Kind, tables_of

_INPUTS_VERSION = 1  # Of `inputs.json`.


class Program(nn.Module):
    """A trained model together with the hashing and binning that the readers do for it."""

    def __init__(self, model: ClickModel, record: RunRecord) -> None:
        """`model` loses its tables to the program."""
        super().__init__()
        self._schema, self._tables = record.schema, tables_of(record)
        bags = model.dlrm.sparse_arch.embedding_bag_collection.embedding_bags
        self.lookups = nn.ModuleList(_Lookup(bags[table.name]) for table in self._tables)
        self.model = model.without_tables()
        self.hasher = (
            Hasher(record.schema, record.settings.decimal) if record.schema.sparse else None
        )

    def forward(
        self, numbers: Tensor | None = None, ids: Tensor | None = None, lists: Tensor | None = None
    ) -> Tensor:
        """Return the probabilities. `describe_inputs` documents them and the arguments."""
        if numbers is None:
            given = lists if ids is None else ids
            assert given is not None
            numbers = given.new_zeros(given.shape[0], 0, dtype=torch.float64)
        refusals = Refusals(numbers.new_zeros((), dtype=torch.int64))
        refusals.add(numbers.abs() > torch.finfo(torch.float32).max, Refusal.INFINITE)
        schema = self._schema
        hours = self._hours(numbers, ids, refusals)
        dense = numbers[:, : len(schema.numbers)]
        if dated := [name for name in schema.dense if name in hours]:
            dense = torch.cat([dense, *(serial_day(hours[name]) for name in dated)], 1)
            dense = dense[:, list(map((schema.numbers + dated).index, schema.dense))]
        if ids is not None:
            ids = ids[:, : len(schema.categorical)] if schema.categorical else None
        keys = self._keys(dense, hours, ids, lists, refusals)
        refusals.raise_any()
        vectors = []
        for table, look_up in zip(self._tables, self.lookups, strict=True):
            for _, kind, column in table.features:
                found = look_up(own := keys[kind, column])
                if kind == "bag":  # Mean pooling, without the padding.
                    is_item = own[..., None] >= 0
                    found = (found * is_item).sum(1) / is_item.sum(1).clamp(min=1)
                vectors.append(found)
        scores = self.model.logits(dense.float(), torch.stack(vectors, 1)).sigmoid()
        return scores if len(schema.labels) > 1 else scores[:, 0]

    def _hours(self, numbers: Tensor, ids: Tensor | None, refusals: Refusals) -> dict[str, Tensor]:
        """Return each column of times as `[batch, 1]` hours since 1970."""
        schema, hours = self._schema, {}
        numbered, written = _times(schema)
        for column, name in enumerate(numbered, len(schema.numbers)):
            form = schema.time_forms[name]
            hours[name] = hours_of_numbers(numbers[:, column, None], form, refusals)
        if ids is not None and written:
            columns = hours_of_text(ids[:, len(schema.categorical) :], refusals).split(1, 1)
            hours.update(zip(written, columns, strict=True))
        return hours

    def _keys(
        self,
        dense: Tensor,
        hours: dict[str, Tensor],
        ids: Tensor | None,
        lists: Tensor | None,
        refusals: Refusals,
    ) -> dict[tuple[Kind, str], Tensor]:
        """Return what each feature looks up, by its kind and column."""
        schema, keys = self._schema, {}

        def add(kind: Kind, names: list[str], columns: Tensor) -> None:
            keys.update(
                {(kind, name): own for name, own in zip(names, columns.unbind(1), strict=True)}
            )

        add("constant", [""], dense.new_zeros(dense.shape[0], 1, dtype=torch.int64))
        if schema.binned:  # As `Features.bins` does.
            bins = (self.model.standardised(dense.float()) + MAX_DEVIATIONS) * BINS_PER_DEVIATION
            add("bins", schema.dense, bins.round().nan_to_num(BINS - 1).long())
        for name, own in hours.items():
            own = hour_of_week(own)
            add("hour", [name], (own % HOURS).where(own != NO_TIME, HOURS))
            add("weekday", [name], own // HOURS)
        if self.hasher is not None:
            id_hashes, item_hashes = self.hasher(dense, ids, lists, refusals)
            if id_hashes is not None:
                add("id", schema.categorical, id_hashes)
            if item_hashes is not None:
                add("bag", schema.multi_hot, item_hashes)
        return keys


class _Lookup(nn.Module):
    """A table's vector for each id. A dynamic table keeps only the rows that have an id."""

    weight: Tensor
    ids: Tensor | None

    def __init__(self, table: nn.EmbeddingBag) -> None:
        super().__init__()
        weight, ids = table.weight.detach(), None
        if dynamic := saved_ids(table):
            ids, rows = dynamic.ids_by_row(0, 0).sort()
            # The ids ascend, and the last row is the zeros of an unknown id.
            weight = pad(weight[rows[ids != NO_ID]], (0, 0, 0, 1))
            ids = torch.cat([ids[ids != NO_ID], ids.new_tensor([torch.iinfo(torch.int64).max])])
        self.register_buffer("weight", weight)
        self.register_buffer("ids", ids)

    def forward(self, ids: Tensor) -> Tensor:
        if self.ids is None:
            return embedding(ids % len(self.weight), self.weight)
        rows = torch.searchsorted(self.ids, ids.contiguous())
        return embedding(rows.where(self.ids[rows] == ids, len(self.ids) - 1), self.weight)


def _times(schema: Schema) -> tuple[list[str], list[str]]:
    """Return the columns of times that are given as numbers, and those given as text."""
    written = [name for name in schema.times if schema.time_forms[name] == WRITTEN]
    return [name for name in schema.times if name not in written], written


def _columns(schema: Schema) -> tuple[list[str], list[str], list[str]]:
    """Return the columns of the inputs `numbers`, `ids` and `lists`."""
    numbered, written = _times(schema)
    return schema.numbers + numbered, schema.categorical + written, schema.multi_hot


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
    numbers, ids, lists = map(len, _columns(record.schema))
    batch, free = torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    inputs = {  # An example of each, and its dynamic dimensions.
        "numbers": (torch.zeros(3, numbers, dtype=torch.float64), {0: batch}),
        "ids": (torch.zeros(3, ids, 19, dtype=torch.uint8), {0: batch, 2: free}),
        "lists": (
            torch.zeros(3, lists, 5, 21, dtype=torch.uint8),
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
    (numbers, ids, _), labels = _columns(schema), list(map(str, schema.labels))
    inputs: dict[str, dict[str, object]] = {
        "numbers": {
            "dtype": "float64",
            "shape": ["batch", len(numbers)],
            "columns": numbers,
            "values": "As they are in a file, not scaled. NaN is a missing one.",
        },
        "ids": {
            "dtype": "uint8",
            "shape": ["batch", len(ids), "bytes"],
            "columns": ids,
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
        "times": schema.time_forms,
        "output": {
            "dtype": "float32",
            "shape": ["batch", len(labels)] if len(labels) > 1 else ["batch"],
            "probability_of": labels if len(labels) > 1 else labels[0],
        },
    }
