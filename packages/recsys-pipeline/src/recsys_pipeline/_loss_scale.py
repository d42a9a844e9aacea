"""Loss scaling for float16, with one decision for all parameters, tables and ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from recsys_pipeline._compat import optimizers
from recsys_pipeline._tables import Tables

# Below this scale, float16 rounds even a gradient of 1 to zero.
_LOWEST_SCALE = 2.0**-24


class LossScale:
    """Keeps float16 gradients from underflowing, as a loop with torch's `GradScaler` does."""

    def __init__(self, tables: Tables, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.scaler = torch.amp.GradScaler(device.type)
        with torch.inference_mode(False):
            # A CUDA graph reads the scale from here.
            self.factor = torch.ones((), dtype=torch.float32, device=device)
            self._overflows = torch.zeros_like(self.factor)  # NaN after one in backward.
        self._tables, self._parameters = tables, parameters
        self._is_checked = False

    @contextlib.contextmanager
    def scaling(self) -> Iterator[None]:
        """Run one update's forward and backward passes inside it, with losses times `factor`."""
        if not self._is_checked:
            self._tables.require_wide_gradients()
            self._is_checked = True
        self.factor.copy_(self.scaler.scale(torch.ones_like(self.factor)))
        self._overflows.zero_()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._tables.holding(self.factor))
            # These update during backward, so their gradients cannot wait for the decision.
            for kernel in self._tables.updating_in_backward():
                before = kernel.register_forward_pre_hook(self._before_lookup, with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(kernel.register_forward_hook(self._after_lookup))
            for parameter in filter(optimizers.is_updated_in_backward, self._parameters):
                if type(parameter) is nn.Parameter and parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(self._unscale_or_drop))
            yield

    def decide(self, grads: Sequence[Tensor]) -> float | None:
        """What unscales the gradients, or None if any overflowed. Collective, and it waits."""
        largest = nn.utils.get_total_norm([each for each in grads if each.numel()], float("inf"))
        own = self._overflows + largest.to(self._overflows)
        is_finite = self.scaler.step(_Check(self._tables.squared_norm(own, of_mean=False)))  # type: ignore[arg-type]
        scale = self.scaler.get_scale()
        self.scaler.update()
        if not is_finite and scale <= _LOWEST_SCALE:
            raise FloatingPointError(
                "the gradients are not finite at any loss scale, so the loss itself is not or "
                "overflows float16; try autocast=torch.bfloat16"
            )
        return 1 / scale if is_finite else None

    def _before_lookup(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """The gradients that pass through the kernel go on scaled, as all others do."""

        def rescaled(value: Any, name: str = "") -> Any:
            if isinstance(value, Tensor) and value.requires_grad:
                # The kernel writes into a shared output. Anything else may have other readers.
                value = value if name == "vbe_output" else value.view_as(value)
                value.register_hook(self.factor.mul)
            return value

        return tuple(map(rescaled, args)), {name: rescaled(v, name) for name, v in kwargs.items()}

    def _after_lookup(self, _: nn.Module, _args: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(self._unscale_or_drop)

    def _unscale_or_drop(self, grad: Tensor) -> Tensor:
        is_finite = local_values(grad).isfinite().all()
        self._overflows.masked_fill_(~is_finite, torch.nan)
        return grad.nan_to_num() * (is_finite / self.factor)


class _Check:
    """An optimizer for `GradScaler`, which calls `step` only if `value` is finite."""

    def __init__(self, value: Tensor) -> None:
        parameter = torch.empty_like(value)
        parameter.grad = value
        self.param_groups = [{"params": [parameter]}]

    def step(self) -> bool:
        return True


def local_values(grad: Tensor) -> Tensor:
    """The numbers that this rank stores of a gradient, which may be sparse or distributed."""
    if isinstance(grad, DTensor):
        return grad.to_local()
    return grad._values() if grad.is_sparse else grad
