"""The whole state of a module that holds metrics: one rank's, or dealt out to other ranks.

It is the module's `state_dict()` with the states that are not persistent added. What is no state,
such as counters and the queues of TorchRec's windows, is kept as notes in the dict's metadata.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from recsys_sharding._adapters import metrics, sharded_model
from recsys_sharding._adapters.metrics import MetricView
from recsys_sharding._checkpoint import dealing
from recsys_sharding._checkpoint.format import HEADER
from recsys_sharding._checkpoint.names import plain, plain_keys

State = Any  # An OrderedDict with torch's `_metadata`.


class ModelMetrics(nn.Module):
    """The metrics inside a model, under the names that they have there."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._prefixes: tuple[str, ...] = ()
        for path, view in metrics.views(sharded_model.unwrapped(model)):
            if path and not plain(path).startswith(self._prefixes):
                self._modules[plain(path)] = view.module
                self._prefixes += (f"{plain(path)}.",)
        self._weights = {plain(name) for name, _ in self.named_parameters()}

    def owns(self, name: str) -> bool:
        """Whether a name of the model's state dict is a metric's state, and not a weight."""
        return name.startswith(self._prefixes) and name not in self._weights


def has_metrics(module: object) -> bool:
    return isinstance(module, nn.Module) and any(metrics.views(module))


def collect(module: nn.Module) -> State:
    for _, view in metrics.views(module):
        view.refresh_members()
    state_dict, notes = module.state_dict(), {}  # This applies updates that a metric holds back.
    state = plain_keys(state_dict)
    for prefix, view in _views(module):
        state |= {prefix + name: value for name, value in view.local_states().items()}
        notes[prefix] = {
            "class": type(view.module).__name__,
            "shapes": _shapes(view),
            "counters": view.counters(),
            "queues": view.queues(),
            "epochs": view.epochs,
        }
    return _with_notes(state, state_dict, notes)


def check(module: nn.Module, state: State, what: str) -> None:
    """Raise if a metric is of another kind than the one that was saved in its place."""
    for prefix, view in _views(module, state):
        if view.defaults and (saved := _notes(state).get(prefix)):
            kind, shapes = type(view.module).__name__, _shapes(view)
            is_same = all(saved["shapes"].get(name, size) == size for name, size in shapes.items())
            if not is_same or saved["class"] != kind:
                raise ValueError(
                    f"{prefix[:-1] or 'the metric'} in {what} was saved as a {saved['class']} with "
                    f"{saved['shapes']}, but is a {kind} with {shapes}. Give it another name to "
                    "start it afresh"
                )


def new_or_gone(module: nn.Module, state: State) -> list[str]:
    prefixes = _notes(state).keys() ^ dict(_views(module, state)) if _notes(state) else ()
    return sorted(prefix[:-1] for prefix in prefixes)


def deal(module: nn.Module, saved: list[State], ranks: int) -> list[State]:
    """States for `ranks` ranks, from which each metric computes what it would from `saved`."""
    first = saved[0]
    shares = [_with_notes(first, first, dict(_notes(first))) for _ in range(ranks)]
    for prefix, view in _views(module, first):
        parts = [_part(view, prefix, state) for state in saved]
        for share, part in zip(shares, dealing.deal(view, parts, ranks), strict=True):
            share.update({prefix + name: value for name, value in part.states.items()})
            if notes := _notes(share).get(prefix):
                _notes(share)[prefix] = notes | {"counters": part.counters, "queues": part.queues}
    return shares


def install(module: nn.Module, state: State) -> None:
    """Load a state whose names are plain into any module, with or without metrics."""
    own_names = {plain(name): name for name in module.state_dict()}
    values = {own_names.get(name, name): value for name, value in state.items()}
    parts = []
    for prefix, view in _views(module, state):
        parts.append((view, part := _part(view, prefix, state)))
        for name, value in part.states.items():
            part.states[name] = view.placed(name, value)
            if prefix + name in own_names:
                values[own_names[prefix + name]] = part.states[name]
            else:
                values.pop(prefix + name, None)
    loaded = _with_notes(values, state, {})
    if isinstance(module, ModelMetrics) or metrics.is_metric(module):
        module.load_state_dict(loaded, strict=False)  # A metric may be added to a run, or removed.
    else:
        module.load_state_dict(loaded)
    for view, part in parts:
        view.finish_load(*part)


def with_plain_names(state: State) -> State:
    return _with_notes(plain_keys(state), state, _notes(state))


def _views(module: nn.Module, state: State = None) -> Iterator[tuple[str, MetricView]]:
    """Each module of a metric, with the prefix of its keys."""
    for path, view in metrics.views(module):
        prefix = plain(f"{path}.").lstrip(".")
        view.epochs = _notes(state).get(prefix, {}).get("epochs", 0)
        yield prefix, view


def _part(view: MetricView, prefix: str, state: State) -> dealing.MetricState:
    notes = _notes(state).get(prefix, {})
    states = {name: state[prefix + name] for name in view.defaults if prefix + name in state}
    return dealing.MetricState(states, notes.get("counters", {}), notes.get("queues", {}))


def _shapes(view: MetricView) -> dict[str, list[int]]:
    return {name: list(v.shape) for name, v in view.defaults.items() if isinstance(v, Tensor)}


def _notes(state: State) -> dict[str, Any]:
    return getattr(state, "_metadata", {}).get(HEADER, {})


def _with_notes(values: dict[str, Any], original: State, notes: dict[str, Any]) -> State:
    state: State = OrderedDict(values)
    state._metadata = {**getattr(original, "_metadata", {}), HEADER: notes}
    return state
