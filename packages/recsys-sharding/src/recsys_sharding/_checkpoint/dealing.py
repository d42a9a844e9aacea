"""Deals the states that some ranks saved of a metric out to another number of ranks.

The metric's own reductions must then give what they gave before.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys_sharding._adapters.metrics import MetricView, Queue, rows_in_window, shared_counters


class MetricState(NamedTuple):
    states: dict[str, Any]
    counters: dict[str, Any]
    queues: dict[str, Queue]


def deal(view: MetricView, saved: list[MetricState], ranks: int) -> list[MetricState]:
    states, rows = view.merged_moments([each.states for each in saved]), [None] * ranks
    dealt: dict[str, list[Any]] = {}
    for name in states[0]:
        values = [each[name] for each in states if name in each]
        if view.keeps_last_rows(name):
            counts = [rows_in_window(each.counters) for each in saved]
            if set(counts) == {0}:
                dealt[name] = values[:1] * ranks
            else:
                dealt[name] = _by_age(values, counts, ranks)
                rows = [share[0].shape[-1] for share in dealt[name]]
        elif isinstance(values[0], list):
            dealt[name] = _lists(values, view.concatenates(name), ranks)
        elif view.concatenates(name):
            dealt[name] = [rows for (rows,) in _lists([values], True, ranks)]
        else:
            dealt[name] = _tensors(view, name, values, ranks)
    names = {name for each in saved for name in each.queues} & dealt.keys()
    queues = {name: _queues(view, name, saved, ranks) for name in names}
    return [
        MetricState(
            {name: shares[rank] for name, shares in dealt.items()},
            shared_counters([each.counters for each in saved], rows[rank]),
            {name: shares[rank] for name, shares in queues.items()},
        )
        for rank in range(ranks)
    ]


def _tensors(view: MetricView, name: str, values: list[Tensor], ranks: int) -> list[Tensor]:
    """The first rank gets the total, and the others whatever leaves it so: zeros for a sum, the
    total itself for a mean or a minimum."""
    reduce, default = view.reductions[name], view.defaults[name].to(values[-1])
    if reduce is not None:
        # A rank that saw no rows may still have a default of another shape.
        stacked = torch.stack(
            torch.broadcast_tensors(*(each.to(default.device) for each in values))
        )
        if isinstance(total := reduce(stacked), Tensor) and total.shape == stacked.shape[1:]:
            for other in (torch.zeros_like(total), total, default.to(total).expand_as(total)):
                shares = [total, *[other] * (ranks - 1)]
                if torch.allclose(reduce(torch.stack(shares)), total, atol=0, equal_nan=True):
                    return shares
    elif len(values) <= ranks:
        return [*values, *[default] * (ranks - len(values))]
    elif all(torch.equal(each, default) for each in values[ranks:]):
        return values[:ranks]
    raise ValueError(
        f"the state {name!r} of {type(view.module).__name__} was saved by {len(values)} rank(s), "
        f"and its dist_reduce_fx cannot merge it for {ranks}. Load it on as many ranks as before, "
        "or give the metric another name to start it afresh"
    )


def _lists(lists: list[list[Any]], concatenates: bool, ranks: int) -> list[list[Any]]:
    """torchmetrics gathers a list item by item, so each rank must get as many tensors."""
    items = [item for each in lists for item in each]
    has_tensors = bool(items) and all(isinstance(item, Tensor) for item in items)
    if concatenates and has_tensors:
        rows = torch.cat([torch.atleast_1d(item) for item in items])
        return [[part.clone()] for part in rows.tensor_split(ranks)]
    columns = itertools.zip_longest(*lists)  # The order in which they are gathered.
    items = [item for column in columns for item in column if item is not None]
    if has_tensors:
        items += [torch.atleast_1d(items[0])[:0]] * (-len(items) % ranks)
    return [items[rank::ranks] for rank in range(ranks)]


def _by_age(lists: list[list[Tensor]], counts: list[Any], ranks: int) -> list[list[Tensor]]:
    """Each rank gets old and new rows alike, since each drops its own oldest."""
    parts = [torch.cat(each, -1) for each in lists]
    parts = [
        p if n is None else p[..., p.shape[-1] - n :] for p, n in zip(parts, counts, strict=True)
    ]
    ages = torch.cat([torch.arange(-part.shape[-1], 0) for part in parts])
    rows = torch.cat(parts, -1)[..., ages.argsort(stable=True)]
    return [[rows[..., rank::ranks].clone()] for rank in range(ranks)]


def _queues(view: MetricView, name: str, saved: list[MetricState], ranks: int) -> list[Queue]:
    """The ranks' batches of one step are merged, as the window's sum is."""
    queues = [each.queues[name] for each in saved if name in each.queues]
    length, like = max(len(sizes) for _, sizes in queues), queues[0][0]
    sums = [like.new_zeros(length, *like.shape[1:]) for _ in saved]
    rows = [0] * length
    for padded, (own, sizes) in zip(sums, queues, strict=False):
        padded[-len(sizes) :] = own
        for age, size in enumerate(reversed(sizes), 1):
            rows[-age] += size
    sizes = [-(-count // ranks) for count in rows]  # A rank's window is its share of the whole.
    return [(share, sizes) for share in _tensors(view, name, sums, ranks)]
