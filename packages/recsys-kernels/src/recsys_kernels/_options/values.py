"""The options as the rest of the package reads them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from recsys_kernels._optimizers import OPTIMIZERS, Optimizer, Rule


class UnsupportedOption(ValueError, NotImplementedError):
    """FBGEMM has this, and these kernels do not. FBGEMM raises either base class for its own."""


class Rates(NamedTuple):
    """The optimizer's numbers, which may change between steps. `Hyper` starts with the same."""

    learning_rate: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    momentum: float = 0.9
    eta: float = 0.001
    max_norm: float = 0.0


class CacheSize(NamedTuple):
    """FBGEMM's options for it."""

    load_factor: float
    sets: int
    reserved_bytes: int
    itemsize: int


@dataclass(frozen=True)
class Options:
    """What is fixed for a module's life."""

    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    pooling: str
    optimizer_name: str
    weight_decay_mode: str
    limits_norm: bool
    max_gradient: float | None
    stochastic_rounding: bool
    bounds_check: str

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer_name]

    @property
    def rule(self) -> Rule:
        optimizer = self.optimizer
        by_mode = {"l2": optimizer.l2_rule, "decouple": optimizer.decoupled_rule}
        return by_mode.get(self.weight_decay_mode) or optimizer.rule
