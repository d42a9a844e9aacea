"""Inspecting a model: its wrappers, sharded modules, id transforms, ranks and replica syncs."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection
from torchrec.distributed.types import ShardedModule

from recsys_pipeline._common.contracts import (
    ReplicaSync,
    as_replica_sync,
    forward_owner,
    is_transparent_wrapper,
)
from recsys_pipeline._compat import distributed, dynamo, nn_modules, sharded

_PARALLEL_BASES = (DistributedModelParallel, DistributedDataParallel)


def is_wrapper(module: nn.Module) -> bool:
    """Return whether `module` only makes its one child parallel, as DDP does."""
    is_parallel = isinstance(module, _PARALLEL_BASES) or is_transparent_wrapper(module)
    return is_parallel and len(nn_modules.children(module)) == 1


def unwrap(model: nn.Module) -> tuple[list[nn.Module], nn.Module]:
    """Return the model's parallel wrappers, outermost first, and the module inside them."""
    wrappers = []
    while is_wrapper(wrapper := dynamo.uncompiled(model)):
        wrappers.append(wrapper)
        model = nn_modules.children(wrapper)[0][1]
    return wrappers, model


def bucket_bytes(model: nn.Module) -> int | None:
    """Return the bucket size of the DDP around the dense layers, or None if it reduces nothing."""
    ddps = (each for each in unwrap(model)[0] if isinstance(each, DistributedDataParallel))
    return next(
        (ddp.bucket_bytes_cap for ddp in ddps if not distributed.reduces_nothing(ddp)), None
    )


def has_transparent_forward(module: nn.Module) -> bool:
    """Return whether `module.forward` only calls its child and returns the result."""
    return is_transparent_wrapper(module) or forward_owner(module) in _PARALLEL_BASES


def named_modules(
    model: nn.Module, leaves: Sequence[nn.Module] = ()
) -> list[tuple[str, nn.Module]]:
    """Return each module once, named as in the unwrapped model.

    It does not enter sharded modules, or those in `leaves`.
    """
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        if id(module) in found:
            continue
        found[id(module)] = (name, module)
        if not isinstance(module, ShardedModule) and module not in leaves:
            for key, child in reversed(nn_modules.children(module)):
                pending.append((name if is_wrapper(module) else f"{name}.{key}".lstrip("."), child))
    return list(found.values())


def find_transforms(model: nn.Module, declared: Sequence[nn.Module | str]) -> dict[str, nn.Module]:
    """Return the `id_transforms` option's modules by name, or raise if one cannot run early."""
    if isinstance(declared, (str, nn.Module)) or callable(declared):
        raise TypeError("id_transforms must be a list of the model's submodules, or of their names")
    modules = named_modules(model)
    transforms = {}
    for wanted in declared:
        matches = [(name, m) for name, m in modules if wanted is m or wanted == name]
        if not matches and isinstance(wanted, str):
            matches = [(name, m) for name, m in modules if name.endswith(f".{wanted}")]
            if len(matches) > 1:
                raise ValueError(f"id_transforms: {wanted!r} may be any of {[*dict(matches)]}")
        if not matches:
            raise ValueError(f"id_transforms: {wanted!r} is not a submodule of the model")
        name, module = matches[0]
        if any(isinstance(child, ShardedModule) for _, child in named_modules(module)):
            raise ValueError(f"id_transforms: {name!r} contains a sharded module")
        if any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError(
                f"id_transforms: {name!r} has trainable parameters, which would be out of date"
                " when it runs a step early"
            )
        transforms[name] = module
    return transforms


def find_group(model: nn.Module) -> dist.ProcessGroup | None:
    """Return the ranks that step `model` together, or None if it is local to this rank."""
    modules = [module for _, module in named_modules(model)]
    groups = [group for module in modules if (group := distributed.model_group(module)) is not None]
    if groups:
        return max(groups, key=lambda group: group.size())
    spans_ranks = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return dist.group.WORLD if spans_ranks else None


def replicated_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters whose gradients are the same on every rank."""
    found: dict[int, nn.Parameter] = {}
    for _, module in named_modules(model):
        if isinstance(module, ShardedModule):
            own = sharded.replicated_parameters(module)
        else:
            own = list(nn_modules.parameter_slots(module).values())
        found.update((id(parameter), parameter) for parameter in own if parameter is not None)
    return list(found.values())


def replica_syncs(
    model: nn.Module, given: ReplicaSync | None, interval: int | None
) -> list[ReplicaSync]:
    """Return the syncs to call after each update: the `given` one, or else the model's own."""
    if given is not None:
        if as_replica_sync(given) is None:
            raise TypeError(f"replica_sync must have a maybe_sync method, and {given!r} has none")
        return [given]
    syncs: list[ReplicaSync] = []
    for _, module in named_modules(model):
        if (own := as_replica_sync(module)) is not None:
            return [*syncs, own]  # It syncs whatever it wraps.
        if isinstance(module, DMPCollection) and interval is not None:
            syncs.append(_StockSync(module, interval))
    return syncs


class _StockSync:
    """Calls a `DMPCollection`'s `sync()` every `interval` updates."""

    def __init__(self, module: DMPCollection, interval: int) -> None:
        self._module, self._interval, self._steps = module, interval, 0

    def maybe_sync(self) -> None:
        self._steps += 1
        if self._steps % self._interval == 0:
            self._module.sync()


def split_result(result: object, training: bool) -> tuple[torch.Tensor, object]:
    """Return the model's loss and output, or raise `TypeError`. Only training checks the loss."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"the model must return (loss, output), not a {type(result).__name__}")
    if training and not isinstance(result[0], torch.Tensor):
        raise TypeError(f"the model's loss must be a tensor, not a {type(result[0]).__name__}")
    return result[0], result[1]


@contextlib.contextmanager
def evaluating(model: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put `model` in evaluation mode, and afterwards restore the mode of each of `modules`."""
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
            if not module.training:  # It is the child of a frozen module.
                module.training = True
