"""Works out before a step the values that its forward will read on the host.

The probe keeps a formula for each tensor that depends only on the batch. If forward reads such a
tensor, as in `int(lengths.max())`, the formula is evaluated for each later batch, and its value
chooses the graph. So a graph is replayed only for a batch that gives the values of its capture.
"""

import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from recsys_pipeline._batch import Nodes
from recsys_pipeline._compat import torch_core
from recsys_pipeline._graphs.interception import Args, Function, Kwargs

T = TypeVar("T")

# Limits on the host's time for a read.
MAX_VALUES, _MAX_OPERATORS = 1024, 64
_MAX_BRANCHES = 1024


class Formula:
    """A call whose arguments are constants, other formulas, or `INPUTS`, which is a step's nodes.

    Attributes:
        size: How many calls it takes.
        is_constant: Whether it does not depend on the step's inputs.
    """

    def __init__(self, function: Function, args: Args = (), kwargs: Kwargs | None = None) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs or {}
        parts = [each for each in _leaves((args, kwargs)) if isinstance(each, Formula)]
        self.size: int = 1 + sum(part.size for part in parts)
        self.is_constant: bool = all(part.is_constant for part in parts)

    def evaluate(self, known: dict["Formula", Any]) -> Any:
        """Return the value. `known` starts with that of `INPUTS`, and gains the others."""
        if self not in known:
            kwargs = {name: _resolve(value, known) for name, value in self._kwargs.items()}
            known[self] = self._function(*_resolve(self._args, known), **kwargs)
        return known[self]


def _resolve(argument: Any, known: dict[Formula, Any]) -> Any:
    if type(argument) in (list, tuple):
        return [_resolve(each, known) for each in argument]
    return argument.evaluate(known) if type(argument) is Formula else argument


def _leaves(tree: Any) -> Iterator[object]:
    if type(tree) in (list, tuple, dict):
        for child in tree.values() if type(tree) is dict else tree:
            yield from _leaves(child)
    else:
        yield tree


INPUTS = Formula(dict)
INPUTS.is_constant = False


class Tape:
    """The formulas of the tensors that depend only on a step's inputs and on constants."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By storage, and then by view. The tensors are kept, so that no storage's key is reused.
        self._formulas: dict[int, dict[Hashable, tuple[Formula, Tensor]]] = {}
        self._distinct: dict[Hashable, Formula] = {}

    def bind(self, tensor: Tensor, formula: Formula) -> None:
        if _is_dense(tensor) and formula.size <= _MAX_OPERATORS:
            views = self._formulas.setdefault(torch_core.storage_key(tensor), {})
            views[_view_key(tensor)] = formula, tensor

    def bind_constant(self, tensor: Tensor) -> None:
        self.bind(tensor, Formula(torch.clone, (tensor.detach().clone(),)))

    def forget(self, tensor: object) -> None:
        """Drop the formulas of all the views of a tensor, since something may write to it."""
        if isinstance(tensor, Tensor) and _is_dense(tensor):
            self._formulas.pop(torch_core.storage_key(tensor), None)

    def formula(self, function: Function, args: Args, kwargs: Kwargs) -> Formula | None:
        """Return the formula of a call, or None if an argument depends on anything else."""
        try:
            args, kwargs = self._abstract(args), self._abstract(kwargs)
        except KeyError:
            return None
        key = function, repr((args, kwargs))  # A formula's `repr` has its address.
        return self._distinct.setdefault(key, Formula(function, args, kwargs))

    def record(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Call `op`, and keep the formulas of its results."""
        if op is torch.ops.aten.lift_fresh.default:
            self.bind_constant(result := op(*args))
            return result
        written = torch_core.written_arguments(op)
        is_repeatable = not (
            torch.Tag.nondeterministic_seeded in op.tags
            or "empty" in op.__name__
            or op.namespace not in ("aten", "fbgemm")
            or any(position for position, _ in written)
        )
        formula = None
        if is_repeatable:
            function: Function = _on_copy if written else op
            formula = self.formula(function, (op, *args) if written else args, kwargs)
        result = op(*args, **kwargs)
        for position, name in written:
            for tensor in _leaves(args[position] if position < len(args) else kwargs.get(name)):
                self.forget(tensor)
        if formula is not None and isinstance(result, Tensor):
            self.bind(result, formula)
        elif formula is not None and type(result) in (list, tuple):
            for index, part in enumerate(result):
                if isinstance(part, Tensor):
                    key = formula, index
                    self.bind(part, self._distinct.setdefault(key, Formula(operator.getitem, key)))
        return result

    def _abstract(self, tree: Any) -> Any:
        if type(tree) in (list, tuple):
            return type(tree)(map(self._abstract, tree))
        if type(tree) is dict:
            return {name: self._abstract(value) for name, value in tree.items()}
        if not isinstance(tree, Tensor):
            return tree
        if not _is_dense(tree):
            raise KeyError
        views = self._formulas.get(torch_core.storage_key(tree), {})
        is_on_host = tree.is_cpu and self._device.type != "cpu"
        if is_on_host and _view_key(tree) not in views and tree.numel() <= MAX_VALUES:
            # It is a constant: the batch's are part of its shape, and the model's are watched.
            return Formula(torch.clone, (tree.detach().clone(),))
        return views[_view_key(tree)][0]


def _on_copy(op: OpOverload, first: Tensor, *args: object, **kwargs: object) -> object:
    return op(first.clone(), *args, **kwargs)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _view_key(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def value_key(value: Any) -> str:
    """Return a key for a read's result, under which NaN equals NaN."""
    return repr(value.tolist() if hasattr(value, "tolist") else value)


class Read(NamedTuple):
    """A host read that depends on the batch: its formula, the user's line, and one value's key."""

    formula: Formula
    where: str | None
    key: str


class Branch(Generic[T]):
    """The ways through a forward that are left after some reads. Each next value leads to another.

    A formula is evaluated only if the earlier reads had the values with which it was recorded.

    Attributes:
        value: What is known about this way through forward, if it has no further read.
        visits: How many batches have ended here.
        where: The line of the last read.
    """

    def __init__(self, where: str | None = None) -> None:
        self.value: T | None = None
        self.visits, self.where = 0, where
        self._read: Read | None = None
        self._next: dict[str, Branch[T]] = {}

    @property
    def has_reads(self) -> bool:
        return self._read is not None

    def follow(self, nodes: Nodes) -> "Branch[T]":
        """Return the branch at which a step with these inputs ends, or leaves the known ways."""
        branch, known = self, {INPUTS: nodes}
        while branch._read is not None:
            branch = branch._child(value_key(branch._read.formula.evaluate(known)))
        return branch

    def add(self, reads: Sequence[Read], value: T) -> None:
        """Store `value` for the steps in which forward makes these reads."""
        branch = self
        for read in reads:
            branch._read, branch.value = read, None
            branch = branch._child(read.key)
        branch._read, branch._next, branch.value = None, {}, value

    def _child(self, key: str) -> "Branch[T]":
        assert self._read is not None
        if key not in self._next:
            if len(self._next) >= _MAX_BRANCHES:  # Keep the half that has been visited most.
                by_use = sorted(self._next.items(), key=lambda item: -item[1].visits)
                self._next = dict(by_use[: _MAX_BRANCHES // 2])
            self._next[key] = Branch(self._read.where)
        self._next[key].visits += self._next[key].has_reads
        return self._next[key]
