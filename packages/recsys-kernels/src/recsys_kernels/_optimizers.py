"""The optimizers' update rules. Triton compiles them, and the CPU backend runs them on tensors.

A rule takes a tile of rows `w`, their summed gradients `g`, the two optimizer states `m` and `v`,
and the hyperparameters `h`, all float32. It returns the new `w`, `m` and `v`. A row-wise state is a
single column. Columns past a row's width are zero. A rule may use only arithmetic, other rules and
the helpers `row_sum`, `sqrt`, `ratio` and `where`.

To add an optimizer, write its rule and add it to `OPTIMIZERS`.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor  # A float in the CPU backend.
Rule: TypeAlias = triton.JITFunction


class Hyper(NamedTuple):
    """The scalars that a rule may read. The first eight are the user's `Rates`."""

    lr: Scalar
    eps: Scalar
    decay: Scalar
    beta1: Scalar
    beta2: Scalar
    momentum: Scalar
    eta: Scalar
    max_norm: Scalar
    unbias1: Scalar  # 1 / (1 − beta1 ** step)
    unbias2: Scalar  # 1 / (1 − beta2 ** step)
    per_column: Scalar  # 1 / the row's width


@triton.jit
def row_sum(x: Tile) -> Tile:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def sqrt(x: Tile) -> Tile:
    return tl.sqrt(x)


@triton.jit
def ratio(a: Tile, b: Tile) -> Tile:
    """Return a / b, or 0 where b is 0, so that a zero norm or epsilon does not make a row NaN."""
    return tl.where(b == 0, 0.0, a / tl.where(b == 0, 1.0, b))


@triton.jit
def where(condition: Tile, a: Tile, b: Tile) -> Tile:
    return tl.where(condition, a, b)


@triton.jit
def sgd(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    return w - h.lr * g, m, v


@triton.jit
def adagrad(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    m = m + g * g
    return w - h.lr * ratio(g, sqrt(m) + h.eps), m, v


@triton.jit
def rowwise_adagrad(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    m = m + row_sum(g * g) * h.per_column
    return w - ratio(h.lr, sqrt(m) + h.eps) * g, m, v


@triton.jit
def rowwise_adagrad_l2(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    return rowwise_adagrad(w, g + h.decay * w, m, v, h)


@triton.jit
def rowwise_adagrad_decoupled(
    w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper
) -> tuple[Tile, Tile, Tile]:
    return rowwise_adagrad((1 - h.lr * h.decay) * w, g, m, v, h)


@triton.jit
def adam_direction(
    w: Tile, g: Tile, square: Tile, m: Tile, v: Tile, h: Hyper
) -> tuple[Tile, Tile, Tile]:
    m = h.beta1 * m + (1 - h.beta1) * g
    v = h.beta2 * v + (1 - h.beta2) * square
    return ratio(m * h.unbias1, sqrt(v * h.unbias2) + h.eps) + h.decay * w, m, v


@triton.jit
def adam(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    u, m, v = adam_direction(w, g, g * g, m, v, h)
    return w - h.lr * u, m, v


@triton.jit
def partial_rowwise_adam(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    u, m, v = adam_direction(w, g, row_sum(g * g) * h.per_column, m, v, h)
    return w - h.lr * u, m, v


@triton.jit
def norm(x: Tile) -> Tile:
    return sqrt(row_sum(x * x))


@triton.jit
def lamb(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    u, m, v = adam_direction(w, g, g * g, m, v, h)
    return w - h.lr * ratio(norm(w), norm(u)) * u, m, v


@triton.jit
def partial_rowwise_lamb(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    u, m, v = adam_direction(w, g, row_sum(g * g) * h.per_column, m, v, h)
    return w - h.lr * ratio(norm(w), norm(u)) * u, m, v


@triton.jit
def lars(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    size = norm(w)
    m = h.momentum * m + h.lr * h.eta * ratio(size, norm(g) + h.decay * size) * (g + h.decay * w)
    return w - m, m, v


@triton.jit
def keep_gradient(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    """Not an optimizer: write out each row's summed gradient in place of its weights."""
    return g, m, v


@triton.jit
def keep_square(w: Tile, g: Tile, m: Tile, v: Tile, h: Hyper) -> tuple[Tile, Tile, Tile]:
    """Not an optimizer: write out each row's squared gradient norm in place of its state."""
    return w, row_sum(g * g), v


@triton.jit
def limit_norm(w: Tile, h: Hyper) -> Tile:
    """Scale down the rows whose 2-norm exceeds `max_norm`."""
    size = norm(w)
    return where(size > h.max_norm, ratio(h.max_norm, size), 1.0) * w


# Whether an optimizer state has one value per row, one per element, or does not exist.
StateKind = Literal["row", "element", None]


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's update rule, and the state that it keeps."""

    rule: Rule
    momentum1: StateKind = None
    momentum2: StateKind = None
    state_names: tuple[str, ...] = ()  # As in FBGEMM's `get_optimizer_state`.
    decays: bool = False  # Whether `rule` reads the weight decay.
    # The rules for FBGEMM's weight decay modes. Only optimizers that have them apply `max_norm`.
    l2_rule: Rule | None = None
    decoupled_rule: Rule | None = None


_MOMENTS = ("exp_avg", "exp_avg_sq")

# Keyed by the values of FBGEMM's `EmbOptimType`.
OPTIMIZERS = {
    "exact_sgd": Optimizer(sgd),
    "exact_adagrad": Optimizer(adagrad, "element", None, ("sum",)),
    "exact_row_wise_adagrad": Optimizer(
        rowwise_adagrad,
        "row",
        None,
        ("sum",),
        l2_rule=rowwise_adagrad_l2,
        decoupled_rule=rowwise_adagrad_decoupled,
    ),
    "adam": Optimizer(adam, "element", "element", _MOMENTS, decays=True),
    "partial_row_wise_adam": Optimizer(
        partial_rowwise_adam, "element", "row", _MOMENTS, decays=True
    ),
    "lamb": Optimizer(lamb, "element", "element", _MOMENTS, decays=True),
    "partial_row_wise_lamb": Optimizer(
        partial_rowwise_lamb, "element", "row", _MOMENTS, decays=True
    ),
    "lars_sgd": Optimizer(lars, "element", None, ("momentum_buffer",), decays=True),
}


def on_torch(function: triton.JITFunction) -> Callable[..., Tile]:
    """Return a rule of this file as a plain function of torch tensors."""
    return _torch_scope[function.fn.__name__]


def _ratio_on_torch(a: torch.Tensor | float, b: torch.Tensor) -> torch.Tensor:
    # `where` takes ten times as long as the division, and is seldom needed.
    return a / b if b.min() > 0 else torch.where(b == 0, 0.0, a / b)


# The globals of those functions: each rule's own code, and torch versions of the four helpers.
_torch_scope: dict[str, Any] = {"__builtins__": __builtins__}
_torch_scope.update(
    {
        name: types.FunctionType(value.fn.__code__, _torch_scope)
        for name, value in list(globals().items())
        if isinstance(value, type(sgd))
    },
    row_sum=lambda x: x.sum(1, keepdim=True),
    sqrt=torch.sqrt,
    ratio=_ratio_on_torch,
    where=torch.where,
)
