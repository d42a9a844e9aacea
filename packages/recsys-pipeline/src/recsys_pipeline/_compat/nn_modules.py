"""A module's children, tensors and hooks, as torch stores them."""

import itertools
import operator
from typing import Any

import torch
from torch import nn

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


def tensor_slots(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    tensors = itertools.chain(module._parameters.values(), module._buffers.values())
    return [tensor for tensor in tensors if tensor is not None]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hook_registries = operator.attrgetter(*_HOOKS)
_global_hook_registries = operator.attrgetter(*(f"_global{kind}" for kind in _HOOKS))
# Where a module keeps what is not one of its ordinary attributes.
REGISTRIES = ("_parameters", "_buffers", "_modules", *_HOOKS)


def is_set_up(module: nn.Module) -> bool:
    """False until `nn.Module.__init__` has run."""
    return all(registry in vars(module) for registry in REGISTRIES)


def hooks(*modules: nn.Module) -> list[Any]:
    registries = itertools.chain.from_iterable(map(_hook_registries, modules))
    return [hook for registry in filter(None, registries) for hook in registry.values()]


def has_global_hooks() -> bool:
    return any(_global_hook_registries(nn.modules.module))
