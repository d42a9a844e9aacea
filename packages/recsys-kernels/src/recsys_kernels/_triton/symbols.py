"""Stand-ins for sizes and tensors, which write down what a function does with them.

What they write is a script: first *checks*, which compute sizes and give up unless the function
would take the same branches again, and then *effects*, which allocate and launch. A stand-in has
no method that would give away a value without a check, so a script is right whenever it runs.
"""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

UNFIT = object()  # What a script returns if a check fails.


def same_kind(example: tuple[Any, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    """Return `parts` as a tuple, which is named if `example` is."""
    return tuple(parts) if type(example) is tuple else type(example)(*parts)


class Trace:
    """The script of one call, while it is being written."""

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {"UNFIT": UNFIT}
        self._checks: dict[str, None] = {}  # In order, and each once.
        self._computed: dict[str, str] = {}
        self._serial = itertools.count()
        self._allocated: list[str] = []
        self.effects: list[Any] = []  # Each becomes a statement through `str`.

    def name(self) -> str:
        return f"v{next(self._serial)}"

    def constant(self, value: object) -> str:
        """Return an expression for `value`, which the script keeps alive."""
        if value is None or type(value) in (int, bool):
            return f"({value})"
        self._scope[name := f"k{id(value)}"] = value
        return name

    def compute(self, expression: str) -> str:
        """Return the name of a value that the checks compute."""
        if expression not in self._computed:
            self._computed[expression] = name = self.name()
            self._checks[f"{name} = {expression}"] = None
        return self._computed[expression]

    def check(self, condition: str, outcome: bool = True) -> bool:
        """Make the script give up unless `condition` has this `outcome` again, and return that."""
        self._checks[f"if {'not ' * outcome}({condition}): return UNFIT"] = None
        return outcome

    def stand_in(self, name: str, value: Any) -> Any:
        """Return an argument with stand-ins for its ints and tensors. All else is constant."""
        kind: Any = type(value)
        if not (kind is int or isinstance(value, Tensor | tuple)):
            self.check(f"{name} is {self.constant(value)}")
            return value
        self.check(f"type({name}) is {self.constant(kind)}")
        if kind is int:
            return Number(self, name, value)
        if isinstance(value, Tensor):
            self.check(f"{name}.dtype is {self.constant(value.dtype)}")
            return GivenBuffer(self, name, value)
        if kind is tuple:
            self.check(f"len({name}) == {len(value)}")
        names = [self.name() for _ in value]
        self._checks[f"[{', '.join(names)}] = {name}"] = None
        return same_kind(value, map(self.stand_in, names, value))

    def expression(self, value: Any) -> str:
        """Return the inverse of `stand_in`."""
        if isinstance(value, tuple):
            parts = "".join(f"{self.expression(part)}, " for part in value)
            return f"{'' if type(value) is tuple else self.constant(type(value))}({parts})"
        return value.name if isinstance(value, Number | Buffer) else self.constant(value)

    def allocate(self, expression: str) -> str:
        """Return the name of a new tensor, which the script frees after its last use."""
        self._allocated.append(name := self.name())
        self.effects.append(f"{name} = {expression}; {name}p = {name}.data_ptr()")
        return name

    def script(self, parameters: list[str], result: object) -> Callable[..., Any]:
        effects = [*map(str, self.effects), f"return {self.expression(result)}"]
        for name in self._allocated:
            last = max(at for at, line in enumerate(effects) if re.search(rf"\b{name}p?\b", line))
            effects[last] += f"; del {name}"
        body = "".join(f"\n {line}" for line in (*self._checks, *effects))
        exec(f"def script({', '.join(parameters)}):{body}", scope := dict(self._scope))
        return scope.pop("script")


def _arithmetic(template: str, apply: Callable[[int, int], int]) -> Callable[..., Any]:
    def method(self: "Number", other: "Number | int") -> "Number":
        if not isinstance(other, Number | int):
            return NotImplemented
        text = template.format(self.name, self.trace.expression(other))
        return Number(self.trace, self.trace.compute(text), apply(self.example, _example_of(other)))

    return method


def _comparison(sign: str, apply: Callable[[int, int], bool]) -> Callable[..., Any]:
    def method(self: "Number", other: "Number | int") -> bool:
        condition = f"{self.name} {sign} {self.trace.expression(other)}"
        return self.trace.check(condition, apply(self.example, _example_of(other)))

    return method


class Number:
    """Stands for an int. `example` is its value in the traced call."""

    def __init__(self, trace: Trace, name: str, example: int) -> None:
        self.trace, self.name, self.example = trace, name, example

    __add__ = __radd__ = _arithmetic("{} + {}", operator.add)
    __mul__ = __rmul__ = _arithmetic("{} * {}", operator.mul)
    __sub__ = _arithmetic("{} - {}", operator.sub)
    __floordiv__ = _arithmetic("{} // {}", operator.floordiv)
    __rfloordiv__ = _arithmetic("{1} // {0}", lambda a, b: b // a)
    __mod__ = _arithmetic("{} % {}", operator.mod)
    __lshift__ = _arithmetic("{} << {}", operator.lshift)
    __eq__ = _comparison("==", operator.eq)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> "Number":
        return self * -1

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> int:
        self.trace.check(f"{self.name}.bit_length() == {self.example.bit_length()}")
        return self.example.bit_length()


def _example_of(number: Number | int) -> int:
    return number.example if isinstance(number, Number) else number


class Buffer:
    """Stands for a tensor that the script allocates."""

    def __init__(
        self, trace: Trace, name: str, dtype: torch.dtype, device: torch.device, size: Any
    ) -> None:
        self.trace, self.name = trace, name
        self.dtype, self.device, self._size = dtype, device, size

    def address(self) -> str:
        return f"{self.name}p"

    def is_aligned(self) -> bool:
        """Return whether the address is a multiple of 16."""
        return True

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._size if isinstance(self._size, tuple) else (self._size,)

    def numel(self) -> Any:
        return math.prod(self.shape[1:], start=self.shape[0])

    def new_empty(self, size: Any, dtype: torch.dtype | None = None) -> "Buffer":
        trace, dtype = self.trace, dtype or self.dtype
        like = torch.empty(0, dtype=dtype, device=self.device)
        name = trace.allocate(f"{trace.constant(like.new_empty)}({trace.expression(size)})")
        return Buffer(trace, name, dtype, self.device, size)


class GivenBuffer(Buffer):
    """Stands for a tensor that the script is given."""

    def __init__(self, trace: Trace, name: str, example: Tensor) -> None:
        super().__init__(trace, name, example.dtype, example.device, None)
        self._example = example

    def address(self) -> str:
        return self.trace.compute(f"{self.name}.data_ptr()")

    def is_aligned(self) -> bool:
        return self.trace.check(f"{self.address()} & 15 == 0", self._example.data_ptr() % 16 == 0)

    @property
    def shape(self) -> tuple[Any, ...]:
        name = self.trace.compute(f"tuple({self.name}.shape)")
        return self.trace.stand_in(name, tuple(self._example.shape))

    def numel(self) -> Number:
        return Number(self.trace, self.trace.compute(f"{self.name}.numel()"), self._example.numel())

    def stride(self, dim: int) -> Number:
        name = self.trace.compute(f"{self.name}.stride({dim})")
        return Number(self.trace, name, self._example.stride(dim))
