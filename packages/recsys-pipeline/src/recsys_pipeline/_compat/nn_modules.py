"""Reads a module's children, tensors and hooks from where torch stores them."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# An instance attribute of this name replaces all of `module(...)`, hooks included.
CALL_OVERRIDE = "_compiled_call_impl"


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named children, including those that TorchRec's `named_children` hides."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def call_with_hooks(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Call `module` with its hooks, even if its `CALL_OVERRIDE` is set."""
    return module._call_impl(*args, **kwargs)


def calling_only(forward: Callable[..., object]) -> dict[str, object]:
    """Return the attributes with which a module's call is one of `forward`, even under Dynamo."""
    return {"forward": forward, CALL_OVERRIDE: None} | {kind: OrderedDict() for kind in _HOOKS}


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of the module's own parameters."""
    return module._parameters


def tensor_slots(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the live dicts of the module's own parameters and buffers."""
    return module._parameters, module._buffers


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return the module's parameters and buffers, without its children's."""
    tensors = itertools.chain(module._parameters.values(), module._buffers.values())
    return [tensor for tensor in tensors if tensor is not None]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hook_registries = operator.attrgetter(*_HOOKS)
_global_hook_registries = operator.attrgetter(*(f"_global{kind}" for kind in _HOOKS))
# The dicts in which a module keeps its tensors, children and hooks.
REGISTRIES = ("_parameters", "_buffers", "_modules", *_HOOKS)


def hook_registries(module: nn.Module) -> tuple[dict[int, object], ...]:
    """Return the live dicts of the module's forward and backward hooks."""
    return _hook_registries(module)


def namespaces(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the live dicts in which `getattr` finds the module's own attributes."""
    return vars(module), module._parameters, module._buffers, module._modules


def is_set_up(module: nn.Module) -> bool:
    """Return whether `nn.Module.__init__` has run on `module`."""
    return all(registry in vars(module) for registry in REGISTRIES)


def hooks(*modules: nn.Module) -> list[Callable[..., object]]:
    """Return the forward and backward hooks of `modules`, without their children's."""
    registries = itertools.chain.from_iterable(map(_hook_registries, modules))
    return [hook for registry in filter(None, registries) for hook in registry.values()]


def global_hooks() -> list[Callable[..., object]]:
    """Return the forward and backward hooks that are registered for all modules."""
    registries = filter(None, _global_hook_registries(nn.modules.module))
    return [hook for registry in registries for hook in registry.values()]
