"""Runs a compiled forward in a step that has no CUDA graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _batch, _model
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import distributed, dynamo, nn_modules, sharded
from recsys_pipeline._compile import promises, unused_outputs
from recsys_pipeline._compile.compiler import Compiler
from recsys_pipeline._compile.promises import Promise
from recsys_pipeline._compile.split_backward import SplitBackward
from recsys_pipeline._overlap import results
from recsys_pipeline._overlap.mutation import MutationCheck
from recsys_pipeline._overlap.prefetch import Args, Kwargs, Prefetch


class CompiledForward:
    """Calls a model with its forward compiled. The first call is eager, and shows the results.

    Args:
        compiler: Compiles it.
        model: The model, with its wrappers.
        custom_forward: The user's `custom_model_fwd`, if any.
        modules: The sharded modules and id transforms, by name.
        group: The ranks that step together.
    """

    def __init__(
        self,
        compiler: Compiler,
        model: nn.Module,
        custom_forward: Callable[[Any], object] | None,
        modules: Mapping[str, nn.Module],
        group: dist.ProcessGroup | None,
    ) -> None:
        self._compiler, self._model, self._custom_forward = compiler, model, custom_forward
        self._callees = {module: _Callee(name, module, group) for name, module in modules.items()}
        self._group, self._has_run = group, not modules
        self._wrappers, self._root = _model.unwrap(model)
        # Tracing one of FBGEMM's modules fails only once its graph runs.
        untraced = [each for _, each in _model.named_modules(model) if _is_fbgemms(each)]
        untraced += [] if custom_forward is None else self._wrappers
        self._untraced = {module: dynamo.Untraced() for module in untraced}

    def run(self, batch: object, prefetch: Prefetch | None) -> object:
        """Return the model's result. In training, follow it with `backward`. Collective."""
        self._split = SplitBackward()
        callees, ranks = self._callees.values(), agreement_among(self._group)
        try:
            for callee in callees:
                callee.begin(prefetch, self._split)
            self._compiler.keep = self._keep
            with (
                overriding((each.module, {"forward": each}) for each in callees),
                dynamo.untraced(self._untraced, [each.forward for each in self._untraced]),
            ):
                is_compiled = self._has_run and prefetch is not None
                result = self._call_compiled(batch) if is_compiled else self._call(batch)
            for callee in callees:
                callee.check()
        except Exception:
            ranks.vote(0)  # So that the other ranks go on to a collective with the usual timeout.
            raise
        finally:
            self._compiler.keep = list
            for callee in callees:
                callee.end()
        self._has_run = True
        ranks.wait_for_compilers()
        return result

    def backward(self, loss: Tensor) -> None:
        """Run the backward of the latest `run`, from a scalar made of its loss."""
        used, unused = unused_outputs.leaves_of(loss)
        loss.backward(inputs=used if unused else None)
        # Such a DDP waits for every parameter that autograd's graph leads to.
        if unused and any(getattr(each, "static_graph", None) is False for each in self._wrappers):
            _NoGradients.apply(*unused).backward()
        self._split.finish()

    def _call(self, batch: object) -> object:
        return (self._custom_forward or self._model)(batch)

    def _call_compiled(self, batch: object) -> object:
        call, custom, forward = self._compiler.call, self._custom_forward, self._root.forward
        if custom is not None and not self._wrappers:
            return call(custom, (batch,), {}, "custom", True)
        gives_loss = (
            custom is None
            and all(map(_model.has_transparent_forward, self._wrappers))
            and not (nn_modules.hooks(self._root, *self._wrappers) or nn_modules.global_hooks())
        )

        def compiled(*args: object, **kwargs: object) -> object:
            return call(forward, args, kwargs, "model", gives_loss)

        with overriding([(self._root, {"forward": compiled})]):
            if custom is None:
                return self._model(batch)
            return call(custom, (batch,), {}, "custom", True)

    def _keep(self, placeholders: dict[Tensor, bool]) -> list[Tensor]:
        """Make the calls that a graph has claimed, and return their tensors for `placeholders`."""
        owners = {
            tensor: (callee, promise)
            for callee in self._callees.values()
            for promise in callee.promises
            if promise is not None and promise.call.is_lookup
            for tensor in results.tensors_of(promise.result)
        }
        trained = {owners[tensor] for tensor, trains in placeholders.items() if trains}
        found: dict[Tensor, Tensor] = {}
        for callee, promise in dict.fromkeys(map(owners.__getitem__, placeholders)):
            with torch.set_grad_enabled((callee, promise) in trained):
                found.update(promise.pair_with(callee.look_up(promise.args, promise.kwargs)))
        return [found[tensor] for tensor in placeholders]


class _NoGradients(torch.autograd.Function):
    """A scalar whose backward reaches its inputs, and gives them None."""

    @staticmethod
    def forward(_: Any, *leaves: Tensor) -> Tensor:
        return leaves[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _is_fbgemms(module: nn.Module) -> bool:
    return type(module).__module__.startswith("fbgemm_gpu.")


class _Callee:
    """Stands for the `forward` of a sharded module or an id transform. Dynamo traces `__call__`.

    Attributes:
        promises: One for each call that this step is expected to make, or None if it has none.
    """

    def __init__(self, name: str, module: nn.Module, group: dist.ProcessGroup | None) -> None:
        self.module, self._name, self._is_lookup = module, name, isinstance(module, ShardedModule)
        self._group = (distributed.sharding_group(module) or group) if self._is_lookup else None
        # Behind a split backward, DDP would take a feature processor's parameters for unused.
        self._splits = not (self._is_lookup and sharded.feature_processors(module))
        self._example: object = None  # The latest result that was not promised.
        self._may_promise = self._splits
        self.promises: list[Promise | None] = []
        self._unclaimed: list[Promise | None] = []
        self._checks: list[MutationCheck] = []  # Of the calls that were not promised.
        self._forward: Any = None
        self._backward: Any = None

    def begin(self, prefetch: Prefetch | None, backward: SplitBackward) -> None:
        """Prepare for a step, before this object replaces the module's `forward`."""
        self._forward, self._backward = self.module.forward, backward
        if prefetch is None or not self._may_promise:
            return
        for call in prefetch.calls:
            if call.module is self.module:
                result = None
                if not self._is_lookup and prefetch.modes[call] == self.module.training:
                    result = prefetch.results[call]
                elif self._is_lookup:
                    result = promises.placeholders(call, self._example, prefetch)
                self.promises.append(None if result is None else Promise(call, prefetch, result))
        self._unclaimed = list(self.promises)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        promise = self._unclaimed.pop(0) if self._unclaimed else None
        if torch.compiler.is_compiling() and promise is not None and promise.is_for(args, kwargs):
            return promise.claim(args, kwargs)
        return self._call_eagerly(*args, **kwargs)

    @torch.compiler.disable
    def _call_eagerly(self, /, *args: object, **kwargs: object) -> object:
        result = self.look_up(args, kwargs) if self._is_lookup else self._forward(*args, **kwargs)
        self._checks.append(MutationCheck((args, kwargs)))
        if self._is_lookup:
            self._example = promises.example_of(results.marked(result))
        return result

    def look_up(self, args: Args, kwargs: Kwargs) -> object:
        """Call the sharded module once none of its ranks is compiling, and wait for the result.

        Promised or not, a call takes this way. So all ranks order their collectives alike, in
        backward too, even if their compiled graphs differ.
        """
        agreement_among(self._group).wait_for_compilers()
        result = results.arrived(self._forward(*args, **kwargs))
        given = _batch.tensors_in(_batch.walk((args, kwargs)))
        if not self._splits or any(tensor.requires_grad for tensor in given):
            return result
        return results.map_tensors(result, self._backward.detach)

    def check(self) -> None:
        """Raise if a promise was broken. If forward changes its ids, make no more promises."""
        if any(check.what_changed() for check in self._checks):
            self._may_promise = False
        if not all(promise.was_kept() for promise in self.promises if promise is not None):
            self._may_promise = False
            raise RuntimeError(
                f"forward has begun to change the ids that it gives {self._name}, so this compiled"
                " step may have used the old ones; change a copy of them"
            )

    def end(self) -> None:
        self.promises, self._unclaimed, self._checks = [], [], []
        self._forward = self._backward = None
