"""Build batches in background threads, many at a time, so that training need not wait for them."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from recsys_tools.data.order import RankRows
from recsys_tools.data.spool import Rows, concatenated_ranges
from recsys_tools.data.times import HOURS, NO_TIME
from recsys_tools.data.workers import prefetched
from recsys_tools.train.model import Batch
from recsys_tools.train.record import RunRecord
from recsys_tools.train.tables import features_of, tables_of
from recsys_tools.train.targets import target_columns


class Batcher:
    """Turns encoded rows into `Batch`es in host memory.

    Args:
        record: The run, which gives the tables and the bins of numbers.
        device: The device that will use the batches. For a GPU they are pinned.
        ranks: The number of ranks that share each step.
    """

    def __init__(self, record: RunRecord, device: torch.device, ranks: int = 1) -> None:
        schema, sizes = record.schema, {f: t.rows for t in tables_of(record) for f in t.features}
        self._features, self._device, self._ranks = record.features, device, ranks
        self._labels = len(schema.labels)
        self._binned = [schema.dense.index(name) for name in schema.binned]
        features = features_of(schema)
        self._keys = [feature.name for feature in features]
        # An id's row is its hash modulo these, unless its table is dynamic.
        rows = np.array([sizes[feature] for feature in features], np.uint32)
        self._table_rows = rows if schema.hash_ids else None
        self._id_type = torch.int32 if schema.hash_ids else torch.int64

    def __call__(self, rank_rows: Iterator[RankRows]) -> Iterator[Batch]:
        """Return an iterator over the batches of `rank_rows`, in order."""
        return itertools.chain.from_iterable(prefetched(map(self._batches, prefetched(rank_rows))))

    def _batches(self, rank_rows: RankRows) -> list[Batch]:
        rows, (steps, size) = rank_rows.rows, rank_rows.is_real.shape
        # Gradients are averaged over ranks, so these weights give the mean over a step's rows.
        shares = self._ranks / rank_rows.step_rows.repeat(size)
        weights = rank_rows.is_real.ravel() * (rows.row_weights() / self._features.mean_weight)
        columns = [
            rows.dense,
            (weights * shares)[:, None],
            *target_columns(rows, self._labels, weights),
        ]
        dense = self._empty((len(rows), sum(each.shape[1] for each in columns)), torch.float32)
        np.concatenate(columns, axis=1, out=dense.numpy(), casting="unsafe")
        return list(map(Batch, dense.split(size), self._sparse_features(rows, steps, size)))

    def _sparse_features(self, rows: Rows, steps: int, size: int) -> list[KeyedJaggedTensor]:
        """Return a `KeyedJaggedTensor` for each of `steps` batches of `size` rows."""
        singles = len(self._keys) - rows.widths.bags  # Features with one id a row come first.
        columns = [
            self._features.bins(rows.dense, self._binned),
            np.where(rows.times == NO_TIME, HOURS, rows.times % HOURS),
            rows.times // HOURS,
            rows.ids,
        ]

        def by_step(matrix: np.ndarray) -> np.ndarray:
            """Turn `[steps * size, features]` into `[steps, features, size]`."""
            return matrix.reshape(steps, size, matrix.shape[1]).transpose(0, 2, 1)

        values, first = self._empty((steps, singles, size), self._id_type), 0
        for ids in (each for each in columns if each.shape[1]):
            own = slice(first, first := first + ids.shape[1])
            ids = ids if self._table_rows is None else ids % self._table_rows[own]
            np.copyto(values.numpy()[:, own], by_step(ids), casting="unsafe")
        values.numpy()[:, first:] = 0  # The constant, in a model without ids.
        lengths = self._empty((steps, len(self._keys), size), torch.int32)
        lengths.numpy()[:, :singles] = 1
        counts = np.full((steps, len(self._keys)), size)
        if rows.widths.bags:
            lengths.numpy()[:, singles:] = by_bag = by_step(rows.lengths)
            counts[:, singles:] = by_bag.sum(axis=2)
            items = rows.items[concatenated_ranges(by_step(rows.starts), by_bag)]
            if self._table_rows is not None:
                items %= np.tile(self._table_rows[singles:], steps).repeat(
                    counts[:, singles:].ravel()
                )
            bags = np.split(
                items.view(values.numpy().dtype), counts[:-1, singles:].sum(axis=1).cumsum()
            )
            pairs = zip(values.numpy().reshape(steps, -1), bags, strict=True)
            values = self._empty((int(counts.sum()),), self._id_type)
            np.concatenate([*itertools.chain.from_iterable(pairs)], out=values.numpy())
        return [
            KeyedJaggedTensor(
                self._keys, step_values, lengths=step_lengths, stride=size, length_per_key=per_key
            )
            for step_values, step_lengths, per_key in zip(
                values.view(-1).split(counts.sum(axis=1).tolist()),
                lengths.view(steps, -1),
                counts.tolist(),
                strict=True,
            )
        ]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._device.index is not None:
            torch.cuda.set_device(self._device)  # Otherwise this thread would initialise GPU 0.
        return torch.empty(shape, dtype=dtype, pin_memory=on_gpu)
