"""Launches kernels with little work on the host, and compiles them side by side.

Working out a step's grids, and Triton's own dispatch, take longer than the kernels of a small
batch do. So a function that launches kernels is `Scripted`: it runs once on the stand-ins of
`symbols.py`, which write a script of its allocations and launches for all sizes that take the same
branches. A launch from anywhere else gets a script of its own.

A variant is one compiled form of a kernel. Its constants choose it, and the specialisation of its
arguments: each tensor's dtype and alignment, and whether a number is 1 or a multiple of 16.
"""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from recsys_kernels._triton.symbols import UNFIT, Buffer, GivenBuffer, Trace, same_kind

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_BUFFERS = frozenset((Buffer, GivenBuffer))
_MOST_SCRIPTS = 256  # Of one function.
_QUIET_SECONDS = 1.0  # A kernel that Triton finds on disk loads sooner than this.
_lone_launches: dict[Hashable, "Scripted[..., None]"] = {}
_compilers: dict[Hashable, threading.Thread] = {}  # By variant.


class Scripted(Generic[_Arguments, _Result]):
    """Does what `function` does, from a script.

    The function may compute with ints, read tensors' sizes, and call `new_empty`, `launch` and
    `call`. Its tensors must be on the same device at every call. Arguments other than ints, tensors
    and tuples are compared by identity, so neither they nor anything else that it reads may change.
    """

    def __init__(self, function: Callable[_Arguments, _Result]) -> None:
        self._function: Callable[..., _Result] = function
        self._scripts: tuple[Callable[..., Any], ...] = ()  # The latest to be used is first.

    def __call__(self, *arguments: _Arguments.args, **_: _Arguments.kwargs) -> _Result:
        scripts = self._scripts
        for script in scripts:
            if (result := script(*arguments)) is not UNFIT:
                if script is not scripts[0]:
                    self._scripts = script, *(other for other in scripts if other is not script)
                return result
        self._scripts = (script := self.prepare(*arguments)()), *scripts[: _MOST_SCRIPTS - 1]
        result = script(*arguments)
        assert result is not UNFIT
        return result

    def prepare(self, *arguments: object) -> Callable[[], Callable[..., Any]]:
        """Start compiling a call's kernels, and return a function that waits for its script."""
        _hash_in_order()
        trace = Trace()
        names = [trace.name() for _ in arguments]
        result = self._function(*map(trace.stand_in, names, arguments))
        for effect in trace.effects:
            if isinstance(effect, _DirectLaunch):
                effect.start_compiling()
        return functools.partial(trace.script, names, result)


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
    form = constants, warps, stages, pdl, registers
    if (trace := _trace_of(arguments)) is None:
        key = id(kernel), arguments[0].get_device(), form
        if key not in _lone_launches:
            _lone_launches[key] = Scripted(_launcher(kernel, form))
        _lone_launches[key](grid, arguments)
        return

    options = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if pdl else {})
    if registers and torch.version.hip is None:
        options["maxnreg"] = registers
    is_profiled = trace.check(f"{trace.constant(_is_profiled)}()", _is_profiled())
    if is_profiled or knobs.runtime.interpret:
        target = f"{trace.constant(kernel)}[{trace.expression(grid)}]"
        given = f"*{trace.expression(arguments)}, *{trace.constant(constants)}"
        trace.effects.append(f"{target}({given}, **{trace.constant(options)})")
    else:
        trace.effects.append(_DirectLaunch(trace, kernel, grid, arguments, constants, options))


def _launcher(kernel: triton.JITFunction, form: tuple[Any, ...]) -> Callable[..., None]:
    return lambda grid, arguments: launch(kernel, grid, arguments, *form)


def call(function: Callable[..., None], *arguments: object) -> None:
    """Call `function`, or make the script that is being written call it here."""
    if (trace := _trace_of(arguments)) is None:
        function(*arguments)
    else:
        trace.effects.append(f"{trace.constant(function)}{trace.expression(arguments)}")


def _trace_of(arguments: tuple[object, ...]) -> Trace | None:
    # No global says that a trace is under way, since a signal handler may launch during one.
    for argument in arguments:
        if type(argument) in _BUFFERS:
            return argument.trace  # type: ignore[attr-defined]
    return None


def _is_profiled() -> bool:
    """Return whether Triton's profiler listens. It must see every launch."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


@dataclass(frozen=True)
class _Pointer:
    """Stands for a tensor while Triton compiles."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return int(not self.is_aligned)


def lower(trace: Trace, argument: Any, is_specialised: bool) -> tuple[str, Any]:
    """Return an argument's expression, and one example for all that choose the same variant."""
    if isinstance(argument, tuple):
        values, examples = zip(*(lower(trace, part, True) for part in argument), strict=True)
        return f"({', '.join(values)},)", same_kind(argument, examples)
    if isinstance(argument, Buffer):
        is_aligned = not is_specialised or argument.is_aligned()
        return argument.address(), _Pointer(argument.dtype, is_aligned)
    name = trace.expression(argument)
    if isinstance(argument, Tensor):  # The script now keeps it alive.
        is_aligned = not is_specialised or argument.data_ptr() % 16 == 0
        return str(argument.data_ptr()), _Pointer(argument.dtype, is_aligned)
    if argument is None:
        return "0", None
    if is_specialised and argument == 1:
        return name, 1
    is_odd = is_specialised and argument % 16 != 0
    return name, (16 if -(2**31) <= argument < 2**31 else 2**32) + is_odd


class _DirectLaunch:
    """A statement that calls a variant's launcher itself, with tensors as addresses."""

    def __init__(
        self,
        trace: Trace,
        kernel: triton.JITFunction,
        grid: tuple[int, int],
        arguments: tuple[Any, ...],
        constants: tuple[Hashable, ...],
        options: dict[str, int],
    ) -> None:
        self._trace, self._device = trace, driver.active.get_current_device()
        self._stream_of = driver.active.get_current_stream
        pairs = zip(arguments, kernel.params, strict=False)
        lowered = (lower(trace, value, not named.do_not_specialize) for value, named in pairs)
        values, examples = zip(*lowered, strict=True)
        self._values = ", ".join([*values, *map(trace.constant, constants)])
        self._grid = ", ".join(map(trace.expression, grid))
        self._variant = id(kernel), self._device, examples, constants, *options.items()
        self._compile = lambda: kernel.warmup(*examples, *constants, grid=(1,), **options)

    def _fill_tritons_caches(self) -> None:
        """Compile the kernel and its launcher. The caller's thread loads them, and meets any error
        again."""
        gpu = self._device if torch.cuda.is_initialized() else -1
        with contextlib.suppress(Exception), torch.cuda.device(gpu):
            compiled = self._compile()
            driver.active.launcher_cls(compiled.src, compiled.metadata)

    def start_compiling(self) -> None:
        if self._variant not in _compilers:
            (compiler := threading.Thread(target=self._fill_tritons_caches)).start()
            _compilers[self._variant] = compiler

    def __str__(self) -> str:
        (compiler := _compilers[self._variant]).join(_QUIET_SECONDS)
        if compiler.is_alive():
            _log_compiling()
            compiler.join()
        compiled, trace = self._compile(), self._trace
        run = trace.constant(compiled.run)  # This loads it.
        trace.constant(compiled)  # From 3.8 on, Triton unloads a kernel when this is freed.
        stream = trace.compute(f"{trace.constant(self._stream_of)}({self._device})")
        handles = compiled.function, compiled.packed_metadata, None, None, None
        fixed = ", ".join(map(trace.constant, handles))
        return f"{run}({self._grid}, 1, {stream}, {fixed}, {self._values})"


@functools.cache
def _hash_in_order() -> None:
    """Make Triton hash all of our functions, always in one order.

    A function's hash depends on which of those that it calls were hashed before it. If threads or
    modules set the order, a process would not find the kernels that another has left on disk.
    """
    package = __name__.partition(".")[0]
    for name in sorted(name for name in list(sys.modules) if name.startswith(f"{package}.")):
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, triton.JITFunction):
                hash(value)


@functools.cache
def _log_compiling() -> None:
    logging.getLogger("recsys_kernels.compile").warning(
        "Triton is compiling the embedding kernels. That takes a few seconds, and the result is "
        "kept on disk."
    )
