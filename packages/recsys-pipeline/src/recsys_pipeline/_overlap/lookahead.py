"""Learning which calls can start a step early, without tracing the model.

The first step of a feed runs as written, and shows which part of the batch each sharded module is
given. Later batches have that part sent a step early. When the model then calls the module, the
early result is used only if the argument is that very object, unchanged, on every rank. Otherwise
the module runs as written, so a wrong guess costs time and never changes a result.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _batch
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._batch import Kind
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import (
    input_dist,
    kjts,
    process_groups,
)
from recsys_pipeline._overlap import no_samples
from recsys_pipeline._overlap.calls import Call, Ref
from recsys_pipeline._overlap.contents import CHANGED, Contents, WriteWatch
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._streams import Staged

# After this many wasted all-to-alls in a row, a call is no longer overlapped.
_MOST_MISSES = 8

_COMPUTED = "its input is computed in forward; list the module that computes it in id_transforms"


class Lookahead:
    """What one feed's steps have shown about the calls of `modules`."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        group: dist.ProcessGroup | None,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.calls: dict[str, Call] = {}
        self.as_written: list[nn.Module] = []  # In the last forward, in place of an early result.
        self._modules, self._group, self._stream = modules, group, stream
        self._obstacles = {
            name: input_dist.why_not_splittable(module)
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
    def intercepting(
        self, staged: Staged, prefetch: Prefetch | None
    ) -> Iterator[Callable[[], None]]:
        """Route the modules' calls here for one forward. Outside it, the model is untouched.

        It gives a function to call before the model's own Python runs.
        """
        self.as_written = []
        step = _Step(staged, prefetch, watch_all=any(n not in self.calls for n in self._modules))
        forwards = [
            (module, functools.partial(self._forward, step, name, module, module.forward))
            for name, module in self._modules.items()
        ]
        try:
            with overriding((module, {"forward": call}) for module, call in forwards):
                yield step.watch_inputs
        finally:
            step.writes.pause()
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
        if is_empty := no_samples.would_crash(module, [*args, *kwargs.values()]):
            forward = functools.partial(no_samples.look_up, forward)
        call = self.calls.get(call_name := step.name_call(name))
        if call is None:
            why_not = "a batch has no samples" if is_empty else self._obstacles.get(name)
            call = self.calls[call_name] = Call(call_name, module, why_not=why_not)
            self.as_written.append(module)
            return self._learn(step, call, forward, args, kwargs)
        if call in step.results:
            result = step.results.pop(call)
            unwritten = step.writes.pause()
            try:
                is_usable = not is_empty and step.is_as_sent(call, args, kwargs, unwritten)
                if self._all_ranks(call, is_usable):
                    call.misses = 0
                    return module.compute_and_output_dist(*result) if call.is_lookup else result  # type: ignore[operator]
            finally:
                if step.results:  # Only now, since a lookup's kernels would clear the marks.
                    step.writes.watch()
            self._miss(call, "it was given other ids than those sent ahead")
        self.as_written.append(module)
        return step.run(call, forward, args, kwargs)

    def _learn(
        self, step: "_Step", call: Call, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        arguments, why_not = step.locate(call, args, kwargs)
        if not self._all_ranks(call, not (why_not or call.why_not)):
            call.why_not = call.why_not or why_not or "another rank cannot overlap it"
            return forward(*args, **kwargs)
        call.arguments = arguments
        given = Contents((args, kwargs) if not call.is_lookup else None).keep_values()
        output = step.run(call, forward, args, kwargs)
        if call.is_lookup:
            call.exchanges = input_dist.id_exchanges(call.module)
        elif given.what_changed():
            call.arguments, call.why_not = None, "it changes its input in place"
            step.forget(call)
        self._just_learned = True
        return output

    def _all_ranks(self, call: Call, agrees: bool) -> bool:
        if not call.is_lookup:
            return agrees
        group = process_groups.sharding_group(call.module) or self._group
        return agreement_among(group).everyone(agrees)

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
        self.writes = WriteWatch()
        self._prefetch = prefetch
        self._nodes = dict(staged.nodes if prefetch is None else prefetch.nodes)
        self._contents = {} if prefetch is None else dict(prefetch.contents)
        self._counts: dict[str, int] = {}
        if watch_all:
            self._watch(self._nodes)

    def _watch(self, nodes: dict[str, Any]) -> list[Contents]:
        added = {
            path: Contents(node)
            for path, node in nodes.items()
            if path not in self._contents and _batch.kind_of(node) in (Kind.TENSOR, Kind.KJT)
        }
        self._contents.update(added)
        return list(added.values())

    def watch_inputs(self) -> None:
        for contents in self._contents.values():
            contents.keep_values()
        if self._prefetch is not None:
            sent = self._prefetch.contents.values()
            self.writes = WriteWatch(tensor for contents in sent for tensor in contents.tensors)
            self.writes.watch()

    def name_call(self, module_name: str) -> str:
        count = self._counts[module_name] = self._counts.get(module_name, 0) + 1
        return module_name if count == 1 else f"{module_name} (call {count})"

    def is_as_sent(self, call: Call, args: Any, kwargs: Any, unwritten: Container[int]) -> bool:
        sent = self._prefetch
        assert sent is not None
        if call.arguments is None or not call.matches(sent.nodes, args, kwargs):
            return False
        if not call.is_lookup and sent.modes[call] != call.module.training:
            return False
        return not any(
            self._changed(sent.contents[path], sent.nodes[path], unwritten) for path in call.paths
        )

    def _changed(self, contents: Contents, node: Any, unwritten: Container[int] = ()) -> str | None:
        change = contents.what_changed(unwritten)
        if change and _batch.kind_of(node) is Kind.KJT:
            kjts.forget_counts(node)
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
        if call.why_not == CHANGED:  # the counts taken during the copy may be out of date too
            for ids in (*args, *kwargs.values()):
                if _batch.kind_of(ids) is Kind.KJT:
                    kjts.forget_counts(ids)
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
        for contents in self._watch(nodes):
            contents.keep_values()
        return output

    def forget(self, call: Call) -> None:
        for path in [path for path in self._nodes if path.startswith(f"{call.name}()")]:
            del self._nodes[path]
            self._contents.pop(path, None)
