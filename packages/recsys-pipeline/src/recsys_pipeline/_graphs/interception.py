"""Sees every torch call of a forward: as a Python function, and again as operators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from recsys_pipeline._compat import torch_core

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]

# On a CPU these run no operator.
_READING_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Interceptor:
    """The base of the probe, the trial and the capture. By default each call runs as it is.

    Attributes:
        is_paused: While it is set, calls are not seen.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_paused = device, False

    def function(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Make a call of one of torch's Python functions or tensor methods."""
        return function(*args, **kwargs)

    def operator(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Make a call of an operator that is not a host read."""
        return op(*args, **kwargs)

    def host_read(self, read: Function, args: Args, kwargs: Kwargs) -> object:
        """Make a call that brings the values of a tensor on the device to the host."""
        return read(*args, **kwargs)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        # Compiled code would hide what it does, or be compiled again around the modes.
        with torch.compiler.set_stance("force_eager"), self.functions(), self.operators():
            yield

    def functions(self) -> TorchFunctionMode:
        return _Functions(self)

    def operators(self) -> torch_core.TorchDispatchMode:
        return _Operators(self)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        before, self.is_paused = self.is_paused, is_paused
        try:
            yield
        finally:
            self.is_paused = before

    def is_on_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self.device.type

    def is_on_host(self, value: object) -> bool:
        """Return whether `value` is a CPU tensor, and the model's device is not the CPU."""
        return isinstance(value, Tensor) and value.is_cpu and self.device.type != "cpu"

    def reads_on_host(self, op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
        if torch.Tag.data_dependent_output in op.tags:
            return any(map(self.is_on_device, args))
        if op is not torch.ops.aten._to_copy.default or self.device.type == "cpu":
            return False
        return self.is_on_device(args[0]) and kwargs.get("device") == torch.device("cpu")


class _Functions(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        interceptor, kwargs = self._interceptor, kwargs or {}
        if interceptor.is_paused:
            return func(*args, **kwargs)
        if func in _READING_METHODS and args[0].is_cpu and interceptor.is_on_device(args[0]):
            with interceptor.paused():
                return interceptor.host_read(func, args, kwargs)
        return interceptor.function(func, args, kwargs)


class _Operators(torch_core.TorchDispatchMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would never again compile the code that runs under it.

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        interceptor, kwargs = self._interceptor, kwargs or {}
        if interceptor.is_paused:
            return func(*args, **kwargs)
        with interceptor.paused():
            if interceptor.reads_on_host(func, args, kwargs):
                return interceptor.host_read(func, args, kwargs)
            return interceptor.operator(func, args, kwargs)
