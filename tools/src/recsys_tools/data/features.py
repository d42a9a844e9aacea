"""Statistics fitted to the training rows: the scales of numbers and the sizes of tables."""

from dataclasses import dataclass, replace

import numpy as np

from recsys_tools.data.order import Split

_SAMPLE_BLOCKS = 512
# About one id in this many shares its row with another, until a table reaches its limit.
_ROWS_PER_ID = 16
_FEWEST_ROWS = 8192  # So that a few dozen ids are unlikely to collide.
_BITMAP_SIZE = 1 << 20
# A number's logarithm is standardised, and clamped to so many standard deviations.
MAX_DEVIATIONS = 6
BINS, BINS_PER_DEVIATION = 64, 3
# A model has seen few values beyond so many deviations. A number has drifted if this share of its
# values has moved there.
_FAMILIAR_DEVIATIONS, _DRIFTED_SHARE = 4, 0.05


@dataclass(frozen=True)
class Features:
    """The fitted statistics. Run folders store these fields.

    Attributes:
        means: The mean of each dense column's signed logarithm, `sign(x) * log1p(abs(x))`.
        deviations: Its standard deviation.
        table_rows: The number of rows in each sparse column's table.
        positive_rate: The fraction of rows with the label 1.
    """

    means: list[float]
    deviations: list[float]
    table_rows: list[int]
    positive_rate: float

    def bins(self, dense: np.ndarray, columns: list[int]) -> np.ndarray:
        """Return the bin of each value in `dense[:, columns]`. Missing values get the last bin."""
        return _bins(self.scaled(dense, columns))

    def scaled(self, dense: np.ndarray, columns: list[int]) -> np.ndarray:
        """Return the standardised logarithms of `dense[:, columns]`, not yet clamped."""
        means, deviations = np.take(self.means, columns), np.take(self.deviations, columns)
        return (_logarithm(dense[:, columns]) - means) / deviations


def fit_features(train: Split, max_table_rows: int) -> Features:
    """Fit the statistics to a sample of `train`, so that time and memory are bounded.

    No table gets more than `max_table_rows` rows.
    """
    widths, origin = train.spool.widths, None
    moments = np.zeros((3, widths.dense))  # Counts, sums, and sums of squares.
    seen = np.zeros((widths.ids + widths.bags, _BITMAP_SIZE), bool)
    positives = count = 0
    for rows in train.sample(_SAMPLE_BLOCKS):
        positives, count = positives + int(rows.labels.sum()), count + len(rows)
        logs = _logarithm(rows.dense)
        hashes = [*rows.ids.T, *map(rows.bag, range(rows.widths.bags))]
        if origin is None:
            # Sums around a typical value keep their precision for columns such as timestamps.
            origin = np.nan_to_num(np.fmax.reduce(logs))
        present, offsets = ~np.isnan(logs), np.nan_to_num(logs - origin)
        moments += [present.sum(0), offsets.sum(0), (offsets**2).sum(0)]
        for bitmap, values in zip(seen, hashes, strict=True):
            bitmap[values % _BITMAP_SIZE] = True
    assert origin is not None

    mean, square = moments[1:] / np.maximum(moments[0], 1)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    # Linear counting: the share of a bitmap that stays empty gives the number of distinct ids.
    empty = np.maximum(_BITMAP_SIZE - np.count_nonzero(seen, axis=1), 1) / _BITMAP_SIZE
    return Features(
        means=(origin + mean).tolist(),
        deviations=np.where(deviation > 1e-9, deviation, 1).tolist(),
        table_rows=[
            min(table_rows_for(ids), max_table_rows) for ids in -_BITMAP_SIZE * np.log(empty)
        ],
        positive_rate=(positives + 0.5) / (count + 1),
    )


def rescale_drifted(earlier: Features, today: Features, train: Split) -> tuple[Features, list[int]]:
    """Replace the scale of each number that has drifted since an earlier run.

    What the model has learned about such a number's high and low values then applies to today's.

    Args:
        earlier: The earlier run's statistics.
        today: Those of `train`.
        train: The new training rows.

    Returns:
        `earlier` with the new scales, and the indices of the dense columns that drifted.
    """
    dense = train.sample_rows().dense
    means, deviations, drifted = list(earlier.means), list(earlier.deviations), []
    for column in range(dense.shape[1]):
        is_present = ~np.isnan(dense[:, column])
        old, new = (fit.scaled(dense, [column])[is_present, 0] for fit in (earlier, today))
        if is_present.any() and _has_drifted(old, new):
            means[column], deviations[column] = today.means[column], today.deviations[column]
            drifted.append(column)
    return replace(earlier, means=means, deviations=deviations), drifted


def _has_drifted(old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether the old scale puts values out of range, or squeezes them into few bins.

    `old` and `new` are the same values under the two scales.
    """
    far = old[np.abs(old) > _FAMILIAR_DEVIATIONS]
    # The commonest far value does not count, since the model still tells it from the rest. So a
    # rare flag that has become common keeps its scale.
    merged = len(far) - np.unique(far, return_counts=True)[1].max(initial=0)
    return bool(
        2 * len(far) > len(old)
        or merged / len(old) > np.mean(np.abs(new) > _FAMILIAR_DEVIATIONS) + _DRIFTED_SHARE
        or 2 * _entropy(_bins(old)) < _entropy(_bins(new))
    )


def _entropy(bins: np.ndarray) -> float:
    shares = np.unique(bins, return_counts=True)[1] / len(bins)
    return float(-shares @ np.log(shares))


def _bins(scaled: np.ndarray) -> np.ndarray:
    bins = np.rint(
        (scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS) + MAX_DEVIATIONS) * BINS_PER_DEVIATION
    )
    return np.nan_to_num(bins, nan=BINS - 1).astype(np.uint32)


def table_rows_for(ids: float) -> int:
    """Return the table size, a power of two, for so many distinct `ids`."""
    return 1 << int(np.ceil(np.log2(max(ids * _ROWS_PER_ID, _FEWEST_ROWS))))


def _logarithm(dense: np.ndarray) -> np.ndarray:
    values = dense.astype(np.float64)
    return np.sign(values) * np.log1p(np.abs(values))
