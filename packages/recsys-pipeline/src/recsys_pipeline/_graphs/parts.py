"""Splits a model into its parallel wrappers, its dense modules and its prefetched modules."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import distributed, nn_modules, optimizers, torch_core

_Result = TypeVar("_Result")


class ModelParts:
    """A model's structure, and the checks of it that decide what a graph can include.

    Args:
        model: The model, with its wrappers.
        prefetchable: Its sharded modules and id transforms, by name.
        device: Its device.
        group: The ranks that vote on each step, or None for a local model.
        accumulate: How many batches make one update.
        scaled_loss: Turns the model's loss into the scalar that backward starts from.

    Attributes:
        root: The module inside all the wrappers.
        ddp: The outermost DDP among the wrappers, if any.
        collectives: The group of the model's own collectives, or None on one rank.
        why_no_collectives: Why a graph cannot include those, or None if it can.
        parameters: The trainable dense parameters, in the same order on every rank.
    """

    def __init__(
        self,
        model: nn.Module,
        prefetchable: dict[str, nn.Module],
        device: torch.device,
        group: dist.ProcessGroup | None,
        accumulate: int,
        scaled_loss: Callable[[Tensor], Tensor],
    ) -> None:
        self.device, self.group, self.accumulate = device, group, accumulate
        self.scaled_loss = scaled_loss
        # The user may have given a `group` that differs from the model's own.
        own = _model.find_group(model)
        self.collectives = own if own is not None and own.size() > 1 else None
        self.why_no_collectives = None
        if device.type == "cuda" and self.collectives and "nccl" not in dist.get_backend(own):
            self.why_no_collectives = "the process group is not NCCL's"
        self.prefetchable = list(prefetchable.values())
        self._model = self.root = model
        self._wrappers = []
        while _model.is_wrapper(self.root):
            self._wrappers.append(self.root)
            self.root = nn_modules.children(self.root)[0][1]
        self._ddps = [
            module for module in self._wrappers if isinstance(module, DistributedDataParallel)
        ]
        self.ddp = next(iter(self._ddps), None)
        self._transforms = [
            module for module in self.prefetchable if not isinstance(module, ShardedModule)
        ]
        self.parameters: list[Tensor] = []
        self._accumulators: dict[
            object, Mapping[int, object] | None
        ] = {}  # Each node's live hooks.
        self._why_autograd: str | None = None

    def named_dense_modules(self) -> list[tuple[str, nn.Module]]:
        """Return `root` and its descendants, except the prefetchable modules and theirs."""
        modules = _model.named_modules(self.root, leaves=self.prefetchable)
        return [(name, module) for name, module in modules if module not in self.prefetchable]

    def dense_modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_dense_modules()]

    def inspect(self, training: bool) -> str | None:
        """Examine the model again, and return why no graph can be captured, or None."""
        for wrapper in self._wrappers:
            if not _model.has_transparent_forward(wrapper):
                return f"{type(wrapper).__name__} overrides the forward of its parallel base class"
        if any(ddp.mixed_precision is not None for ddp in self._ddps):
            return "DDP casts the parameters at every step; use autocast"
        for name, module in self.named_dense_modules():
            name = name or type(module).__name__
            if _model.is_wrapper(module):
                return f"{name} is wrapped on its own; wrap the module that computes the loss"
            for tensor in nn_modules.own_tensors(module):
                if type(tensor) not in (nn.Parameter, Tensor):
                    return f"{name} has a {type(tensor).__name__}"
        if training:
            self._find_parameters()
        return None

    def _find_parameters(self) -> None:
        tensors = (
            tensor for owner in self.dense_modules() for tensor in nn_modules.own_tensors(owner)
        )
        self.parameters = list(dict.fromkeys(tensor for tensor in tensors if tensor.requires_grad))
        self._accumulators.clear()  # A node that is kept would expect its parameter's old shape.
        self._accumulators.update(map(torch_core.accumulator_hooks, self.parameters))
        self._why_autograd = self._why_always_autograd()

    def _why_always_autograd(self) -> str | None:
        dense = set(self.parameters)
        if any(weight in dense for module in self.prefetchable for weight in module.parameters()):
            return "a sharded module shares a parameter with a dense one"
        if any(map(optimizers.is_updated_in_backward, dense)):
            return "a dense parameter is updated during backward"
        if self.ddp is None:
            return None
        if len(self._ddps) > 1 or not dense.issuperset(distributed.reduced_parameters(self.ddp)):
            return "DDP also averages parameters inside a sharded module"
        return self.why_no_collectives

    def why_autograd(self, training: bool) -> str | None:
        """Return why this step's dense gradients must go through autograd and DDP, or None."""
        accumulates = self.accumulate > 1
        if reason := self._why_autograd or (
            self.ddp and distributed.why_needed(self.ddp, accumulates)
        ):
            return reason
        if not training:
            return None
        if not accumulates and [p for p in self.parameters if p.grad is not None]:
            return "some gradients were not cleared after the last step"
        has_hooks = torch_core.any_has_hooks(self.parameters) or any(self._accumulators.values())
        return "a parameter has hooks" if has_hooks else None

    def has_hooks_around(self) -> bool:
        """Return whether a wrapper or an id transform has hooks, or there are global hooks."""
        own = nn_modules.hooks(*self._wrappers, *self._transforms)
        return bool(own) or nn_modules.has_global_hooks()

    def call(
        self, batch: object, replay: Callable[[], _Result], skips_ddp: bool, training: bool
    ) -> _Result:
        """Call the model on `batch`, with `replay` instead of the root's `forward`.

        Args:
            batch: The step's batch.
            replay: Replays the graph, and returns the loss and the output.
            skips_ddp: Whether `replay` replaces DDP's `forward` too. DDP then only sends buffers.
            training: Whether this is a training step.
        """
        replaced = self.root
        if skips_ddp and self.ddp is not None:
            replaced = self.ddp
            distributed.send_buffers(self.ddp, training)
        with overriding([(replaced, {"forward": lambda _: replay()})]):
            return self._model(batch)
