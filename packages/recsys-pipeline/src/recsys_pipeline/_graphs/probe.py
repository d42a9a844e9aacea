"""Observes one eager forward, to find what a CUDA graph needs to know and what it cannot do."""

import copy
import functools
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import kjts, nn_modules, sharded, torch_core
from recsys_pipeline._graphs import host_reads, index_backward, shapes, stand_ins
from recsys_pipeline._graphs.host_reads import INPUTS, Formula, Read, Tape
from recsys_pipeline._graphs.interception import Args, Function, Interceptor, Kwargs
from recsys_pipeline._graphs.obstacles import Obstacle, users_line
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.snapshot import Snapshot
from recsys_pipeline._graphs.tracing import tracing
from recsys_pipeline._overlap.mutation import MutationCheck
from recsys_pipeline._overlap.prefetch import Call

_ON_DEVICE = "Keep the value on the device, as with torch.where"
_DRAW_ON_DEVICE = "Draw on the model's device"
Slot = tuple[str, int]  # A count: the path of a jagged tensor, and the index of a key.


@dataclass(eq=False)
class Trace:
    """What is known about one way through forward, for one shape of batch.

    Attributes:
        obstacles: Why it cannot be captured.
        reads: The host reads that depend on the batch, and that lead this way.
        answers: The result of each host read, in order.
        results: The nodes of each call's result, by the call's name. Embeddings have no values.
        rows: For each sequence in a lookup's result, by path, the count of its ids, if known.
        with_ids: The paths of the KJTs whose ids the dense layers read.
        why_outside: Why a lookup's feature processors cannot be captured, by the call's name.
        distinct_gathers: The keys of the indexings that `index_backward` may speed up.
        entry: The outermost wrapper that the step calls, if any.
        pins: The counts that the trial left unpadded.
        has_padding: Whether the dense layers see any padding.
        has_compiled_code: Whether forward calls something that the user has compiled.
    """

    obstacles: dict[Obstacle, None] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    answers: list[object] = field(default_factory=list)
    results: dict[str, Nodes] = field(default_factory=dict)
    rows: dict[str, Slot | None] = field(default_factory=dict)
    with_ids: set[str] = field(default_factory=set)
    why_outside: dict[str, str] = field(default_factory=dict)
    distinct_gathers: set[Hashable] = field(default_factory=set)
    entry: nn.Module | None = None
    pins: set[Slot] = field(default_factory=set)
    has_padding: bool = False
    has_compiled_code: bool = False


def result_root(call: Call) -> str:
    """Return the path at which the nodes of a call's result begin."""
    return f"{call.name}()"


class Probe(Interceptor):
    """Observes one forward, and changes no result.

    Args:
        parts: The model.
        snapshot: Is told of the state that forward uses.
        calls: The calls of sharded modules and id transforms that forward is expected to make.
        processors: The feature processors that a graph may include, each with its call's name.
        roots: The paths at which the trees of the step's inputs begin.
        nodes: Those inputs.

    Attributes:
        trace: The findings.
        finished: Whether a forward has run to its end.
        may_repeat: Whether forward can be run again with no effect outside the model's buffers.
        inputs: A copy of the inputs from before forward.
        processed: Each call of a feature processor: its call's name, the module and its argument.
    """

    def __init__(
        self,
        parts: ModelParts,
        snapshot: Snapshot,
        calls: Sequence[Call],
        processors: dict[nn.Module, str],
        roots: Sequence[str],
        nodes: Nodes,
    ) -> None:
        super().__init__(parts.device)
        self.trace, self.finished, self.may_repeat = Trace(), False, True
        self.calls, self.roots = list(calls), roots
        self.inputs: Nodes = {}
        self.processed: list[tuple[str, nn.Module, Any]] = []
        self._parts, self._snapshot, self._processors, self._nodes = (
            parts,
            snapshot,
            processors,
            nodes,
        )
        self._tape = Tape(parts.device)
        self._kjts = {id(n): path for path, n in nodes.items() if isinstance(n, KeyedJaggedTensor)}
        self._called: list[tuple[Call, object]] = []
        self._is_in_call, self._processing = False, ""

    def run(self, forward: Callable[[], object]) -> object:
        """Return `forward()`, which calls the model."""
        for root in self.roots:
            saved = _batch.map_tensors(self._nodes[root], lambda tensor: tensor.detach().clone())
            self.inputs |= _batch.walk(saved, root)
        jagged = {path: node for path, node in self._nodes.items() if shapes.is_jagged(node)}
        checks = {path: MutationCheck(node).save_values() for path, node in jagged.items()}
        self._bind_inputs()
        overrides = list(self._overrides())
        for module in [self._parts.root, *self._processors, *self._padded_encoders()]:
            self._snapshot.note_attribute(module, "forward", None)  # Before it is overridden.
        if self._parts.custom_forward is not None:
            self._snapshot.note_callable(self._parts.custom_forward)
        random_state = _host_random_state()
        with overriding(overrides), self.intercepting(), tracing(self, lambda: self.is_paused):
            result = forward()
        self.is_paused = True  # Results that forward has not waited for are awaited now.
        for _, pending in self._called:
            stand_ins.awaited(pending)

        if _host_random_state() != random_state:
            self._note(
                "forward draws from Python's or NumPy's random numbers", _DRAW_ON_DEVICE, None
            )
            self.may_repeat = False
        if len(self._called) != len(self.calls):
            self.trace.obstacles[stand_ins.different_calls()] = None
            self.may_repeat = False
        for path in [path for path, check in checks.items() if check.what_changed()]:
            self._note(f"forward changes {path} in place", "Change a copy of it", None)
        self._check_output(result)
        self.finished, self._called, self._nodes = True, [], {}
        self._tape = Tape(self.device)
        return result

    def _bind_inputs(self) -> None:
        inside = tuple(f"{path}." for path, node in self._nodes.items() if shapes.is_jagged(node))
        for path, node in self._nodes.items():
            if shapes.is_jagged(node):
                for name, tensor in kjts.cached_sizes(node).items():
                    self._tape.bind(tensor, Formula(_sizes_at, (INPUTS, path, name)))
                self._bind_host_sizes(node)
            elif isinstance(node, Tensor) and not path.startswith(inside):
                self._tape.bind(node, Formula(_node_at, (INPUTS, path)))

    def _bind_host_sizes(self, node: object) -> None:
        """Tell a CPU model's probe of the one tensor of a KJT that stays on the host."""
        if isinstance(node, KeyedJaggedTensor) and (strides := kjts.host_strides(node)) is not None:
            self._tape.bind_constant(strides)

    def _padded_encoders(self) -> list[nn.Module]:
        modules = self._parts.dense_modules()
        encoders = [module for module in modules if isinstance(module, nn.TransformerEncoder)]
        return [each for each in encoders if each.use_nested_tensor and not each.training]

    def _overrides(self) -> Iterator[tuple[nn.Module, dict[str, object]]]:
        def wrapping(
            module: nn.Module, name: str, call: Function
        ) -> tuple[nn.Module, dict[str, object]]:
            return module, {name: functools.partial(call, module, module.forward)}

        for module in self._parts.wrappers:
            yield wrapping(module, "forward", self._call_wrapper)
        yield wrapping(self._parts.root, "forward", self._call_root)
        for module in self._parts.prefetchable:
            yield wrapping(module, nn_modules.CALL_OVERRIDE, self._call_prefetchable)
        for module in self._processors:
            yield wrapping(module, "forward", self._call_processor)
        for module in self._padded_encoders():
            yield wrapping(module, "forward", self._call_encoder)

    def _call_wrapper(
        self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.trace.entry = self.trace.entry or module
        with self.paused():
            return forward(*args, **kwargs)

    def _call_root(self, _: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self.paused(False):
            return forward(*args, **kwargs)

    def _call_encoder(self, _: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or (*args[2:3], kwargs.get("src_key_padding_mask"))[0] is None:
            return forward(*args, **kwargs)
        self._note("a TransformerEncoder drops its padding", "Pass enable_nested_tensor=False")
        # Under a function mode it would keep the padding, and so give other results there.
        with self.paused(), torch_core.without_function_modes():
            return forward(*args, **kwargs)

    def _call_prefetchable(
        self, module: nn.Module, _: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_call:  # It is a part of an id transform.
            return nn_modules.call_with_hooks(module, *args, **kwargs)
        with self.paused():
            call = self._expected_call(module, args, kwargs)
            self._is_in_call = True
            try:
                result = nn_modules.call_with_hooks(module, *args, **kwargs)
            finally:
                self._is_in_call = False
            if call is not None:
                self._called.append((call, result))
                self._note_result(call, result)
        return result

    def _expected_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Call | None:
        call = next(iter(self.calls[len(self._called) :]), None)
        if call is None or call.module is not module:
            self.trace.obstacles[stand_ins.different_calls(users_line())] = None
            self.may_repeat = False
            return None
        if call.why_not:
            remedy = "Give it a part of the batch, or an id transform's output"
            self._note(f"{call.name} is not overlapped: {call.why_not}", remedy)
        elif not call.matches(self._nodes, args, kwargs):
            self.trace.obstacles[stand_ins.different_calls(users_line())] = None
            self.may_repeat = False
        return call

    def _note_result(self, call: Call, result: object) -> None:
        """Describe a call's result, each awaitable part as soon as it has its value."""
        values: dict[int, object] = {}

        def describe() -> None:
            def replace(node: Any) -> object:
                return values.get(id(node), _batch.DESCEND)

            tree = _batch.rebuild(result, replace)
            self.trace.results[call.name] = _batch.walk(
                _without_embeddings(tree), result_root(call)
            )
            self._bind_sequences(call, _batch.walk(tree, result_root(call)))

        def note(node: Any, wait: Callable[[], object]) -> object:
            with self.paused():
                value = wait()
                values[id(node)] = stand_ins.Awaited(value, stand_ins.has_lazy_items(node))
                describe()
            return value

        stand_ins.awaiting_once(result, note)
        if call.is_lookup or call.why_not:
            describe()

    def _bind_sequences(self, call: Call, nodes: Nodes) -> None:
        """Find the ids that each sequence in a lookup's result has its rows and lengths from."""
        path = call.paths[0] if call.is_lookup and call.arguments is not None else None
        ids = self.inputs.get(path or "")
        keys = [] if ids is None or ids.variable_stride_per_key() else ids.keys()
        sequences = [
            (at, each) for at, node in nodes.items() if type(node) is dict for each in node.items()
        ]
        self.trace.rows |= {at: None for at, node in nodes.items() if type(node) is JaggedTensor}
        for parent, (key, sequence) in sequences:
            feature = sharded.feature_of(key, keys)
            if path and feature in keys and type(sequence) is JaggedTensor:
                index, lengths = keys.index(feature), sequence.lengths()
                self.trace.rows[_batch.child_path(parent, Kind.DICT, key)] = path, index
                formula = Formula(lengths_of_key, (INPUTS, path, index, lengths.dtype))
                if call.has_row_per_id and lengths.equal(formula.evaluate({INPUTS: self.inputs})):
                    self._tape.bind(lengths, formula)

    def _call_processor(self, module: nn.Module, forward: Function, /, features: Any) -> Any:
        saved = _batch.map_tensors(features, lambda tensor: tensor.detach().clone())
        self.processed.append((self._processors[module], module, saved))
        self._bind_host_sizes(features)
        self._processing = self._processors[module]
        try:
            with self.paused(False):
                return forward(features)
        finally:
            self._processing = ""

    def _check_output(self, result: Any) -> None:
        inputs = set(map(id, self._nodes.values()))
        given = {repr(type(node)) for node in self._nodes.values()}  # DDP may have copied them.
        output = result[1] if isinstance(result, (tuple, list)) and len(result) == 2 else None
        for path, node in _batch.walk(output, "output").items():
            is_new = id(node) not in inputs and repr(type(node)) not in given
            if _batch.kind_of(node) in (Kind.OPAQUE, Kind.KJT) and is_new:
                self.trace.obstacles[cannot_refill(path, node)] = None

    def _note(self, what: str, remedy: str, where: str | None = "") -> None:
        obstacle = Obstacle(what, remedy, users_line() if where == "" else where)
        if self._processing:
            why = obstacle.summary.replace("forward", "its feature processor", 1)
            self.trace.why_outside.setdefault(self._processing, why)
        else:
            self.trace.obstacles[obstacle] = None

    # As a `tracing.Listener`.

    def note_attribute(self, owner: object, name: str | None, where: str | None) -> None:
        if (path := self._kjts.get(id(owner))) is not None and not self._processing:
            with self.paused():
                if name in kjts.ID_FIELDS or self._nodes[path].variable_stride_per_key():
                    self.trace.with_ids.add(path)
        with self.paused():
            self._snapshot.note_attribute(owner, name, where)

    def note_name(self, name: str, where: str | None) -> None:
        if name in kjts.ID_FIELDS and not self._processing:
            self.trace.with_ids.update(self._kjts.values())
        with self.paused():
            self._snapshot.note_name(name, where)

    def note_global(self, namespace: dict[str, Any], name: str, where: str | None) -> None:
        with self.paused():
            self._snapshot.note_global(namespace, name, where)

    def note_compiled_code(self) -> None:
        self.trace.has_compiled_code |= not self._is_in_call

    # As an `Interceptor`.

    def function(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if function is Tensor.data_ptr:  # A kernel that torch does not know may write to it.
            with self.paused():
                self._tape.forget(args[0])
        elif function is Tensor.__repr__ and self.is_on_device(args[0]):
            self._note("forward prints a tensor", "Return it, and print it in the loop")
            with self.paused():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def operator(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        result = self._tape.record(op, args, kwargs)
        inputs = _batch.tensors_in(_batch.walk((args, kwargs)))
        outputs = _batch.tensors_in(_batch.walk(result))
        name = op.overloadpacket
        if "c10d" in op.namespace:
            self._note(f"forward runs a collective, {name}", "Run it outside the model")
            self.may_repeat = False
        elif torch.Tag.dynamic_output_shape in op.tags and any(map(self.is_on_device, inputs)):
            if not self._has_fixed_shape(op, inputs, kwargs):
                what = f"forward makes a tensor whose shape depends on values, with {name}"
                self._note(what, "Multiply by a mask instead, or pass output_size")
        elif outputs and self.is_on_host(outputs[0]):
            if torch.Tag.nondeterministic_seeded in op.tags:
                self._note("forward draws random numbers on the CPU", _DRAW_ON_DEVICE)
            elif op is torch.ops.aten.copy_.default and self.is_on_device(args[1]):
                self._note("forward copies a tensor into a CPU tensor", _ON_DEVICE)
        if any(self.is_on_host(tensor) and tensor.requires_grad for tensor in inputs):
            self._note("forward trains a CPU tensor", "Move it to the model's device")
        if op is torch.ops.aten.index.Tensor and args[0].requires_grad:
            key = index_backward.identify(*args)
            if key and all(map(self.is_on_device, inputs)) and index_backward.are_distinct(*args):
                self.trace.distinct_gathers.add(key)
        return result

    def _has_fixed_shape(self, op: OpOverload, inputs: list[Tensor], kwargs: Kwargs) -> bool:
        if op.overloadpacket is torch.ops.aten.index:
            return all(index.dtype not in (torch.bool, torch.uint8) for index in inputs[1:])
        return kwargs.get("output_size") is not None

    def host_read(self, read: Function, args: Args, kwargs: Kwargs) -> object:
        formula, result = self._tape.formula(read, args, kwargs), read(*args, **kwargs)
        if formula is not None and formula.is_constant and self._processing:
            return result
        if formula is None or self._processing:
            self._note(
                "forward reads a value on the host that the batch alone does not give", _ON_DEVICE
            )
            return result
        if not formula.is_constant:
            if (
                not isinstance(result, (bool, int, float))
                and args[0].numel() > host_reads.MAX_VALUES
            ):
                what = f"forward reads over {host_reads.MAX_VALUES:,} values on the host"
                self._note(what, _ON_DEVICE)
                return result
            key = host_reads.value_key(result)
            if _key_of(formula, self.inputs) != key:
                self._note(
                    "forward reads a value on the host that a custom kernel wrote", _ON_DEVICE
                )
            elif not self.trace.obstacles and formula not in [r.formula for r in self.trace.reads]:
                self.trace.reads.append(Read(formula, users_line(), key))
        self.trace.answers.append(copy.deepcopy(result))
        return result


def cannot_refill(path: str, node: object) -> Obstacle:
    what = f"{path} is a {type(node).__name__}, which a replay cannot refill"
    return Obstacle(what, "Return tensors, in containers or dataclasses")


def _key_of(formula: Formula, nodes: Nodes) -> str | None:
    try:
        with torch.no_grad():
            return host_reads.value_key(formula.evaluate({INPUTS: nodes}))
    except Exception:  # The formula is wrong, and the caller finds no match.
        return None


def _node_at(nodes: Nodes, path: str) -> object:
    return nodes[path]


def _sizes_at(nodes: Nodes, path: str, name: str) -> Tensor:
    """Return the lengths or offsets of a jagged tensor, and leave its caches as they are."""
    cached = kjts.cached_sizes(nodes[path]).get(name)
    return getattr(copy.copy(nodes[path]), name)() if cached is None else cached


def lengths_of_key(nodes: Nodes, path: str, index: int, dtype: torch.dtype) -> Tensor:
    """Return the lengths of one key of the KJT at `path`."""
    bags = nodes[path].stride()
    lengths = _sizes_at(nodes, path, "lengths").narrow(0, index * bags, bags)
    return lengths if lengths.dtype is dtype else lengths.to(dtype)


def _without_embeddings(result: object) -> object:
    """Return a copy of a call's result, whose floating-point tensors have no memory."""

    def replace(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        return torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)

    return _batch.map_tensors(result, replace)


def _host_random_state() -> tuple[object, bytes]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), pickle.dumps(numpy and numpy.random.get_state())
