"""Finding columns that give the label away, as `nonclk`, `buy` or a dwell time do beside `click`.

A column is a leak if any of these is true:

- It alone predicts the label almost perfectly.
- It has a default value, such as 0, in nearly all rows but those where the event happened.
- It is named like an outcome, and follows the label closely.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from recsys_tools.data.chunks import name_key
from recsys_tools.data.order import Split
from recsys_tools.data.roles import is_named_like_id
from recsys_tools.data.schema import Schema
from recsys_tools.data.spool import Rows, Spool

_SAMPLED_VALUES = 1 << 22
_RANKED_OF_A_CLASS = 4000  # The rows of each class that an AUC is computed from.
_FEWEST_OF_A_CLASS = 10
_ALMOST_PERFECT = 0.98
# A column with more ids than this has entities, such as items, which may honestly decide the label.
_MOST_STATES = 16
# How many values a column may have in rows without the event, such as 0 and missing.
_MOST_DEFAULTS = 3
# How much more often other values must come with the event than without it.
_RATIO, _RATIO_IF_NAMED, _AUC_IF_NAMED = 50, 10, 0.8
_ENTITY = re.compile(
    r"user|item|product|movie|video|customer|ad|campaign|site|shop|seller|author|sku|city|country"
)
_STATE_ID = re.compile(r"(action|status|outcome|result|eventtype)(type)?id$")
_OUTCOME = re.compile(
    r"(is|has|did|was)?(no|non|not)?("
    r"click(ed)?|clk|buy|bought|purchased?|ordered|conver(t|ted|sion)|attributed|install(ed)?"
    r"|(add(ed)?(to)?)?cart|liked?|shared|skip(ped)?|finish(ed)?|bounced?|longview|label|target"
    r"|outcome|revenue|dwell"
    r"|(dwell|watch|play|stay|read|view)(ing)?(time|duration|ratio)|time(spent|onpage)"
    r")(flag|label|ms|s|secs?|seconds|mins?|minutes)?"
)


def find_leaks(spool: Spool, schema: Schema) -> dict[str, str]:
    """Return the columns that give a label away, each with the evidence as a phrase.

    It examines a sample from all over `spool`, whose rows `schema` encoded.
    """
    rows = Split(spool, test=False, test_fraction=0).sample_rows(_SAMPLED_VALUES)
    found: dict[str, str] = {}
    for label, labels in zip(schema.labels, rows.label_columns(len(schema.labels)).T, strict=True):
        which = f" ({label})" if len(schema.labels) > 1 else ""
        found |= {name: why + which for name, why in _leaks_of(labels == 1, rows, schema).items()}
    return {name: found[name] for name in schema.inputs if name in found}


def _leaks_of(labels: np.ndarray, rows: Rows, schema: Schema) -> dict[str, str]:
    classes = np.flatnonzero(labels), np.flatnonzero(~labels)
    if min(map(len, classes)) < _FEWEST_OF_A_CLASS:
        return {}
    outcomes = {name for name in schema.inputs if _OUTCOME.fullmatch(name_key(name))}
    found, negatives_are_rare = {}, 3 * len(classes[1]) < len(rows)
    for name, values in _values(rows, schema):
        is_named = name in outcomes
        defaults = 1 if _names_entities(name) else _MOST_DEFAULTS
        # The event may be the negative label. `skip` is such a leak and `sold_out` is not, but both
        # rule out a click, so only the name tells them apart.
        for event in (True, False) if is_named or negatives_are_rare else (True,):
            if share := _marked_share(values, labels == event, defaults, is_named):
                found[name] = f"has values that mark {share:.0%} of the rows with label {event:d}"
    ranked = np.concatenate([_evenly(part, _RANKED_OF_A_CLASS) for part in classes])
    for name, scores in _scores(rows.take(ranked), labels[ranked], schema):
        auc = _auc(scores, labels[ranked])
        if (auc := max(auc, 1 - auc)) >= (_AUC_IF_NAMED if name in outcomes else _ALMOST_PERFECT):
            found[name] = f"alone predicts the label, with an AUC of {auc:.3f}"
    return found


def _values(rows: Rows, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column's name and one integer for each row. A list gives the sum of its ids."""
    columns = dict(zip(schema.dense, rows.dense.view(np.uint32).T, strict=True))
    columns |= dict(zip(schema.categorical, rows.ids.T, strict=True))
    columns |= dict(zip(schema.times, rows.times.T, strict=True))
    for index, name in enumerate(schema.multi_hot):
        sums = np.append(0, np.cumsum(rows.bag(index).astype(np.int64)))
        columns[name] = np.diff(sums[np.append(0, np.cumsum(rows.lengths[:, index], dtype=int))])
    yield from columns.items()


def _marked_share(values: np.ndarray, is_event: np.ndarray, defaults: int, is_named: bool) -> float:
    """Return the share of events that have a value which other rows hardly ever have.

    Returns 0 if there are no such values, or if chance could explain them.

    Args:
        values: One integer for each row.
        is_event: Which rows are events.
        defaults: How many of the commonest values among the other rows may be defaults.
        is_named: Whether the column is named like an outcome, which takes less evidence.
    """
    some = values[_evenly(np.flatnonzero(~is_event), _RANKED_OF_A_CLASS)]
    distinct, counts = np.unique(some, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:defaults]
    if 2 * counts[commonest].sum() < len(some):  # Most columns have no default, and stop here.
        return 0
    events, others = values[is_event], values[~is_event]
    for usual in distinct[commonest]:
        events, others = events[events != usual], others[others != usual]
        if not len(events):
            break
        precision, rate = len(events) / (len(events) + len(others)), is_event.mean()
        ratio = len(events) / max(len(others), 1e-9) * (1 - rate) / rate
        # By Chernoff's bound, chance gives such a share of events less often than exp(-surprise).
        surprise = len(events) * math.log(precision / rate)
        surprise += len(others) * math.log(max(1 - precision, 1e-9) / (1 - rate))
        if is_named:
            if ratio >= _RATIO_IF_NAMED and surprise > 7:
                return len(events) / is_event.sum()
        elif ratio >= _RATIO and precision >= _ALMOST_PERFECT and surprise > 20:
            return len(events) / is_event.sum()
    return 0


def _scores(rows: Rows, labels: np.ndarray, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column's name, and a score for each row that is made from that column alone."""
    for name, values in zip(schema.dense, rows.dense.T, strict=True):
        yield name, np.nan_to_num(values, nan=-np.inf)
    every_row = np.arange(len(rows))
    columns = [(ids, every_row) for ids in rows.ids.T]
    for index in range(len(schema.multi_hot)):
        columns.append((rows.bag(index), every_row.repeat(rows.lengths[:, index])))
    columns += [(hours, every_row) for hours in rows.times.T]
    for name, (ids, owners) in zip(schema.sparse + schema.times, columns, strict=True):
        distinct, codes = np.unique(ids, return_inverse=True)
        if len(distinct) > _MOST_STATES:
            yield name, _has_most_telling_id(codes, owners, labels)
        elif not _names_entities(name):
            yield name, _cross_fitted_rates(codes, owners, labels)


def _names_entities(name: str) -> bool:
    """Return whether a column is named for entities such as users, and not for states."""
    key = name_key(name)
    return bool(_ENTITY.fullmatch(key) or (is_named_like_id(key) and not _STATE_ID.search(key)))


def _has_most_telling_id(codes: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return 1 for the rows that have the id whose frequency differs most between the classes.

    `codes` numbers the ids, and `owners` gives the row of each.
    """
    weights = np.where(labels, 1 / labels.sum(), -1 / (~labels).sum())
    telling = np.abs(np.bincount(codes, weights[owners])).argmax()
    return np.bincount(owners, codes == telling, len(labels)).clip(max=1)


def _cross_fitted_rates(codes: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Score each row by its ids' excess rate of positives in the other half of the rows."""
    excess, half, codes = labels[owners] - labels.mean(), owners % 2, 2 * codes
    size = codes.max(initial=0) + 2
    rates = np.bincount(codes + half, excess, size) / (np.bincount(codes + half, None, size) + 1)
    return np.bincount(owners, rates[codes + 1 - half], len(labels))


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~labels]), np.sort(scores[labels])
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean()) / 2 / len(negatives)


def _evenly(values: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of `values`, evenly spaced."""
    return values[:: -(-len(values) // most)]
