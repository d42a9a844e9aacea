"""The options in the parsed form that the rest of the package reads. Pickles name these classes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from recsys_kernels._optimizers import OPTIMIZERS, Optimizer, Rule


class UnsupportedOption(ValueError, NotImplementedError):
    """Raised for something that FBGEMM supports and our kernels do not.

    It has both base classes because FBGEMM raises either for what it does not support itself.
    """


class Rates(NamedTuple):
    """The hyperparameters that may change between steps, in the order of `Hyper`'s first fields."""

    learning_rate: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    momentum: float = 0.9
    eta: float = 0.001
    max_norm: float = 0.0


class CacheSize(NamedTuple):
    """FBGEMM's options that determine the size of the cache."""

    load_factor: float  # The fraction of the cached tables' rows that should fit.
    sets: int  # Sets of 32 rows. Unless it is 0, it overrides `load_factor`.
    reserved_bytes: int  # GPU memory to leave free.
    itemsize: int  # The bytes of one element of `cache_precision`.


@dataclass(frozen=True)
class Options:
    """The options that are fixed for a module's lifetime."""

    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    pooling: str  # "sum", "mean" or "none"
    optimizer_name: str  # A key of `OPTIMIZERS`.
    weight_decay_mode: str  # "none", "l2" or "decouple"
    limits_norm: bool  # Whether `max_norm` applies.
    max_gradient: float | None  # None without gradient clipping.
    stochastic_rounding: bool
    bounds_check: str  # "fatal", "warning", "ignore" or "none"

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer_name]

    @property
    def rule(self) -> Rule:
        """The update rule for this optimizer and weight decay mode."""
        optimizer = self.optimizer
        by_mode = {"l2": optimizer.l2_rule, "decouple": optimizer.decoupled_rule}
        return by_mode.get(self.weight_decay_mode) or optimizer.rule
