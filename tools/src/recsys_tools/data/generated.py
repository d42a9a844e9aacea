"""A made-up click log with power-law ids, multi-hot columns and a planted signal."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recsys_tools.data.chunk import Chunk, Cursor

NAME = "the generated click log"
_ROWS = 100_000


class ClickLog:
    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        cursor.line += _ROWS
        yield Chunk(NAME, _click_log(_ROWS), np.arange(1, _ROWS + 1))


def _click_log(rows: int) -> pa.RecordBatch:
    # NumPy freezes this generator's streams, so a run on the log resumes under any version.
    random = np.random.RandomState(0)

    def draw(vocabulary: int, count: int) -> np.ndarray:
        popularity = np.arange(1, vocabulary + 1) ** -1.05
        return random.choice(vocabulary, count, p=popularity / popularity.sum())

    columns, ids = {}, {}
    logits = np.full(rows, -1.5)
    for name, vocabulary in (("user_id", 20_000), ("item_id", 5_000), ("site_id", 200)):
        ids[name] = draw(vocabulary, rows)
        logits += random.normal(0, 0.7, vocabulary)[ids[name]]
        columns[name] = pa.array(ids[name])
    tastes, traits = random.normal(0, 0.5, (20_000, 4)), random.normal(0, 0.5, (5_000, 4))
    logits += (tastes[ids["user_id"]] * traits[ids["item_id"]]).sum(axis=1)

    for name, vocabulary, longest in (("tags", 300, 5), ("history", 5_000, 20)):
        lengths = random.randint(0, longest + 1, rows)
        items = draw(vocabulary, lengths.sum())
        effects = random.normal(0, 0.8, vocabulary)[items]
        owners = np.repeat(np.arange(rows), lengths)
        logits += np.bincount(owners, effects, rows) / np.maximum(lengths, 1)
        columns[name] = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], items)

    price, views = random.lognormal(3, 1, rows), random.poisson(3, rows)
    logits += 0.3 * np.log1p(views) - 0.4 * (np.log(price) - 3)
    columns |= {"price": pa.array(price), "view_count": pa.array(views)}
    columns["click"] = pa.array(random.random_sample(rows) < 1 / (1 + np.exp(-logits)))
    return pa.record_batch(columns)
