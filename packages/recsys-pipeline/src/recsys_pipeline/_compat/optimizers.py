"""Unwrapping TorchRec's optimizers, and running torch's updates as fused kernels in a graph."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer
from torchrec.optim.keyed import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)
from torchrec.optim.warmup import WarmupOptimizer

from recsys_pipeline._common.patching import overriding

Clipper: TypeAlias = GradientClippingOptimizer
FUSABLE = (SGD, Adagrad, Adam, AdamW)
_WRAPPERS = (KeyedOptimizerWrapper, OptimizerWrapper, WarmupOptimizer)
UNKNOWN_WRAPPER = "a wrapper"
_OPTIMIZER_FIELDS, _MOST_HELD = ("params", "param_groups", "state", "defaults"), 64


def stages(optimizer: KeyedOptimizer, _above: tuple[object, ...] = ()) -> Iterator[Any]:
    """Yield, in order, the clippers and dense optimizers that `optimizer.step()` runs.

    A wrapper that is not TorchRec's gives `UNKNOWN_WRAPPER`, and then the stages of what it holds.
    """
    kind, above = _step_owner(optimizer.__class__), (*_above, optimizer)
    is_known = not _has_custom_step(optimizer)
    if is_known and kind is CombinedOptimizer:
        for _, inner in optimizer.optimizers:
            yield from stages(inner, above)
    elif is_known and (kind in _WRAPPERS or kind is Clipper):
        if kind is Clipper:
            yield optimizer
        yield from stages(optimizer._optimizer, above)
    elif kind in FUSABLE or kind is Clipper:
        yield optimizer
    elif is_known and (optimizer is None or isinstance(optimizer, FusedOptimizer)):
        return
    elif held := [inner for inner in _held_optimizers(optimizer) if inner not in above]:
        yield UNKNOWN_WRAPPER
        for inner in held:
            yield from stages(inner, above)
    else:
        yield optimizer


def _held_optimizers(wrapper: object) -> list[Optimizer]:
    attributes = getattr(wrapper, "__dict__", {}).items()
    return list(dict.fromkeys(inner for item in attributes for inner in _optimizers_in(*item)))


def _optimizers_in(name: str, value: Any, depth: int = 2) -> list[Optimizer]:
    """Return the optimizers in an attribute, or in the short lists and dicts there."""
    if isinstance(value, Optimizer):
        return [value]
    if (
        type(value) not in (list, tuple, dict)
        or name in _OPTIMIZER_FIELDS
        or len(value) > _MOST_HELD
    ):
        return []
    items = value.values() if type(value) is dict else value
    return [inner for item in items if depth for inner in _optimizers_in(name, item, depth - 1)]


def is_being_scaled(optimizer: Optimizer) -> bool:
    """Return whether a `GradScaler` expects this step of a fused optimizer to undo its scale."""
    return "found_inf" in vars(optimizer)


def note_step(optimizer: Optimizer) -> None:
    """Tell the optimizer's learning-rate schedules that it has stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def zero_grad(optimizer: KeyedOptimizer, **options: bool) -> None:
    """Do what `optimizer.zero_grad` does, without the profiler label, which is most of its cost."""
    bound = optimizer.zero_grad
    method = getattr(bound, "__func__", None)
    if method is CombinedOptimizer.zero_grad:
        for _, inner in bound.__self__.optimizers:
            zero_grad(inner, set_to_none=options.get("set_to_none", False))
    elif method is OptimizerWrapper.zero_grad:
        zero_grad(bound.__self__._optimizer, set_to_none=options.get("set_to_none", False))
    elif method is KeyedOptimizerWrapper.zero_grad:
        zero_grad(bound.__self__._optimizer)
    elif method is Optimizer.zero_grad and not options:
        for group in bound.__self__.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        bound(**options)


def without_labels(optimizer: Optimizer | None) -> list[tuple[Optimizer, dict[str, object]]]:
    """Return overrides under which the wrappers' steps skip torch's label, which is slow.

    They are valid while `structure(optimizer)` and the hooks stay the same, and no profiler runs.
    """
    return [
        (each, {"step": functools.partial(type(each).step.__wrapped__, each)})  # type: ignore[attr-defined]
        for each in _reachable(optimizer)
        if getattr(getattr(type(each), "step", None), "hooked", False)
        and not (type(each) in FUSABLE or "step" in vars(each) or _has_custom_step(each))
    ]


def is_profiled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def has_global_hooks() -> bool:
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def structure(optimizer: Optimizer | None) -> list[tuple[dict[str, Any], str]]:
    """Return each dict and key on whose value the `stages` of `optimizer` depend, hooks aside."""
    spaces = [getattr(each, "__dict__", {}) for each in _reachable(optimizer)]
    return [
        (own, name)
        for own in spaces
        for name in ("step", *(name for name in own if _optimizers_in(name, own[name])))
    ]


def _reachable(optimizer: Optimizer | None) -> list[Optimizer]:
    """Return `optimizer` and those that it holds, at any depth."""
    found = [] if optimizer is None else [optimizer]
    for each in found:
        found += [inner for inner in _held_optimizers(each) if inner not in found]
    return found


def hook_registries(attributes: dict[str, Any]) -> list[dict[int, Any]]:
    """Return the dicts of step hooks that apply to an optimizer with these attributes."""
    own = [
        attributes.get("_optimizer_step_pre_hooks"),
        attributes.get("_optimizer_step_post_hooks"),
    ]
    return [
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
        *(r for r in own if r is not None),
    ]


def only_updates(optimizer: KeyedOptimizer) -> bool:
    """Return whether `optimizer.step()` may be skipped when no parameter has a gradient.

    TorchRec's fused optimizers pass their learning rate to the TBEs, but so does their `zero_grad`.
    """
    kind = _step_owner(optimizer.__class__)
    if "step" in getattr(optimizer, "__dict__", ()):
        return False
    if kind is CombinedOptimizer:
        return all(only_updates(inner) for _, inner in optimizer.optimizers)
    if kind is KeyedOptimizerWrapper:
        return only_updates(optimizer._optimizer)
    return kind in (*FUSABLE, EmbeddingFusedOptimizer, EmptyFusedOptimizer, type(None))


@functools.lru_cache(maxsize=64)
def _step_owner(kind: type[KeyedOptimizer]) -> type:
    """Return the TorchRec wrapper whose `step` the class inherits unchanged, or else the class."""
    for base in (CombinedOptimizer, *_WRAPPERS):
        if issubclass(kind, base) and inspect.unwrap(kind.step) is inspect.unwrap(base.step):
            return base
    return kind


def _has_custom_step(optimizer: object) -> bool:
    own = getattr(optimizer, "__dict__", {})
    if "step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched"):
        return True
    return bool(own.get("_optimizer_step_pre_hooks") or own.get("_optimizer_step_post_hooks"))


def why_not_capturable(stage: KeyedOptimizer) -> str | None:
    """Return why a graph cannot do the work of one of the `stages`, or None if it can."""
    name = type(stage).__name__
    if _has_custom_step(stage) or has_global_hooks():
        return f"{name} has hooks, or a step of its own"
    if type(stage) is Clipper:
        is_plain = not stage._sharded_params and not getattr(stage, "_track_grad_norm", False)
        return None if is_plain else f"{name} clips across ranks, or tracks the norm"
    return None if type(stage) in FUSABLE else f"{name} is not SGD, Adagrad, Adam or AdamW"


def clip_settings(clipper: Clipper) -> tuple[GradientClipping, float, float]:
    """Return the kind of clipping, its limit and its norm type."""
    return clipper._clipping, clipper._max_gradient, clipper._norm_type


def clipped_parameters(clipper: Clipper) -> list[Tensor]:
    return [] if clipper._clipping is GradientClipping.NONE else clipper._replicate_params


def clip(clipper: Clipper, parameters: Sequence[Tensor]) -> Tensor | None:
    """Clip as `clipper` would, and return the norm if it records one."""
    kind, limit, norm_type = clip_settings(clipper)
    if kind is GradientClipping.VALUE:
        nn.utils.clip_grad_value_(parameters, limit)
        return None
    norm = nn.utils.clip_grad_norm_(parameters, limit, norm_type)
    return norm if hasattr(clipper, "_last_total_grad_norm") else None


@contextlib.contextmanager
def having_clipped(norms: dict[Clipper, Tensor | None]) -> Iterator[None]:
    """Turn off the clippers that a graph has run, and afterwards have them report its `norms`."""
    with overriding((clipper, {"_clipping": GradientClipping.NONE}) for clipper in norms):
        yield
    for clipper, norm in norms.items():
        if norm is not None:
            clipper._last_total_grad_norm = norm.clone()


def is_updated_in_backward(parameter: Tensor) -> bool:
    """Return whether `apply_optimizer_in_backward` was called on `parameter`."""
    return hasattr(parameter, "_in_backward_optimizers")


def state_names(optimizer: Optimizer, group: dict[str, Any]) -> list[str]:
    """Return the names of each parameter's state in `group`, apart from its step count."""
    if type(optimizer) is SGD:
        return ["momentum_buffer"] if group["momentum"] else []
    if type(optimizer) is Adagrad:
        return ["sum"]
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def fused_update(
    optimizer: Optimizer,
    group: dict[str, Any],
    tensors: tuple[list[Tensor], ...],
    steps: list[Tensor],
    lr: Tensor,
) -> None:
    """Update one parameter group with torch's fused kernel for `optimizer`.

    Args:
        optimizer: One of `FUSABLE`.
        group: The parameter group, for its hyperparameters.
        tensors: The parameters, their gradients, and then a list for each of `state_names`.
        steps: The step counts on the device, which already include this step.
        lr: The learning rate on the device.
    """
    parameters, grads, *state = tensors
    shared = {"lr": lr, "weight_decay": group["weight_decay"], "maximize": group["maximize"]}
    if type(optimizer) is SGD:
        own = {name: group[name] for name in ("momentum", "dampening", "nesterov")}
        momenta = state[0] if state else []
        torch._fused_sgd_(parameters, grads, momenta, is_first_step=False, **own, **shared)
    elif type(optimizer) is Adagrad:
        own = {name: group[name] for name in ("lr_decay", "eps")}
        torch._fused_adagrad_(parameters, grads, state[0], steps, **own, **shared)
    else:
        update = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        own = {name: group[name] for name in ("amsgrad", "eps")}
        own["beta1"], own["beta2"] = group["betas"]
        highest = state[2] if group["amsgrad"] else []
        update(parameters, grads, state[0], state[1], highest, steps, **own, **shared)
