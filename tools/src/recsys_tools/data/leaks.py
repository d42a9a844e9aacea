"""Finding columns that give the label away, as `nonclk` does beside `clk`."""

from collections.abc import Iterator

import numpy as np

from recsys_tools.data.order import Part
from recsys_tools.data.rows import Rows
from recsys_tools.data.schema import Schema

_SUSPICIOUS_AUC = 0.98
_FEWEST_OF_A_CLASS = 10


def telling_columns(train: Part, schema: Schema) -> dict[str, float]:
    """The columns that alone predict the label almost perfectly, each with that AUC."""
    rows = next(train.sample(train.blocks_at_once))
    labels = rows.labels == 1
    if min(labels.sum(), (~labels).sum()) < _FEWEST_OF_A_CLASS:
        return {}
    found: dict[str, float] = {}
    for name, scores in _scores(rows, schema):
        auc = _auc(scores, labels)
        if (auc := max(auc, 1 - auc)) >= _SUSPICIOUS_AUC:
            found[name] = max(auc, found.get(name, 0))
    return found


def _scores(rows: Rows, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in zip(schema.dense, rows.dense.T, strict=True):
        yield name, np.nan_to_num(values, nan=-np.inf)
    every_row = np.arange(len(rows))
    for name, ids in zip(schema.categorical, rows.ids.T, strict=True):
        yield name, _rates_elsewhere(ids, every_row, rows.labels)
    for index, name in enumerate(schema.multi_hot):
        owners = every_row.repeat(rows.lengths[:, index])
        yield name, _rates_elsewhere(rows.bag(index), owners, rows.labels)


def _rates_elsewhere(ids: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, how far above the usual its ids' rates are in the other half of the rows."""
    excess, half = labels[owners] - labels.mean(), owners % 2
    codes = 2 * np.unique(ids, return_inverse=True)[1]
    size = codes.max(initial=0) + 2
    rates = np.bincount(codes + half, excess, size) / (np.bincount(codes + half, None, size) + 1)
    return np.bincount(owners, rates[codes + 1 - half], len(labels))


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~labels]), np.sort(scores[labels])
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean()) / 2 / len(negatives)
