"""A run's model, from cells to scores, in torch's own operators. It hashes as `data/ids.py`."""

import io
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from recsys_tools.data.features import BINS, BINS_PER_DEVIATION, LIMIT
from recsys_tools.train.model import ClickModel, table_sizes
from recsys_tools.train.run_folder import Recipe

# Signed arithmetic wraps to the same bits, and torch has little else.
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (
    bits - 2**64 for bits in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Program(nn.Module):
    def __init__(self, model: ClickModel, recipe: Recipe) -> None:
        super().__init__()
        self.model, self._schema, self._tables = model, recipe.schema, list(table_sizes(recipe))

    def forward(self, numbers: Any = None, ids: Any = None, lists: Any = None) -> Tensor:
        schema = self._schema
        if numbers is None:
            some = lists if ids is None else ids
            numbers = some.new_zeros(some.shape[0], 0, dtype=torch.float64)
        hashes = [self._bins(numbers, schema.dense.index(name)) for name in schema.binned]
        if ids is not None:
            of_text, has_text = self._hash_text(ids)
            for at, name in enumerate(schema.categorical):
                hashes.append(of_text[:, at])
                if name in schema.dense:
                    number = numbers[:, schema.dense.index(name)]
                    is_word = has_text[:, at] & number.isnan()
                    hashes[-1] = hashes[-1].where(is_word, _hash_numbers(number))
        if not hashes and lists is None:  # The constant table.
            hashes.append(numbers.new_zeros(numbers.shape[0], dtype=torch.int64))
        vectors = [self._rows(table, each) for table, each in enumerate(hashes)]
        if lists is not None:
            items, is_item = self._hash_text(lists)
            for at in range(len(schema.multi_hot)):
                counts = is_item[:, at, :, None]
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
        bins = ((scaled.clamp(-LIMIT, LIMIT) + LIMIT) * BINS_PER_DEVIATION).round()
        return bins.nan_to_num(BINS - 1).long()

    def _hash_text(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """Of the bytes along the last dimension, and whether there are any."""
        text = pad(text, (0, 1)).long()
        if not self._schema.keep_case:
            text = text + 32 * ((text >= ord("A")) & (text <= ord("Z")))
        places = torch.arange(text.shape[-1], device=text.device)
        lengths = ((text != 0) * (places + 1)).amax(-1)
        # A spare word, so that their number is never 1, which would fix it in the program.
        words = text.new_zeros(*text.shape[:-1], text.shape[-1] // 8 + 2)
        words = words.index_add(-1, places // 8, text << places % 8 * 8)
        numbers = torch.arange(words.shape[-1], device=text.device)
        is_word = 8 * numbers < lengths.clamp(min=1)[..., None]
        total = (_mix(words + (numbers + 1) * _GOLDEN) * is_word).sum(-1)
        return _shift(_mix(total + lengths), 32), lengths > 0


def _hash_numbers(values: Tensor) -> Tensor:
    same = values.where(values == values.floor(), values.float().double())
    same = same.masked_fill(same == 0, 0).masked_fill(same.isnan(), torch.inf)
    return _shift(_mix(same.view(torch.int64) + _GOLDEN), 32)


def _mix(values: Tensor) -> Tensor:
    values = (values ^ _shift(values, 30)) * _FIRST_FACTOR
    values = (values ^ _shift(values, 27)) * _SECOND_FACTOR
    return values ^ _shift(values, 31)


def _shift(values: Tensor, bits: int) -> Tensor:
    """To the right, filling with zeros."""
    return (values >> bits) & ((1 << 64 - bits) - 1)


def save_program(model: ClickModel, recipe: Recipe, file: BinaryIO, extras: dict[str, str]) -> None:
    widths, batch, free = recipe.schema.widths, torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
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
    module = Program(model, recipe).requires_grad_(False)
    program = torch.export.export(module, (), examples, dynamic_shapes=shapes)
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
