"""What the pipeline needs to know of a model: its wrappers, its sharded modules and its ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _adapter


def is_wrapper(module: nn.Module) -> bool:
    """Whether `module` only makes its one child parallel. `maybe_sync` marks `ModelParallel2D`."""
    known = isinstance(module, (DistributedModelParallel, DistributedDataParallel))
    return (known or hasattr(module, "maybe_sync")) and len(_adapter.children(module)) == 1


def named_modules(
    model: nn.Module, leaves: Sequence[nn.Module] = ()
) -> list[tuple[str, nn.Module]]:
    """Each module once, named as in the unwrapped model, but none inside a sharded one."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        if id(module) in found:
            continue
        found[id(module)] = (name, module)
        if not isinstance(module, ShardedModule) and module not in leaves:
            for key, child in reversed(_adapter.children(module)):
                pending.append((name if is_wrapper(module) else f"{name}.{key}".lstrip("."), child))
    return list(found.values())


def find_transforms(model: nn.Module, declared: Sequence[nn.Module | str]) -> dict[str, nn.Module]:
    if isinstance(declared, (str, nn.Module)) or callable(declared):
        raise TypeError("id_transforms must be a list of the model's submodules, or of their names")
    modules = named_modules(model)
    transforms = {}
    for wanted in declared:
        matches = [(name, each) for name, each in modules if wanted is each or wanted == name]
        if not matches:
            raise ValueError(f"id_transforms: {wanted!r} is not a submodule of the model")
        name, module = matches[0]
        if any(isinstance(each, ShardedModule) for _, each in named_modules(module)):
            raise ValueError(f"id_transforms: {name!r} holds a sharded module")
        if any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError(
                f"id_transforms: {name!r} has trainable parameters, which would be a step old"
                " when it runs ahead"
            )
        transforms[name] = module
    return transforms


def find_group(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that step `model` together, or None for a model that is local to this one."""
    modules = [module for _, module in named_modules(model)]
    groups = [group for module in modules if (group := _adapter.model_group(module)) is not None]
    if groups:
        return max(groups, key=lambda group: group.size())
    spans_ranks = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return dist.group.WORLD if spans_ranks else None


def replicated_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters whose gradients are the same on every rank."""
    found: dict[int, Any] = {}
    for _, module in named_modules(model):
        if isinstance(module, ShardedModule):
            own = _adapter.replicated_parameters(module)
        else:
            own = list(_adapter.parameter_slots(module).values())
        found.update((id(each), each) for each in own if each is not None)
    return list(found.values())


def replica_syncs(model: nn.Module, extra: Any, interval: int | None) -> list[Callable[[], Any]]:
    """What to call after each optimizer step to keep 2D replicas together."""
    if extra is not None:
        if not callable(getattr(extra, "maybe_sync", None)):
            raise TypeError(f"replica_sync must have a maybe_sync method, and {extra!r} has none")
        return [extra.maybe_sync]
    syncs: list[Callable[[], Any]] = []
    for _, module in named_modules(model):
        if callable(maybe_sync := getattr(module, "maybe_sync", None)):
            return [*syncs, maybe_sync]  # it answers for whatever it wraps
        if isinstance(module, DMPCollection) and interval is not None:
            syncs.append(_every(interval, module))
    return syncs


def _every(interval: int, module: DMPCollection) -> Callable[[], None]:
    steps = 0

    def maybe_sync() -> None:
        nonlocal steps
        steps += 1
        if steps % interval == 0:
            module.sync()

    return maybe_sync


@contextlib.contextmanager
def evaluating(model: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode, and afterwards the mode that each of `modules` had."""
    if not model.training:
        yield
        return
    frozen = [module for module in modules if not module.training]
    model.eval()
    try:
        yield
    finally:
        trained = [module for module in modules if module not in frozen] if frozen else []
        model.train()
        for module in frozen:
            module.train(False)
        for module in trained:
            if not module.training:  # the child of a frozen module
                module.training = True
