"""Build batches in background threads, many at a time, so that training need not wait for them."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from recsys_tools.data.order import RankRows
from recsys_tools.data.spool import Rows, concatenated_ranges
from recsys_tools.data.workers import prefetched
from recsys_tools.train.model import Batch, table_sizes
from recsys_tools.train.record import RunRecord


class Batcher:
    """Turns encoded rows into `Batch`es in host memory.

    Args:
        record: The run, which gives the tables and the bins of numbers.
        device: The device that will use the batches. For a GPU they are pinned.
        ranks: The number of ranks that share each step.
    """

    def __init__(self, record: RunRecord, device: torch.device, ranks: int = 1) -> None:
        tables, schema = table_sizes(record), record.schema
        self._features, self._device, self._ranks = record.features, device, ranks
        self._binned = [schema.dense.index(name) for name in schema.binned]
        self._keys, self._table_rows = list(tables), np.array(list(tables.values()), np.uint32)

    def __call__(self, rank_rows: Iterator[RankRows]) -> Iterator[Batch]:
        """Return an iterator over the batches of `rank_rows`, in order."""
        return itertools.chain.from_iterable(prefetched(map(self._batches, prefetched(rank_rows))))

    def _batches(self, rank_rows: RankRows) -> list[Batch]:
        rows, (steps, size) = rank_rows.rows, rank_rows.is_real.shape
        # Gradients are averaged over ranks, so these weights give the mean over a step's rows.
        weights = rank_rows.is_real * (self._ranks / rank_rows.step_rows[:, None])
        columns = [rows.labels[:, None], weights.reshape(-1, 1), rows.dense]
        dense = self._tensor(np.hstack(columns, dtype=np.float32), torch.float32)
        return list(map(Batch, dense.split(size), self._sparse_features(rows, steps, size)))

    def _sparse_features(self, rows: Rows, steps: int, size: int) -> list[KeyedJaggedTensor]:
        """Return a `KeyedJaggedTensor` for each of `steps` batches of `size` rows."""
        singles = len(self._keys) - rows.widths.bags  # Features with one id a row come first.
        ids = rows.ids
        if self._binned:
            ids = np.hstack([self._features.bins(rows.dense, self._binned), ids])
        elif singles > rows.widths.ids:  # DLRM needs a table, so data without ids gets a constant.
            ids = np.zeros((len(rows), 1), np.uint32)

        def by_step(matrix: np.ndarray) -> np.ndarray:
            """Turn `[steps * size, features]` into `[steps, features, size]`."""
            return matrix.reshape(steps, size, matrix.shape[1]).transpose(0, 2, 1)

        values = by_step(ids % self._table_rows[:singles])
        lengths = np.ones((steps, len(self._keys), size), np.int32)
        counts = np.full((steps, len(self._keys)), size)
        if rows.widths.bags:
            lengths[:, singles:] = by_step(rows.lengths)
            counts = lengths.sum(axis=2)
            items = rows.items[concatenated_ranges(by_step(rows.starts), lengths[:, singles:])]
            items %= np.tile(self._table_rows[singles:], steps).repeat(counts[:, singles:].ravel())
            bags = np.split(items, counts[:-1, singles:].sum(axis=1).cumsum())
            pairs = zip(values.reshape(steps, -1), bags, strict=True)
            values = np.concatenate(list(itertools.chain.from_iterable(pairs)))
        return [
            KeyedJaggedTensor(
                self._keys, step_values, lengths=step_lengths, stride=size, length_per_key=per_key
            )
            for step_values, step_lengths, per_key in zip(
                self._tensor(values, torch.int32).view(-1).split(counts.sum(axis=1).tolist()),
                self._tensor(lengths, torch.int32).view(steps, -1),
                counts.tolist(),
                strict=True,
            )
        ]

    def _tensor(self, array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._device.index is not None:
            torch.cuda.set_device(self._device)  # Otherwise this thread would initialise GPU 0.
        tensor = torch.empty(array.shape, dtype=dtype, pin_memory=on_gpu)
        np.copyto(tensor.numpy(), array, casting="unsafe")
        return tensor
