"""What is learned from the training rows before training: scales for numbers, sizes for tables."""

from dataclasses import dataclass

import numpy as np

from recsys_tools.data import spool
from recsys_tools.data.order import Part

_SAMPLE_BLOCKS = 512
# About one id in this many shares its row with another, until a table reaches its limit.
_ROWS_PER_ID = 16
_BITMAP_SIZE = 1 << 20


@dataclass(frozen=True)
class Features:
    means: list[float]
    deviations: list[float]
    table_rows: list[int]
    positive_rate: float

    def scale(self, dense: np.ndarray) -> np.ndarray:
        """Two inputs for each column: its standardised logarithm, and whether it is missing."""
        scaled = (_logarithm(dense) - self.means) / self.deviations
        missing = np.isnan(scaled)
        return np.hstack([np.where(missing, 0, scaled.clip(-6, 6)), missing], dtype=np.float32)


def fit_features(train: Part, positive_rate: float, max_table_rows: int) -> Features:
    """From blocks spread over the training rows, so that time and memory have a bound."""
    blocks = train.blocks()
    moments = origin = seen = None
    for rows in train.read(blocks[:: -(-len(blocks) // _SAMPLE_BLOCKS)]):
        logs = _logarithm(spool.matrix(rows, "dense"))
        hashes = [*spool.matrix(rows, "ids").T, *(values for _, values in spool.bags(rows))]
        if moments is None or origin is None or seen is None:
            # Sums around a typical value keep their precision for columns such as timestamps.
            origin = np.nan_to_num(np.fmax.reduce(logs))
            moments = np.zeros((3, logs.shape[1]))
            seen = np.zeros((len(hashes), _BITMAP_SIZE), bool)
        present, offsets = ~np.isnan(logs), np.nan_to_num(logs - origin)
        moments += [present.sum(0), offsets.sum(0), (offsets**2).sum(0)]
        for bitmap, values in zip(seen, hashes, strict=True):
            bitmap[values % _BITMAP_SIZE] = True
    assert moments is not None and origin is not None and seen is not None  # noqa: PT018

    mean, square = moments[1:] / np.maximum(moments[0], 1)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    # Linear counting: the share of a bitmap that stays empty gives the number of distinct ids.
    empty = np.maximum(_BITMAP_SIZE - np.count_nonzero(seen, axis=1), 1) / _BITMAP_SIZE
    wanted = np.maximum(-_BITMAP_SIZE * np.log(empty) * _ROWS_PER_ID, 1024)
    return Features(
        means=(origin + mean).tolist(),
        deviations=np.where(deviation > 1e-9, deviation, 1).tolist(),
        table_rows=[min(1 << int(np.ceil(np.log2(rows))), max_table_rows) for rows in wanted],
        positive_rate=positive_rate,
    )


def _logarithm(dense: np.ndarray) -> np.ndarray:
    values = dense.astype(np.float64)
    return np.sign(values) * np.log1p(np.abs(values))
