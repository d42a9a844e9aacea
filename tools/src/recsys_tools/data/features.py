"""Statistics fitted to the training rows: the scales of numbers, and the labels' rates."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from recsys_tools.data.order import Split

SAMPLE_BLOCKS = 512
# A number's logarithm is standardised, and clamped to so many standard deviations.
MAX_DEVIATIONS = 6
BINS, BINS_PER_DEVIATION = 64, 3
# A model has seen few values beyond so many deviations. A number has drifted if this share of its
# values has moved there.
_FAMILIAR_DEVIATIONS, _DRIFTED_SHARE = 4, 0.05
# What programs write for a missing number. One counts as such if the others are far from it.
_STAND_INS = [sign * (10.0**digits - 1) for digits in range(2, 8) for sign in (-1, 1)]


@dataclass(frozen=True)
class Features:
    """The fitted statistics. Run folders store these fields.

    Attributes:
        means: The mean of each dense column's signed logarithm, `sign(x) * log1p(abs(x))`.
        deviations: Its standard deviation.
        table_rows: The number of rows in each table of ids.
        positive_rates: The weighted fraction of rows in which each label is 1.
        mean_weight: The mean of the rows' weights.
        stand_ins: Pairs of a dense column's index and a value that is a missing number there.
    """

    means: list[float]
    deviations: list[float]
    table_rows: list[int]
    positive_rates: list[float]
    mean_weight: float = 1.0
    stand_ins: list[list[float]] = field(default_factory=list)

    def missing_values(self) -> np.ndarray:
        """Return the value that stands for a missing number in each dense column, or NaN."""
        values = np.full(len(self.means), np.nan, np.float32)
        for column, value in self.stand_ins:
            values[int(column)] = value
        return values

    def bins(self, dense: np.ndarray, columns: list[int]) -> np.ndarray:
        """Return the bin of each value in `dense[:, columns]`. Missing values get the last bin."""
        return _bins(self.scaled(dense, columns))

    def scaled(self, dense: np.ndarray, columns: list[int]) -> np.ndarray:
        """Return the standardised logarithms of `dense[:, columns]`, not yet clamped."""
        means, deviations = np.take(self.means, columns), np.take(self.deviations, columns)
        return (_logarithm(dense[:, columns], self.missing_values()[columns]) - means) / deviations


def fit_features(train: Split, labels: int) -> Features:
    """Fit all but the tables' sizes, to a sample of `train` so that time and memory are bounded."""
    origin, missing = None, _find_stand_ins(train.sample_rows().dense)
    moments = np.zeros((3, len(missing)))  # Counts, sums, and sums of squares.
    positives, weight, count = np.zeros(labels), 0.0, 0
    for rows in train.sample(SAMPLE_BLOCKS):
        weights = rows.row_weights().astype(np.float64)
        positives += (weights[:, None] * rows.label_columns(labels)).sum(0)
        weight, count = weight + weights.sum(), count + len(rows)
        logs = _logarithm(rows.dense, missing)
        if origin is None:
            # Sums around a typical value keep their precision for columns such as timestamps.
            origin = np.nan_to_num(np.fmax.reduce(logs))
        present, offsets = ~np.isnan(logs), np.nan_to_num(logs - origin)
        moments += [present.sum(0), offsets.sum(0), (offsets**2).sum(0)]
    assert origin is not None

    mean, square = moments[1:] / np.maximum(moments[0], 1)
    deviation, mean_weight = np.sqrt(np.maximum(square - mean**2, 0)), float(weight / count) or 1.0
    return Features(
        means=(origin + mean).tolist(),
        deviations=np.where(deviation > 1e-9, deviation, 1).tolist(),
        table_rows=[],
        positive_rates=((positives / mean_weight + 0.5) / (count + 1)).tolist(),
        mean_weight=mean_weight,
        stand_ins=_pairs(missing),
    )


def _find_stand_ins(dense: np.ndarray) -> np.ndarray:
    """Return each column's stand-in for a missing number, such as -9999, or NaN."""
    found = np.full(dense.shape[1], np.nan, np.float32)
    for column, values in enumerate(dense.T):
        for value in np.intersect1d([np.fmin.reduce(values), np.fmax.reduce(values)], _STAND_INS):
            others = values[(values != value) & ~np.isnan(values)]
            if len(others) and (others / value).max() < 0.5:
                found[column] = value
    return found


def continue_features(
    earlier: Features,
    today: Features,
    columns: Sequence[int | None],
    train: Split,
    dates: Collection[int] = (),
) -> tuple[Features, list[int]]:
    """Give each number the scale that it had in an earlier run, unless it has drifted since.

    What the model has learned about a drifted number's high and low values applies to today's.

    Args:
        earlier: The earlier run's statistics.
        today: Those of `train`.
        columns: For each of today's dense columns, its index in the earlier run, if it had one.
        train: The new training rows.
        dates: The dense columns that never drift, since a later day is not an earlier one rescaled.

    Returns:
        `today` with those scales, and the indices of the dense columns that drifted.
    """
    dense, before = train.sample_rows().dense, earlier.missing_values()
    missing = today.missing_values()
    known = {column: old for column, old in enumerate(columns) if old is not None}
    means, deviations, drifted = list(today.means), list(today.deviations), []
    for column, old in known.items():
        missing[column] = missing[column] if np.isnan(before[old]) else before[old]
        logs = _logarithm(dense[:, column], missing[column])
        logs = logs[~np.isnan(logs)]
        scales = [
            (fit.means[at], fit.deviations[at]) for fit, at in ((earlier, old), (today, column))
        ]
        scaled = ((logs - mean) / deviation for mean, deviation in scales)
        if len(logs) and column not in dates and _has_drifted(*scaled):
            drifted.append(column)
        else:
            means[column], deviations[column] = scales[0]
    return replace(today, means=means, deviations=deviations, stand_ins=_pairs(missing)), drifted


def _pairs(missing: np.ndarray) -> list[list[float]]:
    return [[column, float(value)] for column, value in enumerate(missing) if not np.isnan(value)]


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


def _logarithm(dense: np.ndarray, missing: np.ndarray) -> np.ndarray:
    values = np.where(dense == missing, np.nan, dense.astype(np.float64))
    return np.sign(values) * np.log1p(np.abs(values))
