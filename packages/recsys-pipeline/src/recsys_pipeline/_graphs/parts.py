"""A model as a graph sees it: wrappers, around dense modules that call sharded ones."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import distributed, nn_modules, optimizers, torch_core


class ModelParts:
    def __init__(
        self,
        model: nn.Module,
        early: dict[str, nn.Module],
        device: torch.device,
        group: dist.ProcessGroup | None,
        accumulate: int,
        share_of: Callable[[Tensor], Tensor],
    ) -> None:
        """`early` holds the sharded modules and id transforms. Backward starts from `share_of`."""
        self.device, self.group, self.accumulate = device, group, accumulate
        self.share_of = share_of
        # `group` votes, and may be another than the one that the model's own collectives use.
        own = _model.find_group(model)
        self.collectives = own if own is not None and own.size() > 1 else None
        self.why_no_collectives = None
        if device.type == "cuda" and self.collectives and "nccl" not in dist.get_backend(own):
            self.why_no_collectives = "the process group is not NCCL's"
        self.early = list(early.values())
        self._model = self.root = model
        self._wrappers = []
        while _model.is_wrapper(self.root):
            self._wrappers.append(self.root)
            self.root = nn_modules.children(self.root)[0][1]
        self._ddps = [each for each in self._wrappers if isinstance(each, DistributedDataParallel)]
        self.ddp = next(iter(self._ddps), None)
        self._transforms = [each for each in self.early if not isinstance(each, ShardedModule)]
        self.parameters: list[Tensor] = []  # dense and trainable, in one order on every rank
        self._accumulators: dict[Any, Any] = {}
        self._why_autograd: str | None = None

    def named_dense_modules(self) -> list[tuple[str, nn.Module]]:
        modules = _model.named_modules(self.root, leaves=self.early)
        return [(name, module) for name, module in modules if module not in self.early]

    def dense_modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_dense_modules()]

    def inspect(self, training: bool) -> str | None:
        """Look at the model afresh, and return what keeps it out of any graph."""
        for wrapper in self._wrappers:
            if not _model.has_transparent_forward(wrapper):
                return f"{type(wrapper).__name__} overrides the forward of its parallel base class"
        if any(each.mixed_precision is not None for each in self._ddps):
            return "DDP casts the parameters at every step; use autocast"
        for name, module in self.named_dense_modules():
            name = name or type(module).__name__
            if _model.is_wrapper(module):
                return f"{name} is parallel by itself; wrap the module that computes the loss"
            for tensor in nn_modules.own_tensors(module):
                if type(tensor) not in (nn.Parameter, Tensor):
                    return f"{name} holds a {type(tensor).__name__}"
        if training:
            self._find_parameters()
        return None

    def _find_parameters(self) -> None:
        tensors = (each for owner in self.dense_modules() for each in nn_modules.own_tensors(owner))
        self.parameters = list(dict.fromkeys(each for each in tensors if each.requires_grad))
        self._accumulators.clear()  # A kept one would go on expecting its parameter's old shape.
        self._accumulators.update(map(torch_core.accumulator_hooks, self.parameters))
        self._why_autograd = self._why_always_autograd()

    def _why_always_autograd(self) -> str | None:
        dense = set(self.parameters)
        if any(each in dense for module in self.early for each in module.parameters()):
            return "a sharded module shares a parameter with a dense one"
        if any(map(optimizers.is_updated_in_backward, dense)):
            return "a dense parameter is updated during backward"
        if self.ddp is None:
            return None
        if len(self._ddps) > 1 or not dense.issuperset(distributed.reduced_parameters(self.ddp)):
            return "DDP also averages parameters inside a sharded module"
        return self.why_no_collectives

    def why_autograd(self, training: bool) -> str | None:
        """Why this step's dense gradients must go through autograd, and its forward through DDP."""
        accumulates = self.accumulate > 1
        if reason := self._why_autograd or (
            self.ddp and distributed.why_needed(self.ddp, accumulates)
        ):
            return reason
        if not training:
            return None
        if not accumulates and [each for each in self.parameters if each.grad is not None]:
            return "some were not cleared after the last step"
        has_hooks = torch_core.any_has_hooks(self.parameters) or any(self._accumulators.values())
        return "a parameter has hooks" if has_hooks else None

    def has_hooks_around(self) -> bool:
        own = nn_modules.hooks(*self._wrappers, *self._transforms)
        return bool(own) or nn_modules.has_global_hooks()

    def call(self, batch: Any, replay: Callable[[], Any], skips_ddp: bool, training: bool) -> Any:
        """Call the wrappers, with `replay` in place of the root or of DDP."""
        replaced = self.root
        if skips_ddp and self.ddp is not None:
            replaced = self.ddp
            distributed.send_buffers(self.ddp, training)
        with overriding([(replaced, {"forward": lambda _: replay()})]):
            return self._model(batch)
