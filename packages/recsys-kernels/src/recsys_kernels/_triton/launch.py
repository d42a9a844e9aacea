"""Launches a kernel with little work on the host.

Triton's own dispatch works out a kernel's variant afresh at every call, which takes longer than
the whole backward of a small batch. Here only a variant's first call goes through it.
"""

from typing import Any

from torch import Tensor
from triton.runtime import driver

_variants: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[Any, ...] = (),
    warps: int = 4,
    stages: int = 3,
) -> None:
    """The first argument is a tensor on the current device. `constants` are the kernel's last
    parameters, those that are `tl.constexpr`."""
    device = arguments[0].get_device()
    traits = [id(kernel), device, constants, warps, stages]
    values = _lower(arguments, traits)
    key = tuple(traits)
    if (variant := _variants.get(key)) is None:
        # The interpreter compiles nothing and returns None, so it always comes this way.
        _variants[key] = kernel[grid](*arguments, *constants, num_warps=warps, num_stages=stages)
    else:
        stream = driver.active.get_current_stream(device)
        variant[(*grid, 1)](*values, *constants, stream=stream)


def _lower(arguments: tuple[Any, ...], traits: list[Any]) -> tuple[Any, ...]:
    """Tensors as addresses. Adds to `traits` all that Triton may specialise a kernel on."""
    values: list[Any] = []
    for argument in arguments:
        if argument is None:
            traits.append(None)
        elif type(argument) is int:
            traits.append((argument == 1, argument & 15 == 0, argument >= 2**31))
        elif isinstance(argument, tuple):
            argument = _lower(argument, traits)
        else:
            tensor: Tensor = argument
            argument = tensor.data_ptr()
            traits.append((tensor.dtype, argument & 15 == 0))
        values.append(argument)
    return tuple(values)
