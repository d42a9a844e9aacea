"""Splits a model into its parallel wrappers, its dense modules and its prefetched modules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import distributed, nn_modules, optimizers, torch_core
from recsys_pipeline._compile.compiler import Compiler
from recsys_pipeline._graphs.answers import Answers
from recsys_pipeline._graphs.obstacles import Obstacle, defined_at

_Result = TypeVar("_Result")

_USE_DDP = "Use DDP around the whole model"


class ModelParts:
    """A model's structure, and the checks of it that decide what a graph can include.

    Args:
        model: The model, with its wrappers.
        custom_forward: The user's `custom_model_fwd`, if any.
        prefetchable: Its sharded modules and id transforms, by name.
        device: Its device.
        group: The ranks that vote on each step, or None for a local model.
        accumulate: How many batches make one update.
        scaled_loss: Turns the model's loss into the scalar that backward starts from.
        compiler: Compiles the dense layers, if that was asked for.

    Attributes:
        wrappers: The wrappers that only pass the call on, outermost first.
        root: The module inside them.
        collectives: The group of the model's own collectives, or None on one rank.
        why_no_collectives: Why a graph cannot include those, or None if it can.
        parameters: The trainable dense parameters, in the same order on every rank.
    """

    def __init__(
        self,
        model: nn.Module,
        custom_forward: Callable[[Any], object] | None,
        prefetchable: dict[str, nn.Module],
        device: torch.device,
        group: dist.ProcessGroup | None,
        accumulate: int,
        scaled_loss: Callable[[Tensor], Tensor],
        compiler: Compiler | None,
    ) -> None:
        self.device, self.group, self.accumulate = device, group, accumulate
        self.custom_forward, self.scaled_loss, self.compiler = custom_forward, scaled_loss, compiler
        # The user may have given a `group` that differs from the model's own.
        own = _model.find_group(model)
        self.collectives = own if own is not None and own.size() > 1 else None
        self.why_no_collectives = None
        if device.type == "cuda" and self.collectives and "nccl" not in dist.get_backend(own):
            self.why_no_collectives = "the process group is not NCCL's"
        self.prefetchable = list(prefetchable.values())
        self.model, self.answers = model, Answers(self.prefetchable)
        self.wrappers, self.root = _model.unwrap(model)
        transforms = [each for each in self.prefetchable if not isinstance(each, ShardedModule)]
        self._around = [*self.wrappers, *transforms]
        self.parameters: list[Tensor] = []
        self._accumulators: dict[Tensor, tuple[object, Mapping[int, object] | None]] = {}
        self._why_autograd: str | None = None

    def named_dense_modules(self) -> list[tuple[str, nn.Module]]:
        """Return `root` and its descendants, except the prefetchable modules and theirs."""
        modules = _model.named_modules(self.root, leaves=self.prefetchable)
        return [(name, module) for name, module in modules if module not in self.prefetchable]

    def dense_modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_dense_modules()]

    def ddps_from(self, entry: nn.Module | None) -> list[DistributedDataParallel]:
        """Return the DDPs that a call of the wrapper `entry` goes through."""
        entered = self.wrappers[self.wrappers.index(entry) :] if entry else []
        return [module for module in entered if isinstance(module, DistributedDataParallel)]

    def inspect(self, training: bool) -> list[Obstacle]:
        """Examine the model again, and return the obstacles that rule out even a probe."""
        found = []
        for wrapper in self.wrappers:
            if not _model.has_transparent_forward(wrapper):
                what = f"{type(wrapper).__name__} overrides the forward of its parallel base class"
                remedy = "Compute the loss in the wrapped module, or set forward_is_transparent"
                found.append(Obstacle(what, remedy, defined_at(wrapper.forward)))
            if isinstance(wrapper, DistributedDataParallel) and wrapper.mixed_precision is not None:
                found.append(Obstacle("DDP casts the parameters at every step", "Use autocast"))
        for name, module in self.named_dense_modules():
            name = name or type(module).__name__
            if _model.is_wrapper(module):
                found.append(Obstacle(f"{name} is wrapped on its own", _USE_DDP))
            kinds = set(map(type, nn_modules.own_tensors(module))) - {nn.Parameter, Tensor}
            found += [Obstacle(f"{name} has a {kind.__name__}", _USE_DDP) for kind in kinds]
        if training:
            self._find_parameters()
        return found

    def hooks_around(self) -> list[Obstacle]:
        """Return an obstacle for each global hook, and each of a wrapper or an id transform."""
        what = "the model's wrapper or an id transform has hooks, or there are global module hooks"
        hooks = nn_modules.hooks(*self._around) + nn_modules.global_hooks()
        return [Obstacle(what, "Remove the hook", defined_at(hook)) for hook in hooks]

    def _find_parameters(self) -> None:
        tensors = (
            tensor for owner in self.dense_modules() for tensor in nn_modules.own_tensors(owner)
        )
        self.parameters = list(dict.fromkeys(tensor for tensor in tensors if tensor.requires_grad))
        self._accumulators.clear()  # A node that is kept would expect its parameter's old shape.
        dense, self._why_autograd = set(self.parameters), None
        if any(weight in dense for module in self.prefetchable for weight in module.parameters()):
            self._why_autograd = "a sharded module shares a parameter with a dense one"

    def gradient_check(
        self, ddps: Sequence[DistributedDataParallel], parameters: list[Tensor], training: bool
    ) -> Callable[[], str | None]:
        """Return a function that says why a step's gradients must go through autograd and DDP.

        It gives None if a graph can bypass `ddps`, and set the gradients of `parameters` itself.
        """
        known, accumulates, fixed = set(parameters), self.accumulate > 1, self._why_autograd
        if any(map(optimizers.is_updated_in_backward, parameters)):
            fixed = fixed or "a dense parameter is updated during backward"
        if sum(ddp in self.wrappers for ddp in ddps) > 1 or not all(
            known.issuperset(distributed.reduced_parameters(ddp)) for ddp in ddps if training
        ):
            fixed = fixed or "DDP also averages parameters of a module that is outside"
        fixed = fixed or (self.why_no_collectives if ddps else None)
        for parameter in known - self._accumulators.keys() if training else ():
            self._accumulators[parameter] = torch_core.accumulator_hooks(parameter)
        hooks = [self._accumulators[parameter][1] for parameter in parameters if training]

        def check() -> str | None:
            if fixed:
                return fixed
            for ddp in ddps:
                if reason := distributed.why_needed(ddp, accumulates):
                    return reason
            if not training:
                return None
            if not accumulates and [p for p in parameters if p.grad is not None]:
                return "some gradients were not cleared after the last step"
            has_hooks = torch_core.any_has_hooks(parameters) or any(hooks)
            return "a parameter has hooks" if has_hooks else None

        return check

    def forward_without_wrappers(self, batch: object, may_compile: bool) -> object:
        """Run the step's forward, but none of the wrappers' own code."""
        calls = [(each, {"forward": nn_modules.children(each)[0][1]}) for each in self.wrappers]
        with overriding(calls):
            if self.compiler is None or not may_compile:
                return (self.custom_forward or self.model)(batch)
            return self.compiler.call(self.custom_forward or self.root, (batch,), {}, "graph", True)

    def call(
        self,
        entry: nn.Module | None,
        inner: nn.Module,
        batch: object,
        replay: Callable[[], _Result],
    ) -> _Result:
        """Call the wrapper `entry` on `batch`, with `replay` instead of the forward of `inner`."""
        if entry is None or distributed.only_calls(entry, inner):
            return replay()
        calls = dict.fromkeys(("forward", nn_modules.CALL_OVERRIDE), lambda _: replay())
        # The user may have compiled a wrapper, and Dynamo must not trace the replay.
        uncompiled = [(wrapper, {nn_modules.CALL_OVERRIDE: None}) for wrapper in self.wrappers]
        with overriding([*uncompiled, (inner, calls)]):
            return entry.forward(batch)
