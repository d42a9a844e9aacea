"""Deciding, step by step, whether the dense part of the model runs from a CUDA graph.

A shape of batch runs as written the first time, runs under a `Probe` the second, and is captured
the third. A change to the model's Python state starts that again.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from recsys_pipeline import _batch, _model
from recsys_pipeline._agreement import Agreement
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import (
    kjts,
    nn_modules,
)
from recsys_pipeline._graphs.capture import DenseGraph, Uncapturable
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.snapshot import Snapshot
from recsys_pipeline._graphs.static_ids import StaticIds, lookup_form
from recsys_pipeline._overlap.calls import Call
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._patching import overriding
from recsys_pipeline._streams import Staged

_logger = logging.getLogger("recsys_pipeline")

_MOST_GRAPHS = 4
_MOST_SHAPES = 256
# State that changes this many times in a row, each within so few steps, is not worth capturing.
_MOST_CHANGES, _FEW_STEPS = 8, 50


class _NotYet(Exception):
    """An ordinary reason for a step to run as written."""


@dataclass
class _Shape:
    probe: Probe | None = None
    graph: DenseGraph | None = None
    obstacle: str | None = None
    # While every step has this `lookup_form`, the lookups are in the graph too.
    lookups: list[Any] | None = None
    # Without the lookups, for the steps at which those in `graph` would report statistics.
    reporting_graph: DenseGraph | None = None


@dataclass
class _Mode:
    """Training's graphs, or evaluation's."""

    shapes: dict[Any, _Shape] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    obstacle: str | None = None
    quiet_steps: int = 0
    changes: int = 0
    new_shapes: int = 0


class GraphCache:
    def __init__(
        self,
        model: nn.Module,
        early: dict[str, nn.Module],
        device: torch.device,
        has_custom_forward: bool,
    ) -> None:
        self._has_custom_forward = has_custom_forward
        self.replays = 0
        self.holds_lookups = False
        self.why_not: str | None = "no step has run yet"
        self._model, self._early, self._device = model, list(early.values()), device
        self._wrappers = []
        self._root = model
        while _model.is_wrapper(self._root):
            self._wrappers.append(self._root)
            self._root = nn_modules.children(self._root)[0][1]
        self._modes = {True: _Mode(), False: _Mode()}
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None
        self._warned: set[str] = set()
        self._last_replayed: DenseGraph | None = None

    def _vacate_pool(self) -> None:
        if self._last_replayed is not None:
            self._last_replayed.move_gradients_out()
            self._last_replayed = None

    def clear(self) -> None:
        self._vacate_pool()
        self._modes = {True: _Mode(), False: _Mode()}

    def forward(
        self,
        staged: Staged,
        calls: list[Call],
        prefetch: Prefetch | None,
        training: bool,
        agreement: Agreement,
        as_written: Callable[[], tuple[Any, Any]],
    ) -> tuple[Any, Any]:
        if prefetch is None and not self._early:
            prefetch = Prefetch([], staged, None)
        graph = probe = None
        self.holds_lookups = False
        try:
            graph, probe = self._choose(calls, prefetch, training)
            self.why_not = None if graph else "this shape of batch is being checked"
        except _NotYet as reason:
            self.why_not = str(reason)
        except Uncapturable as reason:
            self.why_not = str(reason)
            if self.why_not not in self._warned and len(self._warned) < _MOST_SHAPES:
                self._warned.add(self.why_not)
                _logger.warning("CUDA graphs are not in use: %s", self.why_not)
        # A replay orders DDP's and the embeddings' collectives differently, so all replay or none.
        if agreement.everyone(graph is not None):
            assert graph is not None
            assert prefetch is not None
            self._vacate_pool()
            self._last_replayed = graph
            self.replays += 1
            self.holds_lookups = graph.ids is not None
            with overriding("forward", [(self._root, lambda _: graph.replay(prefetch))]):
                return self._model(staged.batch)
        self.why_not = self.why_not or "another rank has no graph for its batch"
        if probe is None:
            return as_written()
        with probe.watching(self._root, self._early):
            return as_written()

    def _choose(
        self, calls: list[Call], prefetch: Prefetch | None, training: bool
    ) -> tuple[DenseGraph | None, Probe | None]:
        if self._has_custom_forward:
            raise Uncapturable("custom_model_fwd is given; move its work into the model's forward")
        if self._device.type != "cuda":
            raise Uncapturable(f"the device is {self._device}")
        mode = self._modes[training]
        self._check_model(mode)
        for call in calls:
            if call.why_not:
                raise Uncapturable(f"{call.name} is not overlapped: {call.why_not}")
        if prefetch is None or prefetch.calls != calls:
            raise _NotYet("the first batch of a pass shows where its ids are")
        if any(c.module.training != prefetch.modes[c] for c in calls if not c.is_lookup):
            raise _NotYet("this batch's id transforms ran before the mode changed")
        key = (
            tuple((call.name, repr(call.arguments)) for call in calls),
            _signature(prefetch.nodes),
            _precision(),
        )
        if (shape := mode.shapes.get(key)) is None:
            self._note_new_shape(mode, key)
        mode.new_shapes = 0
        if shape.lookups is not None and shape.lookups != lookup_form(prefetch):
            self._vacate_pool()
            shape.lookups = shape.graph = shape.reporting_graph = None
        if shape.graph is None and shape.obstacle is None:
            if sum(each.graph is not None for each in mode.shapes.values()) >= _MOST_GRAPHS:
                raise Uncapturable(f"{_MOST_GRAPHS} other shapes of batch are already captured")
            if shape.probe is None or not shape.probe.finished:
                shape.probe, shape.lookups = Probe(), lookup_form(prefetch)
                return None, shape.probe
            shape.obstacle = shape.probe.obstacle or self._capture(shape, prefetch, training)
            if shape.obstacle and shape.lookups and not shape.probe.obstacle:
                _logger.info("Lookups stay outside the CUDA graph: %s", shape.obstacle)
                shape.lookups = None
                shape.obstacle = self._capture(shape, prefetch, training)
        if shape.obstacle:
            raise Uncapturable(shape.obstacle)
        if shape.graph and shape.graph.ids and shape.graph.ids.is_reporting_step():
            return shape.reporting_graph, None
        return shape.graph, None

    def _note_new_shape(self, mode: _Mode, key: Any) -> NoReturn:
        if len(mode.shapes) >= _MOST_SHAPES:
            mode.shapes = {known: shape for known, shape in mode.shapes.items() if shape.graph}
        previous = next(reversed(mode.shapes), key)
        mode.shapes[key] = _Shape()
        mode.new_shapes += 1
        if mode.new_shapes > _MOST_CHANGES:
            varying = [path for path, form in key[1] if (path, form) not in previous[1]]
            raise Uncapturable(f"batches keep changing shape or value, in {', '.join(varying)}")
        raise _NotYet("this shape of batch is new")

    def _dense_modules(self) -> list[tuple[str, nn.Module]]:
        modules = _model.named_modules(self._root, leaves=self._early)
        return [(name, module) for name, module in modules if module not in self._early]

    def _check_model(self, mode: _Mode) -> None:
        if mode.changes >= _MOST_CHANGES and mode.obstacle:
            raise Uncapturable(mode.obstacle)
        mode.quiet_steps += 1
        change = mode.snapshot and mode.snapshot.what_changed()
        if mode.snapshot is None or change:
            mode.changes = mode.changes + 1 if change and mode.quiet_steps < _FEW_STEPS else 0
            self._vacate_pool()
            mode.shapes, mode.quiet_steps, mode.snapshot = {}, 0, None
            if mode.changes >= _MOST_CHANGES:
                mode.obstacle = f"{change} keeps changing, and a replay runs no Python"
            else:
                mode.obstacle = self._obstacle_in_modules()
                if mode.obstacle is None:
                    mode.snapshot = Snapshot(self._dense_modules())
        if mode.obstacle:
            raise Uncapturable(mode.obstacle)
        if nn_modules.has_global_hooks() or any(map(nn_modules.has_hooks, self._wrappers)):
            raise Uncapturable("the model's wrapper has hooks, or every module has")

    def _obstacle_in_modules(self) -> str | None:
        for wrapper in self._wrappers:
            if not _model.has_transparent_forward(wrapper):
                return f"{type(wrapper).__name__} overrides the forward of its parallel base class"
        for name, module in self._dense_modules():
            name = name or type(module).__name__
            if _model.is_wrapper(module):
                return f"{name} is parallel by itself; wrap the module that computes the loss"
            if nn_modules.has_hooks(module):
                return f"{name} has hooks, and a replay runs no Python"
            for tensor in nn_modules.own_tensors(module):
                if type(tensor) not in (nn.Parameter, torch.Tensor):
                    return f"{name} holds a {type(tensor).__name__}"
        return None

    def _capture(self, shape: _Shape, prefetch: Prefetch, training: bool) -> str | None:
        """Set `shape.graph`, or return why not."""
        assert shape.probe is not None
        if len(shape.probe.lookups) != sum(call.is_lookup for call in prefetch.calls):
            return "forward calls its sharded modules differently from step to step"
        self._stream = self._stream or torch.cuda.Stream(self._device)
        # Graphs share a pool, which lasts only as long as one of them.
        if not any(each.graph for mode in self._modes.values() for each in mode.shapes.values()):
            self._pool = torch.cuda.graph_pool_handle()
        modules = [module for _, module in self._dense_modules()]
        ids = None if shape.lookups is None else StaticIds(prefetch)
        step, place = (self._root, modules, prefetch, shape.probe), (self._stream, self._pool)
        try:
            graph = DenseGraph(*step, ids, training, *place)
            if ids and ids.counters:
                shape.reporting_graph = DenseGraph(*step, None, training, *place)
            shape.graph = graph
        except Uncapturable as reason:
            return str(reason)
        except kjts.IdsWereRead:
            return "forward reads ids, whose number varies, outside a sharded module"
        except Exception as error:  # whatever is the model's own fault is raised by the plain step
            first_line = str(error).partition("\n")[0]
            return f"the capture failed with {type(error).__name__}: {first_line}"
        return None


def _signature(nodes: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """All that Python code can learn of a step's inputs without reading a tensor."""
    forms: list[tuple[str, Any]] = []
    for path, node in nodes.items():
        kind = _batch.kind_of(node)
        if kind is Kind.TENSOR:
            if not node.is_cuda or node.requires_grad or node.layout is not torch.strided:
                raise Uncapturable(f"{path} is not a dense CUDA tensor without gradient")
            forms.append((path, (node.shape, node.dtype)))
        elif kind is Kind.KJT:
            sizes = kjts.bag_sizes(node)
            if sizes is None or node.variable_stride_per_key():
                raise Uncapturable(f"{path} has a variable batch size per feature")
            form = (tuple(node.keys()), sizes.shape, sizes.dtype, kjts.has_lengths(node))
            forms.append((path, form))
        elif kind is Kind.OPAQUE:
            raise Uncapturable(f"{path} is a {type(node).__name__}, which a graph cannot be given")
        else:
            forms.append((path, (type(node), node if kind is Kind.CONSTANT else None)))
    return tuple(forms)


def _precision() -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return autocast, torch.backends.cuda.matmul.fp32_precision, torch.is_inference_mode_enabled()
