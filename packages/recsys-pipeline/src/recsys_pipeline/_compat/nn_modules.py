"""A module's children, tensors and hooks, as torch stores them."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# An instance attribute of this name replaces `module(...)` whole, hooks included.
WHOLE_CALL = "_compiled_call_impl"


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """TorchRec's overrides of `named_children` and `named_modules` hide some of these."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What `module(...)` does when `WHOLE_CALL` is not overridden."""
    return module._call_impl(*args, **kwargs)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    tensors = itertools.chain(module._parameters.values(), module._buffers.values())
    return [tensor for tensor in tensors if tensor is not None]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# What every module has besides these is bookkeeping that no forward reads.
INERT_ATTRIBUTES = frozenset(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    *_HOOKS,
}


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, kind) for kind in _HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)


def reduces_nothing(ddp: DistributedDataParallel) -> bool:
    """Whether DDP's all-reduce would leave every gradient as it is."""
    return ddp.process_group.size() == 1 and not ddp._comm_hooks
