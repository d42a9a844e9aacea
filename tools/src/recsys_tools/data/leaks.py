"""Finding columns that give the label away, as `nonclk`, `buy` or a dwell time do beside `click`.

They show in three ways. One predicts the label almost perfectly. One is nearly constant until the
event has happened. One is named like an outcome, and follows the label closely.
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

_SAMPLED_VALUES, _RANKED_OF_A_CLASS, _FEWEST_OF_A_CLASS = 1 << 22, 4000, 10
_ALMOST_PERFECT = 0.98
# A column of more ids than this names things, and a thing may decide the label in good faith.
_MOST_STATES = 16
# A column that waits for the event has up to so many values until then, such as 0 and missing.
_MOST_DEFAULTS = 3
# How much more often other values must come with the event than without it.
_RATIO, _RATIO_IF_NAMED, _AUC_IF_NAMED = 50, 10, 0.8
_THING = re.compile(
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
    """The columns that give the label away, each with what shows it, from rows all over `spool`."""
    rows = Split(spool, False, 0).spread(_SAMPLED_VALUES)
    labels = rows.labels == 1
    classes = np.flatnonzero(labels), np.flatnonzero(~labels)
    if min(map(len, classes)) < _FEWEST_OF_A_CLASS:
        return {}
    outcomes = {name for name in schema.inputs if _OUTCOME.fullmatch(name_key(name))}
    found, negatives_are_rare = {}, 3 * len(classes[1]) < len(rows)
    for name, values, is_state in _values(rows, schema):
        is_named = name in outcomes
        defaults = _MOST_DEFAULTS if is_state else 1
        # Only its name tells `skip` from `sold_out`, since both rule a click out.
        for event in (True, False) if is_named or negatives_are_rare else (True,):
            if share := _marked_share(values, labels == event, defaults, is_named):
                found[name] = f"has values that mark {share:.0%} of the rows with label {event:d}"
    ranked = rows.take(np.concatenate([_evenly(each, _RANKED_OF_A_CLASS) for each in classes]))
    for name, scores in _scores(ranked, schema):
        auc = _auc(scores, ranked.labels == 1)
        if (auc := max(auc, 1 - auc)) >= (_AUC_IF_NAMED if name in outcomes else _ALMOST_PERFECT):
            found[name] = f"alone predicts the label, with an AUC of {auc:.3f}"
    return {name: found[name] for name in schema.inputs if name in found}


def _values(rows: Rows, schema: Schema) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each column with one integer a row, and whether those may be states such as `paid`."""
    columns = dict(zip(schema.dense, rows.dense.view(np.uint32).T, strict=True))
    columns |= dict(zip(schema.categorical, rows.ids.T, strict=True))
    for index, name in enumerate(schema.multi_hot):
        sums = np.append(0, np.cumsum(rows.bag(index), dtype=np.int64))
        columns[name] = np.diff(sums[np.append(0, np.cumsum(rows.lengths[:, index], dtype=int))])
    for name, values in columns.items():
        yield name, values, not _names_things(name)


def _marked_share(values: np.ndarray, is_event: np.ndarray, defaults: int, is_named: bool) -> float:
    """The share of events that have values which other rows hardly ever have. 0 if by chance."""
    some = values[_evenly(np.flatnonzero(~is_event), _RANKED_OF_A_CLASS)]
    distinct, counts = np.unique(some, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:defaults]
    if 2 * counts[commonest].sum() < len(some):  # As in most columns, which this spares a pass.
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


def _scores(rows: Rows, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in zip(schema.dense, rows.dense.T, strict=True):
        yield name, np.nan_to_num(values, nan=-np.inf)
    every_row = np.arange(len(rows))
    columns = [(ids, every_row) for ids in rows.ids.T]
    for index in range(len(schema.multi_hot)):
        columns.append((rows.bag(index), every_row.repeat(rows.lengths[:, index])))
    for name, (ids, owners) in zip(schema.sparse, columns, strict=True):
        distinct, codes = np.unique(ids, return_inverse=True)
        if len(distinct) > _MOST_STATES:
            yield name, _has_most_telling_id(codes, owners, rows.labels == 1)
        elif not _names_things(name):
            yield name, _rates_elsewhere(codes, owners, rows.labels)


def _names_things(name: str) -> bool:
    key = name_key(name)
    return bool(_THING.fullmatch(key) or (is_named_like_id(key) and not _STATE_ID.search(key)))


def _has_most_telling_id(codes: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """1 for the rows with the id whose share differs most between the classes, as `missing` may."""
    weights = np.where(labels, 1 / labels.sum(), -1 / (~labels).sum())
    telling = np.abs(np.bincount(codes, weights[owners])).argmax()
    return np.bincount(owners, codes == telling, len(labels)).clip(max=1)


def _rates_elsewhere(codes: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, how far above the usual its ids' rates are in the other half of the rows."""
    excess, half, codes = labels[owners] - labels.mean(), owners % 2, 2 * codes
    size = codes.max(initial=0) + 2
    rates = np.bincount(codes + half, excess, size) / (np.bincount(codes + half, None, size) + 1)
    return np.bincount(owners, rates[codes + 1 - half], len(labels))


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~labels]), np.sort(scores[labels])
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean()) / 2 / len(negatives)


def _evenly(values: np.ndarray, most: int) -> np.ndarray:
    return values[:: -(-len(values) // most)]
