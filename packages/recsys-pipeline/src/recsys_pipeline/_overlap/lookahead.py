"""Learning which calls can start a step early, without tracing the model.

The first step of a pass runs eagerly, and shows which part of the batch each sharded module is
given. For later batches, that part's input dist is prefetched. When the model then calls the
module, the prefetched result is used only if the argument is the same object, unchanged, on every
rank. Otherwise the module runs eagerly, so a wrong guess costs time and never changes a result.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _batch
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._batch import Kind, Nodes, StagedBatch
from recsys_pipeline._compat import distributed, dynamo, input_dist, kjts
from recsys_pipeline._overlap import empty_batches, results
from recsys_pipeline._overlap.mutation import CHANGED, MutationCheck, WriteWatch
from recsys_pipeline._overlap.prefetch import Args, Call, Kwargs, Prefetch, Ref

# After this many wasted all-to-alls in a row, a call is no longer overlapped.
_MOST_MISSES = 8

_COMPUTED = "its input is computed in forward; list the module that computes it in id_transforms"


class Lookahead:
    """Learns how the model calls `modules`, prefetches those calls, and supplies their results.

    Attributes:
        calls: Each call seen so far, by name.
        ran_eagerly: The modules that ran in the last forward without a prefetched result.
    """

    def __init__(
        self,
        modules: dict[str, nn.Module],
        group: dist.ProcessGroup | None,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.calls: dict[str, Call] = {}
        self.ran_eagerly: list[nn.Module] = []
        self._modules, self._group, self._stream = modules, group, stream
        self._why_not_splittable = {
            name: input_dist.why_not_splittable(module)
            for name, module in modules.items()
            if isinstance(module, ShardedModule)
        }
        # The user may have compiled the code that calls a module.
        self._forwards = {module: dynamo.Untraced(results.arrived) for module in modules.values()}
        self._just_learned = self._has_run = False

    def prefetch(self, staged: StagedBatch) -> Prefetch | None:
        """Run the overlapped id transforms for `staged`. None if no forward has shown the calls."""
        if self._modules and not self._has_run:
            return None
        calls = [call for call in self.calls.values() if call.arguments is not None]
        if self._just_learned and self._stream is not None:
            # A module's first call may have set up its state on the compute stream.
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._just_learned = False
        return Prefetch(calls, staged, self._stream)

    @contextlib.contextmanager
    def intercepting(
        self, staged: StagedBatch, prefetch: Prefetch | None
    ) -> Iterator[Callable[[], None]]:
        """Replace each module's `forward` for one step, and restore it on exit.

        Call the yielded function before the model's Python runs, to watch the ids for writes.
        """
        self.ran_eagerly = []
        is_learning = any(name not in self.calls for name in self._modules)
        step = _StepInputs(staged, prefetch, check_all=is_learning)
        forwards = [
            functools.partial(self._forward, step, name, module, module.forward)
            for name, module in self._modules.items()
        ]
        try:
            with dynamo.untraced(self._forwards, forwards):
                yield step.watch_for_writes
        finally:
            step.writes.pause()
        self._has_run = True
        for call in step.unused_results:
            self._count_miss(call, "it was not called")

    def _forward(
        self,
        step: "_StepInputs",
        name: str,
        module: ShardedModule,
        forward: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if step.in_transform:  # A nested transform is prefetched as a part of the outer one.
            return forward(*args, **kwargs)
        if is_empty := empty_batches.would_crash(module, [*args, *kwargs.values()]):
            forward = functools.partial(empty_batches.look_up, forward)
        call = self.calls.get(call_name := step.name_call(name))
        if call is None:
            why_not = "a batch has no samples" if is_empty else self._why_not_splittable.get(name)
            call = self.calls[call_name] = Call(call_name, module, why_not=why_not)
            self.ran_eagerly.append(module)
            return self._learn(step, call, forward, args, kwargs)
        if call in step.unused_results:
            result = step.unused_results.pop(call)
            unwritten = step.writes.pause()
            try:
                is_usable = not is_empty and step.matches_prefetch(call, args, kwargs, unwritten)
                if self._on_all_ranks(call, is_usable):
                    call.misses = 0
                    return module.compute_and_output_dist(*result) if call.is_lookup else result
            finally:
                if step.unused_results:  # Not earlier, since a lookup's kernels clear the marks.
                    step.writes.watch()
            self._count_miss(call, "it was given other ids than the prefetched ones")
        self.ran_eagerly.append(module)
        return step.run_eagerly(call, forward, args, kwargs)

    def _learn(
        self,
        step: "_StepInputs",
        call: Call,
        forward: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Run a call for the first time, and decide whether it can be overlapped."""
        arguments, why_not = step.locate(call, args, kwargs)
        if not self._on_all_ranks(call, not (why_not or call.why_not)):
            call.why_not = call.why_not or why_not or "another rank cannot overlap it"
            return forward(*args, **kwargs)
        call.arguments = arguments
        given = MutationCheck(None if call.is_lookup else (args, kwargs)).save_values()
        output = step.run_eagerly(call, forward, args, kwargs)
        if call.is_lookup:
            call.senders = input_dist.senders_of(call.module)
        elif given.what_changed():
            call.arguments, call.why_not = None, "it changes its input in place"
            step.forget_output(call)
        self._just_learned = True
        return output

    def _on_all_ranks(self, call: Call, condition: bool) -> bool:
        if not call.is_lookup:  # A transform has no collective, so each rank decides alone.
            return condition
        group = distributed.sharding_group(call.module) or self._group
        return agreement_among(group).everyone(condition)

    def _count_miss(self, call: Call, what: str) -> None:
        call.misses += 1
        # A transform is never given up: the ranks do not vote on it, and lookups depend on it.
        if call.is_lookup and call.misses >= _MOST_MISSES:
            call.why_not, call.arguments = f"{what} in {_MOST_MISSES} steps in a row", None


class _StepInputs:
    """One forward's inputs (the batch and the transforms' outputs) and its prefetched results."""

    def __init__(self, staged: StagedBatch, prefetch: Prefetch | None, check_all: bool) -> None:
        self.unused_results = {} if prefetch is None else prefetch.results
        self.in_transform = False
        self.writes = WriteWatch()
        self._prefetch = prefetch
        self._nodes = dict(staged.nodes if prefetch is None else prefetch.nodes)
        self._checks = {} if prefetch is None else dict(prefetch.checks)
        self._call_counts: dict[str, int] = {}
        if check_all:
            self._add_checks(self._nodes)

    def _add_checks(self, nodes: Nodes) -> list[MutationCheck]:
        added = {
            path: MutationCheck(node)
            for path, node in nodes.items()
            if path not in self._checks and _batch.kind_of(node) in (Kind.TENSOR, Kind.KJT)
        }
        self._checks.update(added)
        return list(added.values())

    def watch_for_writes(self) -> None:
        for check in self._checks.values():
            check.save_values()
        if self._prefetch is not None:
            checks = self._prefetch.checks.values()
            self.writes = WriteWatch(tensor for check in checks for tensor in check.tensors)
            self.writes.watch()

    def name_call(self, module_name: str) -> str:
        """Count a call of the module, and return that call's name."""
        count = self._call_counts[module_name] = self._call_counts.get(module_name, 0) + 1
        return module_name if count == 1 else f"{module_name} (call {count})"

    def matches_prefetch(
        self, call: Call, args: Args, kwargs: Kwargs, unwritten: Container[int]
    ) -> bool:
        """Return whether the call was prefetched with these same objects, unchanged since."""
        prefetch = self._prefetch
        assert prefetch is not None
        if call.arguments is None or not call.matches(prefetch.nodes, args, kwargs):
            return False
        if not call.is_lookup and prefetch.modes[call] != call.module.training:
            return False
        return not any(
            _what_changed(prefetch.checks[path], prefetch.nodes[path], unwritten)
            for path in call.paths
        )

    def locate(
        self, call: Call, args: Args, kwargs: Kwargs
    ) -> tuple[tuple[Args, Kwargs] | None, str | None]:
        """Return the arguments with a `Ref` for each input, and any reason not to prefetch them."""
        given = [*args, *kwargs.values()]
        if call.is_lookup and list(map(_batch.kind_of, given)) != [Kind.KJT]:
            return None, "its input is not one KeyedJaggedTensor"
        paths = {id(node): path for path, node in reversed(self._nodes.items())}
        problems = []

        def replace(node: object) -> object:
            if _batch.kind_of(node) in (Kind.CONSTANT, Kind.DICT, Kind.SEQUENCE):
                return _batch.DESCEND
            if (path := paths.get(id(node))) is None:
                problems.append(_COMPUTED)
                return None
            if path in self._checks and (change := _what_changed(self._checks[path], node)):
                problems.append(change)
            return Ref(path)

        return _batch.rebuild((args, kwargs), replace), next(iter(problems), None)

    def run_eagerly(
        self, call: Call, forward: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Run the call now. An overlapped transform's output becomes one of the step's inputs."""
        if call.why_not == CHANGED:  # The counts taken during the copy may be out of date too.
            for ids in (*args, *kwargs.values()):
                if _batch.kind_of(ids) is Kind.KJT:
                    kjts.forget_counts(ids)
        if call.is_lookup or call.arguments is None:
            return forward(*args, **kwargs)
        self.in_transform = True
        try:
            with torch.inference_mode(False), torch.no_grad():  # So that its output has versions.
                output = forward(*args, **kwargs)
        finally:
            self.in_transform = False
        self.forget_output(call)
        nodes = _batch.walk(output, f"{call.name}()")
        self._nodes.update(nodes)
        for check in self._add_checks(nodes):
            check.save_values()
        return output

    def forget_output(self, call: Call) -> None:
        """Remove a transform's output from the step's inputs."""
        for path in [path for path in self._nodes if path.startswith(f"{call.name}()")]:
            del self._nodes[path]
            self._checks.pop(path, None)


def _what_changed(check: MutationCheck, node: object, unwritten: Container[int] = ()) -> str | None:
    """Run `check`, and drop the cached counts of a `KeyedJaggedTensor` that has changed."""
    change = check.what_changed(unwritten)
    if change and _batch.kind_of(node) is Kind.KJT:
        kjts.forget_counts(node)
    return change
