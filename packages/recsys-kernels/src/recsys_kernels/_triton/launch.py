"""Launches a kernel with little work on the host.

Triton's own dispatch works out a kernel's variant afresh at every call, which takes longer than
the whole backward of a small batch. Here only a variant's first call goes through it.
"""

from collections.abc import Callable
from typing import Any

from triton import knobs
from triton.runtime import driver

Lowering = Callable[[tuple[Any, ...]], tuple[tuple[Any, ...], tuple[Any, ...]]]

_lowerings: dict[int, Lowering] = {}
_variants: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[Any, ...] = (),
    warps: int = 4,
    stages: int = 3,
    early: bool = False,
) -> None:
    """The first argument is a tensor on the current device. `constants` are the kernel's last
    parameters, those that are `tl.constexpr`. An `early` kernel must call `gdc_wait`."""
    identity, device = id(kernel), arguments[0].get_device()
    if (lower := _lowerings.get(identity)) is None:
        lower = _lowerings[identity] = write_lowering(arguments)
    values, traits = lower(arguments)
    key = (identity, device, warps, stages, early, constants, traits)
    hook = knobs.runtime.launch_enter_hook  # Triton's profiler must see every launch.
    if (variant := _variants.get(key)) and not getattr(hook, "calls", hook):
        run, handles = variant
        run(*grid, 1, driver.active.get_current_stream(device), *handles, *values, *constants)
        return
    options = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if early else {})
    compiled = kernel[grid](*arguments, *constants, **options)
    if compiled is not None:  # The interpreter compiles nothing.
        no_hooks = (None, None, None)
        _variants[key] = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks)


def write_lowering(example: tuple[Any, ...]) -> Lowering:
    """A function that gives a kernel's arguments with tensors as addresses, and all that Triton may
    specialise the kernel on. Each argument is always an int, a tuple, or a tensor or None.

    It is written out for the one kernel, because a loop over the arguments takes twice as long.
    """
    traits: list[str] = []

    def spell(argument: Any, name: str) -> tuple[str, str]:
        """The pattern that unpacks an argument, and the expression for its value."""
        if isinstance(argument, tuple):
            parts = [spell(part, f"{name}_{place}") for place, part in enumerate(argument)]
            pattern, value = (f"({', '.join(texts)},)" for texts in zip(*parts, strict=True))
            return pattern, value
        if isinstance(argument, int):
            traits.append(f"{name} == 1, {name} & 15 == 0, {name} >= 2**31")
            return name, name
        traits.append(f"None if {name} is None else {name}.dtype, {name}p and {name}p & 15 != 0")
        return name, f"({name}p := None if {name} is None else {name}.data_ptr())"

    pattern, values = spell(example, "a")
    scope: dict[str, Lowering] = {}
    exec(f"def lower(a):\n {pattern} = a\n return {values}, ({', '.join(traits)})", scope)
    return scope["lower"]
