"""Looking through TorchRec's optimizer wrappers, and torch's updates as single kernels."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from recsys_pipeline._common.patching import overriding

Clipper = GradientClippingOptimizer
FUSABLE = (SGD, Adagrad, Adam, AdamW)
_PASS_ON = (KeyedOptimizerWrapper, OptimizerWrapper, WarmupOptimizer)


def stages(optimizer: Any) -> Iterator[Any]:
    """What `optimizer.step()` does to dense parameters, in order: clippers and optimizers."""
    kind = _steps_like(optimizer.__class__)
    if _is_customised(optimizer):
        yield optimizer
    elif kind is CombinedOptimizer:
        for _, inner in optimizer.optimizers:
            yield from stages(inner)
    elif kind in _PASS_ON or kind is Clipper:
        if kind is Clipper:
            yield optimizer
        yield from stages(optimizer._optimizer)
    elif optimizer is not None and not isinstance(optimizer, FusedOptimizer):
        yield optimizer


def zero_grad(optimizer: Any, **options: bool) -> None:
    """`optimizer.zero_grad`, without the profiler's label, which takes most of its time."""
    bound = optimizer.zero_grad
    method = getattr(bound, "__func__", None)
    if method is CombinedOptimizer.zero_grad:
        for _, inner in bound.__self__.optimizers:
            zero_grad(inner, set_to_none=options.get("set_to_none", False))
    elif method is KeyedOptimizerWrapper.zero_grad:
        zero_grad(bound.__self__._optimizer)
    elif method is Optimizer.zero_grad and not options:
        for group in bound.__self__.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        bound(**options)


def only_updates(optimizer: Any) -> bool:
    """Whether `optimizer.step()` does nothing to parameters without gradients, or to itself.

    TorchRec's fused optimizers pass their learning rate on, but `zero_grad` does that too.
    """
    kind = _steps_like(optimizer.__class__)
    if "step" in getattr(optimizer, "__dict__", ()):
        return False
    if kind is CombinedOptimizer:
        return all(only_updates(inner) for _, inner in optimizer.optimizers)
    if kind is KeyedOptimizerWrapper:
        return only_updates(optimizer._optimizer)
    return kind in (*FUSABLE, EmbeddingFusedOptimizer, EmptyFusedOptimizer, type(None))


@functools.lru_cache(maxsize=64)
def _steps_like(kind: Any) -> type:
    """The wrapper whose `step` a class inherits, as `ModelParallel2D.fused_optimizer` does."""
    for base in (CombinedOptimizer, *_PASS_ON):
        if issubclass(kind, base) and inspect.unwrap(kind.step) is inspect.unwrap(base.step):
            return base
    return kind


def _is_customised(optimizer: Any) -> bool:
    own = getattr(optimizer, "__dict__", {})
    if "step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched"):
        return True
    return bool(own.get("_optimizer_step_pre_hooks") or own.get("_optimizer_step_post_hooks"))


def why_not_capturable(stage: Any) -> str | None:
    name = type(stage).__name__
    if _is_customised(stage) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return f"{name} has hooks, or a step of its own"
    if type(stage) is Clipper:
        is_plain = not stage._sharded_params and not getattr(stage, "_track_grad_norm", False)
        return None if is_plain else f"{name} clips across ranks, or tracks the norm"
    return None if type(stage) in FUSABLE else f"{name} is not SGD, Adagrad, Adam or AdamW"


def clip_settings(clipper: Any) -> tuple[Any, ...]:
    return clipper._clipping, clipper._max_gradient, clipper._norm_type


def clipped_parameters(clipper: Any) -> list[Tensor]:
    return [] if clipper._clipping is GradientClipping.NONE else clipper._replicate_params


def clip(clipper: Any, parameters: Sequence[Tensor]) -> Tensor | None:
    """Clip as `clipper` would, and return the norm if it records one."""
    kind, limit, norm_type = clip_settings(clipper)
    if kind is GradientClipping.VALUE:
        nn.utils.clip_grad_value_(parameters, limit)
        return None
    norm = nn.utils.clip_grad_norm_(parameters, limit, norm_type)
    return norm if hasattr(clipper, "_last_total_grad_norm") else None


@contextlib.contextmanager
def having_clipped(norms: dict[Any, Tensor | None]) -> Iterator[None]:
    """The clippers in `norms` leave gradients alone, and then report those norms."""
    with overriding((clipper, {"_clipping": GradientClipping.NONE}) for clipper in norms):
        yield
    for clipper, norm in norms.items():
        if norm is not None:
            clipper._last_total_grad_norm = norm.clone()


def is_updated_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def state_names(optimizer: Any, group: dict[str, Any]) -> list[str]:
    """The state that each parameter of `group` has, apart from its step count."""
    if type(optimizer) is SGD:
        return ["momentum_buffer"] if group["momentum"] else []
    if type(optimizer) is Adagrad:
        return ["sum"]
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def fused_update(
    optimizer: Any,
    group: dict[str, Any],
    tensors: tuple[list[Tensor], ...],
    steps: list[Tensor],
    lr: Tensor,
) -> None:
    """`tensors` are parameters, gradients, then `state_names`. `steps` have been advanced."""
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
