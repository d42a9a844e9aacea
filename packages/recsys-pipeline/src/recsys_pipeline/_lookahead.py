"""Sending the next batch's ids while this batch computes, without tracing the model.

The first step of a feed runs as written, and shows which part of the batch each sharded module is
given. Later batches have that part sent a step early. When the model then calls the module, the
early result is used only if the argument is that very object, unchanged, on every rank. Otherwise
the module runs as written, so a wrong guess costs time and never changes a result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _adapter, _batch
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._batch import Kind
from recsys_pipeline._transfer import Staged, on_stream

# After this many wasted all-to-alls in a row, a call is no longer overlapped.
_MOST_MISSES = 8

_COMPUTED = "its input is computed in forward; list the module that computes it in id_transforms"
_CHANGED = "its input is changed in place during forward"
_UNCHECKABLE = "its input is an inference tensor, whose changes cannot be seen"


@dataclass(frozen=True)
class Ref:
    """Stands for the node of a step's inputs at `path`."""

    path: str


@dataclass(eq=False)
class Call:
    """The n-th call of one module in a step. With `arguments` it runs ahead; else `why_not`."""

    name: str
    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    why_not: str | None = None
    misses: int = 0
    exchanges: list[Any] = field(default_factory=list)

    @property
    def is_lookup(self) -> bool:
        return isinstance(self.module, ShardedModule)

    @property
    def paths(self) -> list[str]:
        return [node.path for node in _flat(self.arguments) if isinstance(node, Ref)]

    def resolve(self, nodes: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, taken from a step's inputs."""

        def replace(node: Any) -> Any:
            if not isinstance(node, Ref):
                return _batch.DESCEND
            if node.path not in nodes:
                raise RuntimeError(
                    f"{self.name} was given {node.path}, which is now missing: an id transform"
                    " must return the same structure for every batch"
                )
            return nodes[node.path]

        return _batch.rebuild(self.arguments, replace)

    def matches(self, nodes: dict[str, Any], args: Any, kwargs: Any) -> bool:
        """Whether these are the very objects that `resolve` finds."""
        expected, given = _flat(self.resolve(nodes)), _flat((args, kwargs))
        return len(expected) == len(given) and all(map(_batch.same, expected, given))


def _flat(node: Any) -> list[Any]:
    """The keys, lengths and leaves of plain containers, which DDP rebuilds around a batch."""
    kind = _batch.kind_of(node)
    if kind is Kind.DICT:
        return [len(node), *(leaf for item in node.items() for leaf in _flat(item))]
    if kind is Kind.SEQUENCE:
        return [len(node), *(leaf for child in node for leaf in _flat(child))]
    return [node]


class _Contents:
    """Tells whether a node's tensors were replaced or written to."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._tensors = _batch.tensors_in(_batch.walk(node))
        self._versions = [_adapter.version(tensor) for tensor in self._tensors]

    def what_changed(self) -> str | None:
        if None in self._versions:
            return _UNCHECKABLE
        # A KeyedJaggedTensor gains tensors as it caches its offsets or lengths, which is harmless.
        present = {id(tensor) for tensor in _batch.tensors_in(_batch.walk(self._node))}
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if id(tensor) not in present or _adapter.version(tensor) != version:
                return _CHANGED
        return None


class Prefetch:
    """One batch's early work: its id transforms, then the all-to-alls of sizes and of ids."""

    def __init__(self, calls: list[Call], staged: Staged, stream: torch.cuda.Stream | None) -> None:
        self.calls = calls
        self.nodes = dict(staged.nodes)
        self.transformed: dict[str, Any] = {}
        self.results: dict[Call, Any] = {}
        self.contents: dict[str, _Contents] = {}
        self.modes = {call: call.module.training for call in calls}
        self._stream = stream
        self._lookups = [call for call in calls if call.is_lookup]
        self._contexts = [call.module.create_context() for call in self._lookups]  # type: ignore[operator]
        self._in_flight: list[Any] | None = None
        if stream is not None:
            staged.hand_to(stream)
        with on_stream(stream), torch.no_grad():
            for call in calls:
                self.contents.update((path, _Contents(self.nodes.get(path))) for path in call.paths)
                if not call.is_lookup:
                    args, kwargs = call.resolve(self.nodes)
                    output = call.module.forward(*args, **kwargs)
                    self.results[call] = self.transformed[call.name] = output
                    self.nodes.update(_batch.walk(output, f"{call.name}()"))
            exchanges = {id(each): each for call in self._lookups for each in call.exchanges}
            with _adapter.deferring_sizes(list(exchanges.values())):
                requests = [
                    # A copy, so that what `input_dist` caches on this stream stays on it.
                    call.module.input_dist(context, _adapter.kjt_copy(self.ids_for(call)))  # type: ignore[operator]
                    for call, context in zip(self._lookups, self._contexts, strict=True)
                ]
            self._send_ids = _adapter.exchange_sizes(requests, self._contexts)

    def ids_for(self, call: Call) -> Any:
        args, kwargs = call.resolve(self.nodes)
        return (*args, *kwargs.values())[0]

    def send_ids(self) -> list[Any]:
        if self._in_flight is None:
            with on_stream(self._stream), torch.no_grad():
                self._in_flight = self._send_ids()
        return self._in_flight

    def receive(self, compute: torch.cuda.Stream | None) -> None:
        """Make the results usable on `compute`."""
        in_flight = self.send_ids()
        with on_stream(self._stream), torch.no_grad():
            received = [request.wait() for request in in_flight]
        in_flight.clear()
        contexts, self._contexts = self._contexts, []
        del self._send_ids
        self.results.update(zip(self._lookups, zip(contexts, received, strict=True), strict=True))
        if compute is not None and self._stream is not None:
            compute.wait_stream(self._stream)
            for each in (*contexts, *received):
                each.record_stream(compute)
            if self.transformed:
                _batch.record_stream(self.nodes, compute)


class Lookahead:
    """What one feed's steps have shown about the calls of `modules`."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        group: dist.ProcessGroup | None,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.calls: dict[str, Call] = {}
        self._modules, self._group, self._stream = modules, group, stream
        self._obstacles = {
            name: _adapter.why_not_splittable(module)
            for name, module in modules.items()
            if isinstance(module, ShardedModule)
        }
        self._just_learned = False

    def start(self, staged: Staged) -> Prefetch | None:
        calls = [call for call in self.calls.values() if call.arguments is not None]
        if not calls:
            return None
        if self._just_learned and self._stream is not None:
            # A module's first call may have set up its state on the compute stream.
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._just_learned = False
        return Prefetch(calls, staged, self._stream)

    @contextlib.contextmanager
    def intercepting(self, staged: Staged, prefetch: Prefetch | None) -> Iterator[None]:
        """Route the modules' calls here for one forward. Outside it, the model is untouched."""
        step = _Step(staged, prefetch, watch_all=any(n not in self.calls for n in self._modules))
        forwards = [
            (module, functools.partial(self._forward, step, name, module, module.forward))
            for name, module in self._modules.items()
        ]
        with _adapter.overriding("forward", forwards):
            yield
        for call in step.results:
            self._miss(call, "it was not called")

    def _forward(
        self,
        step: "_Step",
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if step.in_transform:  # the outer transform runs ahead whole
            return forward(*args, **kwargs)
        call = self.calls.get(call_name := step.name_call(name))
        if call is None:
            call = self.calls[call_name] = Call(
                call_name, module, why_not=self._obstacles.get(name)
            )
            return self._learn(step, call, forward, args, kwargs)
        if call in step.results:
            result = step.results.pop(call)
            if self._all_ranks(call, step.is_as_sent(call, args, kwargs)):
                call.misses = 0
                return module.compute_and_output_dist(*result) if call.is_lookup else result  # type: ignore[operator]
            self._miss(call, "it was given other ids than those sent ahead")
        return step.run(call, forward, args, kwargs)

    def _learn(
        self, step: "_Step", call: Call, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        arguments, why_not = step.locate(call, args, kwargs)
        if not self._all_ranks(call, not (why_not or call.why_not)):
            call.why_not = call.why_not or why_not or "another rank cannot overlap it"
            return forward(*args, **kwargs)
        call.arguments = arguments
        given = _Contents((args, kwargs))
        output = step.run(call, forward, args, kwargs)
        if call.is_lookup:
            call.exchanges = _adapter.id_exchanges(call.module)
        elif given.what_changed():
            call.arguments, call.why_not = None, "it changes its input in place"
            step.forget(call)
        self._just_learned = True
        return output

    def _all_ranks(self, call: Call, agrees: bool) -> bool:
        if not call.is_lookup:
            return agrees
        return agreement_among(_adapter.sharding_group(call.module) or self._group).everyone(agrees)

    def _miss(self, call: Call, what: str) -> None:
        call.misses += 1
        # A transform stays: ranks do not vote on it, and lookups that they do vote on need it.
        if call.is_lookup and call.misses >= _MOST_MISSES:
            call.why_not, call.arguments = f"{what} in {_MOST_MISSES} steps in a row", None


class _Step:
    """The objects that one forward started from, and the early results it has yet to use."""

    def __init__(self, staged: Staged, prefetch: Prefetch | None, watch_all: bool) -> None:
        self.results = {} if prefetch is None else prefetch.results
        self.in_transform = False
        self._prefetch = prefetch
        self._nodes = dict(staged.nodes if prefetch is None else prefetch.nodes)
        self._contents = {} if prefetch is None else dict(prefetch.contents)
        self._counts: dict[str, int] = {}
        if watch_all:
            self._watch(self._nodes)

    def _watch(self, nodes: dict[str, Any]) -> None:
        for path, node in nodes.items():
            if path not in self._contents and _batch.kind_of(node) in (Kind.TENSOR, Kind.KJT):
                self._contents[path] = _Contents(node)

    def name_call(self, module_name: str) -> str:
        count = self._counts[module_name] = self._counts.get(module_name, 0) + 1
        return module_name if count == 1 else f"{module_name} (call {count})"

    def is_as_sent(self, call: Call, args: Any, kwargs: Any) -> bool:
        sent = self._prefetch
        assert sent is not None
        if call.arguments is None or not call.matches(sent.nodes, args, kwargs):
            return False
        if not call.is_lookup and sent.modes[call] != call.module.training:
            return False
        return not any(self._changed(sent.contents[path], sent.nodes[path]) for path in call.paths)

    def _changed(self, contents: _Contents, node: Any) -> str | None:
        change = contents.what_changed()
        if change and _batch.kind_of(node) is Kind.KJT:
            _adapter.kjt_forget_counts(node)
        return change

    def locate(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, str | None]:
        """The arguments with a `Ref` for each of the step's inputs, and why that will not do."""
        given = [*args, *kwargs.values()]
        if call.is_lookup and [_batch.kind_of(each) for each in given] != [Kind.KJT]:
            return None, "its input is not one KeyedJaggedTensor"
        paths = {id(node): path for path, node in reversed(self._nodes.items())}
        problems = []

        def replace(node: Any) -> Any:
            if _batch.kind_of(node) in (Kind.CONSTANT, Kind.DICT, Kind.SEQUENCE):
                return _batch.DESCEND
            if (path := paths.get(id(node))) is None:
                problems.append(_COMPUTED)
                return None
            if path in self._contents and (change := self._changed(self._contents[path], node)):
                problems.append(change)
            return Ref(path)

        return _batch.rebuild((args, kwargs), replace), next(iter(problems), None)

    def run(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the call as written. A transform's output becomes an input that others may take."""
        if call.is_lookup or call.arguments is None:
            return forward(*args, **kwargs)
        self.in_transform = True
        try:
            with torch.inference_mode(False), torch.no_grad():  # so that changes to it can be seen
                output = forward(*args, **kwargs)
        finally:
            self.in_transform = False
        self.forget(call)
        nodes = _batch.walk(output, f"{call.name}()")
        self._nodes.update(nodes)
        self._watch(nodes)
        return output

    def forget(self, call: Call) -> None:
        for path in [path for path in self._nodes if path.startswith(f"{call.name}()")]:
            del self._nodes[path]
            self._contents.pop(path, None)
