"""Collects and loads the complete state of metrics, and reshards it for another number of ranks.

The state of a module that holds metrics is its `state_dict()`, plus the metric states that are not
persistent. Counters and TorchRec's windows are not metric states, and go into the dict's
`_metadata` as each metric's `_Extras`.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.metrics import (
    Counters,
    MetricState,
    MetricView,
    Window,
    find_metrics,
    is_metric,
    resharded_counters,
    rows_in_window,
)
from recsys_sharding._checkpoint.files.format import HEADER, StateDict, canonical, canonical_keys

_Extras = TypedDict(
    "_Extras",
    {
        "class": str,
        "shapes": dict[str, list[int]],  # Of the states' defaults.
        "counters": Counters,
        "queues": dict[str, Window],
        "epochs": int,
    },
    total=False,
)


class ModelMetrics(nn.Module):
    """A module that holds only the metrics of `model`, under the names that they have there."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._prefixes: tuple[str, ...] = ()
        for path, view in find_metrics(sharded_model.unwrapped(model)):
            if path and not canonical(path).startswith(self._prefixes):
                self._modules[canonical(path)] = view.module
                self._prefixes += (f"{canonical(path)}.",)
        self._weights = {canonical(name) for name, _ in self.named_parameters()}

    def owns(self, name: str) -> bool:
        """Return whether a name of the model's state dict is a metric's state, and not a weight."""
        return name.startswith(self._prefixes) and name not in self._weights


def has_metrics(value: object) -> bool:
    """Return whether `value` is a metric, or a module with one inside."""
    return isinstance(value, nn.Module) and any(find_metrics(value))


def collect_state(module: nn.Module) -> StateDict:
    """Return this rank's complete state of `module`, with canonical names."""
    for _, view in find_metrics(module):
        view.refresh_members()
    state_dict = module.state_dict()  # This applies a metric's buffered updates.
    state = canonical_keys(state_dict)
    extras: dict[str, _Extras] = {}
    for prefix, view in _metrics_of(module):
        state |= {prefix + name: value for name, value in view.local_states().items()}
        extras[prefix] = {
            "class": type(view.module).__name__,
            "shapes": _shapes(view),
            "counters": view.counters(),
            "queues": view.windows(),
            "epochs": view.epochs,
        }
    return _with_extras(state, state_dict, extras)


def with_canonical_names(state: StateDict) -> StateDict:
    """Like `canonical_keys`, but it keeps the state dict's `_metadata`."""
    return _with_extras(canonical_keys(state), state, _extras(state))


def require_same_kinds(module: nn.Module, state: StateDict, owner: str) -> None:
    """Raise `ValueError` if a metric of `module` has another class or shape in the saved `state`.

    `owner` names the module in the message.
    """
    for prefix, view in _metrics_of(module, state):
        if view.defaults and (saved := _extras(state).get(prefix)):
            kind, shapes = type(view.module).__name__, _shapes(view)
            is_same = all(saved["shapes"].get(name, size) == size for name, size in shapes.items())
            if not is_same or saved["class"] != kind:
                raise ValueError(
                    f"{prefix[:-1] or 'the metric'} in {owner} was saved as a {saved['class']} "
                    f"with {saved['shapes']}, but is a {kind} with {shapes}. Give it another name "
                    "to start it afresh"
                )


def added_or_removed(module: nn.Module, state: StateDict) -> list[str]:
    """Return the names of the metrics that only `module` has, or only the saved `state`."""
    prefixes = _extras(state).keys() ^ dict(_metrics_of(module, state)) if _extras(state) else ()
    return sorted(prefix[:-1] for prefix in prefixes)


def install_state(module: nn.Module, state: StateDict) -> None:
    """Load a state with canonical names into any module, with or without metrics."""
    own_names = {canonical(name): name for name in module.state_dict()}
    values = {own_names.get(name, name): value for name, value in state.items()}
    loaded = []
    for prefix, view in _metrics_of(module, state):
        loaded.append((view, saved := _state_of(view, prefix, state)))
        for name, value in saved.states.items():
            saved.states[name] = view.copy_to_device(name, value)
            if prefix + name in own_names:
                values[own_names[prefix + name]] = saved.states[name]
            else:
                values.pop(prefix + name, None)
    state_dict = _with_extras(values, state, {})
    if isinstance(module, ModelMetrics) or is_metric(module):
        module.load_state_dict(state_dict, strict=False)  # A run may gain or lose a metric.
    else:
        module.load_state_dict(state_dict)
    for view, saved in loaded:
        view.finish_load(saved)


def _metrics_of(
    module: nn.Module, state: StateDict | None = None
) -> Iterator[tuple[str, MetricView]]:
    """Yield `(name prefix, metric)`. A `MetricTracker` first gets as many epochs as `state`."""
    for path, view in find_metrics(module):
        prefix = canonical(f"{path}.").lstrip(".")
        view.add_epochs_up_to(_extras(state).get(prefix, {}).get("epochs", 0))
        yield prefix, view


def _state_of(view: MetricView, prefix: str, state: StateDict) -> MetricState:
    extras = _extras(state).get(prefix, {})
    states = {name: state[prefix + name] for name in view.defaults if prefix + name in state}
    return MetricState(states, extras.get("counters", {}), extras.get("queues", {}))


def _shapes(view: MetricView) -> dict[str, list[int]]:
    return {name: list(v.shape) for name, v in view.defaults.items() if isinstance(v, Tensor)}


def _extras(state: StateDict | None) -> dict[str, _Extras]:
    """Return the extras by each metric's prefix. Older checkpoints have none."""
    return getattr(state, "_metadata", {}).get(HEADER, {})


def _with_extras(values: StateDict, original: StateDict, extras: dict[str, _Extras]) -> StateDict:
    """Return a state dict of `values`, with the `_metadata` of `original` and with `extras`."""
    state = OrderedDict(values)
    vars(state)["_metadata"] = {**getattr(original, "_metadata", {}), HEADER: extras}
    return state


# Resharding. A metric's own reductions must give the same result over the new ranks as before.


def reshard_state(module: nn.Module, saved: list[StateDict], ranks: int) -> list[StateDict]:
    """Return a state for each of `ranks` ranks, from the states that all ranks `saved`.

    Values that are not a metric's come from the first saved state. Raises `ValueError` for a
    metric state that its reduction cannot merge.
    """
    first = saved[0]
    states = [_with_extras(first, first, dict(_extras(first))) for _ in range(ranks)]
    for prefix, view in _metrics_of(module, first):
        resharded = _reshard_metric(view, [_state_of(view, prefix, old) for old in saved], ranks)
        for state, new in zip(states, resharded, strict=True):
            state.update({prefix + name: value for name, value in new.states.items()})
            if extras := _extras(state).get(prefix):
                _extras(state)[prefix] = {**extras, "counters": new.counters, "queues": new.windows}
    return states


def _reshard_metric(view: MetricView, saved: list[MetricState], ranks: int) -> list[MetricState]:
    states = view.merge_correlation_states([old.states for old in saved])
    window_rows: Sequence[int | None] = [None] * ranks
    by_rank: dict[str, Sequence[object]] = {}
    for name in states[0]:
        values = [old[name] for old in states if name in old]
        if view.is_row_window(name):
            counts = [rows_in_window(old.counters) for old in saved]
            if set(counts) == {0}:
                by_rank[name] = values[:1] * ranks
            else:
                by_rank[name] = rows = _reshard_row_window(values, counts, ranks)
                window_rows = [own[0].shape[-1] for own in rows]
        elif isinstance(values[0], list):
            by_rank[name] = _reshard_lists(values, view.concatenates(name), ranks)
        elif view.concatenates(name):
            by_rank[name] = [tensor for (tensor,) in _reshard_lists([values], True, ranks)]
        else:
            by_rank[name] = _reshard_tensors(view, name, values, ranks)
    names = {name for old in saved for name in old.windows} & by_rank.keys()
    windows = {name: _reshard_windows(view, name, saved, ranks) for name in names}
    return [
        MetricState(
            {name: values[rank] for name, values in by_rank.items()},
            resharded_counters([old.counters for old in saved], window_rows[rank]),
            {name: values[rank] for name, values in windows.items()},
        )
        for rank in range(ranks)
    ]


def _reshard_tensors(view: MetricView, name: str, values: list[Tensor], ranks: int) -> list[Tensor]:
    """Give the first rank the reduced value, and the others a value that does not change it.

    That is zeros for a sum, and the reduced value itself for a mean or a minimum.
    """
    reduce, default = view.reductions[name], view.defaults[name].to(values[-1])
    if reduce is not None:
        # A rank that saw no rows may still have a default of another shape.
        stacked = torch.stack(torch.broadcast_tensors(*(v.to(default.device) for v in values)))
        if isinstance(total := reduce(stacked), Tensor) and total.shape == stacked.shape[1:]:
            for neutral in (torch.zeros_like(total), total, default.to(total).expand_as(total)):
                by_rank = [total, *[neutral] * (ranks - 1)]
                if torch.allclose(reduce(torch.stack(by_rank)), total, atol=0, equal_nan=True):
                    return by_rank
    elif len(values) <= ranks:
        return [*values, *[default] * (ranks - len(values))]
    elif all(torch.equal(value, default) for value in values[ranks:]):
        return values[:ranks]
    raise ValueError(
        f"the state {name!r} of {type(view.module).__name__} was saved by {len(values)} rank(s), "
        f"and its dist_reduce_fx cannot merge it for {ranks}. Load it on as many ranks as before, "
        "or give the metric another name to start it afresh"
    )


def _reshard_lists(lists: list[list[Tensor]], concatenates: bool, ranks: int) -> list[list[Tensor]]:
    """Split the items of list states over the ranks. A custom metric's may be any objects.

    torchmetrics gathers a list item by item, so every rank must get the same number of tensors.
    """
    items = [item for own in lists for item in own]
    has_tensors = bool(items) and all(isinstance(item, Tensor) for item in items)
    if concatenates and has_tensors:
        rows = torch.cat([torch.atleast_1d(item) for item in items])
        return [[own.clone()] for own in rows.tensor_split(ranks)]
    columns = itertools.zip_longest(*lists)  # The order in which they are gathered.
    items = [item for column in columns for item in column if item is not None]
    if has_tensors:
        items += [torch.atleast_1d(items[0])[:0]] * (-len(items) % ranks)
    return [items[rank::ranks] for rank in range(ranks)]


def _reshard_row_window(
    lists: list[list[Tensor]], counts: list[int | None], ranks: int
) -> list[list[Tensor]]:
    """Interleave the rows by age, since each rank drops its own oldest rows first.

    `counts` says how many of a rank's last rows are real, or None if all are.
    """
    windows = [torch.cat(own, -1) for own in lists]
    windows = [
        window if count is None else window[..., window.shape[-1] - count :]
        for window, count in zip(windows, counts, strict=True)
    ]
    ages = torch.cat([torch.arange(-window.shape[-1], 0) for window in windows])
    rows = torch.cat(windows, -1)[..., ages.argsort(stable=True)]
    return [[rows[..., rank::ranks].clone()] for rank in range(ranks)]


def _reshard_windows(
    view: MetricView, name: str, saved: list[MetricState], ranks: int
) -> list[Window]:
    """Merge all ranks' batches of each step, and reshard their sums like the state itself."""
    windows = [old.windows[name] for old in saved if name in old.windows]
    length, like = max(len(sizes) for _, sizes in windows), windows[0][0]
    sums = [like.new_zeros(length, *like.shape[1:]) for _ in saved]
    rows = [0] * length
    for aligned, (own_sums, sizes) in zip(sums, windows, strict=False):
        aligned[-len(sizes) :] = own_sums
        for age, size in enumerate(reversed(sizes), 1):
            rows[-age] += size
    sizes = [-(-count // ranks) for count in rows]  # TorchRec divides a window among the ranks.
    return [(own_sums, sizes) for own_sums in _reshard_tensors(view, name, sums, ranks)]
