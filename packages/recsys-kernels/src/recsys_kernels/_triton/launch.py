"""Launches a kernel with little work on the host.

Triton's own dispatch works out a kernel's variant afresh at every call, which takes longer than
the whole backward of a small batch. Here only a variant's first call goes through it, and calls
with unusual arguments: a misaligned tensor, or a number that needs 64 bits.

A variant is one compiled form of a kernel. Its constants choose it, and the specialisation of its
arguments: each tensor's dtype, and whether a number is 1 or a multiple of 16.
"""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.compiler import CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver

# From a kernel's arguments to the values that Triton's launcher takes, and their specialisation.
Lowering = Callable[[tuple[object, ...]], tuple[tuple[object, ...], Hashable | None]]


class _Variant(NamedTuple):
    """What a direct launch of a compiled kernel needs."""

    run: Callable[..., None]
    stream_of: Callable[[int], int]  # Gives a device's current stream.
    handles: tuple[object, ...]
    owner: CompiledKernel  # From 3.8 on, Triton unloads a kernel when this is freed.


_lowerings: dict[int, Lowering] = {}  # By the kernel's `id`.
_variants: dict[Hashable, _Variant] = {}
_compiled_forms: set[Hashable] = (
    set()
)  # A form is all that chooses a variant, except the specialisation.
# A kernel that Triton finds on disk loads sooner than this.
_QUIET_SECONDS = 1.0


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[Hashable, ...] = (),
    warps: int = 4,
    stages: int = 3,
    pdl: bool = False,
    registers: int | None = None,
) -> None:
    """Launch `kernel` on the current stream, compiling it first if this variant is new.

    Args:
        kernel: A `triton.jit` function.
        grid: The number of programs along each of two axes.
        arguments: Its arguments but the constants. The first is a tensor on the current device.
        constants: Its last arguments, those that are `tl.constexpr`.
        warps: The warps of each program.
        stages: How deeply Triton may pipeline the loads of a loop.
        pdl: Use programmatic dependent launch: the kernel may start before the previous one has
            ended, and must wait for it, as `follow_previous_kernel` does.
        registers: The most that a thread may use on an NVIDIA card.
    """
    identity, device = id(kernel), arguments[0].get_device()
    form = identity, device, warps, stages, pdl, registers, constants
    if lower := _lowerings.get(identity):
        values, specialisation = lower(arguments)
        variant = _variants.get((form, specialisation))
        hook = knobs.runtime.launch_enter_hook  # Triton's profiler must see every launch.
        if variant and not getattr(hook, "calls", hook):
            run, stream_of, handles, _ = variant
            run(*grid, 1, stream_of(device), *handles, *values, *constants)
            return

    options = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if pdl else {})
    if registers and torch.version.hip is None:
        options["maxnreg"] = registers
    notice = threading.Timer(_QUIET_SECONDS, _log_compiling)
    if form not in _compiled_forms and not knobs.runtime.interpret:
        _compiled_forms.add(form)
        notice.start()
    try:
        compiled = kernel[grid](*arguments, *constants, **options)
    finally:
        notice.cancel()
    if compiled is None:  # The interpreter compiles nothing.
        return
    if not lower:
        specialised = [not parameter.do_not_specialize for parameter in kernel.params]
        lower = _lowerings[identity] = write_lowering(arguments, specialised)
    _, specialisation = lower(arguments)
    if specialisation is not None:
        handles = (compiled.function, compiled.packed_metadata, None, None, None)
        stream_of = driver.active.get_current_stream
        _variants[form, specialisation] = _Variant(compiled.run, stream_of, handles, compiled)


@functools.cache
def _log_compiling() -> None:
    logging.getLogger("recsys_kernels.compile").warning(
        "Triton is compiling the embedding kernels. That takes a few seconds, or up to a minute "
        "with tables of many widths, and the result is kept on disk."
    )


@triton.jit
def follow_previous_kernel(PDL: tl.constexpr, JOINS: tl.constexpr = False) -> None:
    """Under `PDL`, wait for the previous kernel, and then let the next one start.

    With `JOINS` the kernel does not wait. It needs only what the previous kernel has itself waited
    for, and fills the GPU as that one drains. It must end with `outlast_previous_kernel`.
    """
    if PDL:
        if not JOINS:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def outlast_previous_kernel(PDL: tl.constexpr, JOINS: tl.constexpr) -> None:
    """Keep a kernel that `JOINS` from ending before the previous one, so that whatever waits for
    this kernel waits for both."""
    if PDL and JOINS and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()


def write_lowering(example: tuple[object, ...], specialised: Sequence[bool]) -> Lowering:
    """Generate the function that turns one kernel's arguments into what Triton's launcher takes.

    It is generated code, because a loop over the arguments is much slower.

    Args:
        example: The arguments of one call. In every call, each must be of the same kind: an int,
            a tuple, or a tensor or None.
        specialised: For each argument, whether Triton specialises on its value.

    Returns:
        A function of the arguments. It returns their values, with tensors as addresses and named
        tuples as plain ones, and their specialisation, which is None for unusual arguments.
    """
    specialisation, addresses, numbers = [], ["0"], ["0"]

    def unpack(argument: object, name: str, is_specialised: bool) -> tuple[str, str]:
        """Return the pattern that unpacks an argument, and the expression for its value."""
        if isinstance(argument, tuple):
            return join([unpack(part, f"{name}_{at}", True) for at, part in enumerate(argument)])
        if isinstance(argument, int):
            numbers.append(name)
            if is_specialised:
                specialisation.append(f"{name} == 1, {name} & 15 == 0")
            return name, name
        specialisation.append(f"None if {name} is None else {name}.dtype")
        if is_specialised:
            addresses.append(f"{name}p")
        return name, f"({name}p := 0 if {name} is None else {name}.data_ptr())"

    def join(parts: list[tuple[str, str]]) -> tuple[str, str]:
        pattern, values = (f"({', '.join(texts)},)" for texts in zip(*parts, strict=True))
        return pattern, values

    pattern, values = join([unpack(a, f"a{at}", specialised[at]) for at, a in enumerate(example)])
    unusual = f"({' | '.join(addresses)}) & 15 or ({' | '.join(numbers)}) >> 31"
    result = f"{values}, None if {unusual} else ({', '.join(specialisation)},)"
    scope: dict[str, Lowering] = {}
    exec(f"def lower(arguments):\n {pattern} = arguments\n return {result}", scope)
    return scope["lower"]
