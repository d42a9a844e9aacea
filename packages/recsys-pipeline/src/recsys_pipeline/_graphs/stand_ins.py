"""Runs a model's forward on stand-ins for its batch, its lookups and its parameters."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torchrec.distributed.types import Awaitable, LazyGetItemMixin, LazyNoWait

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes
from recsys_pipeline._common.contracts import HeldGradient, held_gradient
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import kjts, nn_modules
from recsys_pipeline._graphs import shapes
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable, raised_at, users_line
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._overlap.prefetch import Call, Ref


def different_calls(where: str | None = None) -> Obstacle:
    what = "forward calls its sharded modules differently from step to step"
    return Obstacle(what, "Call them in one order, on parts of the batch", where)


class WasRead(Exception):
    """Raised when forward uses a `Passenger`."""


class Passenger:
    """Stands in for the part of a batch at `path`. It can be passed on, and any other use raises.

    A use is also added to `reads`, with its line, in case forward catches the error.
    """

    __slots__ = ("path", "reads")

    def __init__(self, path: str, reads: dict[str, str | None]) -> None:
        object.__setattr__(self, "path", path)
        object.__setattr__(self, "reads", reads)

    def _raise(self, *_: object, **__: object) -> NoReturn:
        path = path_of(self)
        object.__getattribute__(self, "reads").setdefault(path, users_line())
        raise WasRead(path)


_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()  # noqa: SIM905
_USES = """getattribute setattr delattr repr str bytes format hash bool lt le eq ne gt ge call len
    getitem setitem delitem iter next reversed contains neg pos abs invert int float complex index
    round trunc floor ceil enter exit fspath copy deepcopy""".split()  # noqa: SIM905
for _use in (*_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Passenger, f"__{_use}__", Passenger._raise)


@contextlib.contextmanager
def refusing(reads: dict[str, str | None]) -> Iterator[None]:
    """Raise `Uncapturable` if a passenger that reports to `reads` is used inside the block."""
    try:
        yield
    finally:
        if reads:
            what, remedy = (
                "forward uses {}, which is not in the graph",
                "Return it, and use it in the loop",
            )
            raise Uncapturable(
                *(Obstacle(what.format(path), remedy, reads[path]) for path in reads)
            )


def path_of(passenger: Passenger) -> str:
    return object.__getattribute__(passenger, "path")


@dataclass
class Awaited:
    """The value of an awaitable that a sharded module returned."""

    value: object
    has_lazy_items: bool


class _LazyItems(LazyGetItemMixin, LazyNoWait):
    """An awaitable like the one that a pooled collection returns, with its result ready."""


def awaited(result: object) -> object:
    """Return a sharded module's result, with an `Awaited` for each awaitable."""

    def replace(node: object) -> object:
        if not isinstance(node, Awaitable):
            return _batch.DESCEND
        return Awaited(node.wait(), has_lazy_items(node))

    return _batch.rebuild(result, replace)


def has_lazy_items(awaitable: Awaitable) -> bool:
    return isinstance(awaitable, LazyGetItemMixin)


def awaitables(result: object) -> list[Awaitable]:
    """Return the awaitables that a sharded module returned."""
    parts = result if type(result) is tuple else (result,)
    return [part for part in parts if isinstance(part, Awaitable)]


def awaiting_once(result: object, around: Callable[[Awaitable, Callable[[], Any]], Any]) -> None:
    """Make the first `wait` of each awaitable in `result` a call of `around(awaitable, wait)`.

    Later ones give the same value.
    """

    def first_wait(node: Awaitable, wait: Callable[[], object]) -> object:
        value = around(node, wait)
        vars(node)["wait"] = lambda: value  # This ends a cycle, which would keep the embeddings.
        return value

    for node in awaitables(result):
        vars(node)["wait"] = functools.partial(first_wait, node, node.wait)


def substitute(
    nodes: Nodes,
    root: str,
    replace: Callable[[str, Any], object],
    passengers: Collection[str] = (),
    reads: dict[str, str | None] | None = None,
) -> Nodes:
    """Copy the tree at `root`, with `replace(path, node)` for each tensor and jagged tensor.

    Return the copy's nodes. Each of `passengers` becomes a `Passenger` that reports to `reads`, or
    without that a `Ref`. Each `Awaited` becomes an awaitable again.
    """
    node = nodes[root]
    copied: Nodes = {}
    if root in passengers:
        node = Ref(root) if reads is None else Passenger(root, reads)
    elif isinstance(node, Tensor) or shapes.is_jagged(node):
        node = replace(root, node)
    elif (kind := _batch.kind_of(node)) not in (Kind.CONSTANT, Kind.OPAQUE):
        children = dict(_batch.children(node, kind))
        for key, path in shapes.inner_paths(root, node, nodes):
            copied |= substitute(nodes, path, replace, passengers, reads)
            children[key] = copied[path]
        node = _batch.with_children(node, kind, list(children.items()))
        if type(node) is Awaited:
            node = (_LazyItems if node.has_lazy_items else LazyNoWait)(node.value)
    return copied | {root: node}


def with_references(output: object, inputs: Nodes) -> object:
    """Return the model's output, with a `Ref` for each input that a replay hands back as it is."""
    paths = {
        id(node): path
        for path, node in inputs.items()
        if type(node) is not Passenger
        and (shapes.is_jagged(node) or _batch.kind_of(node) is Kind.OPAQUE)
    }

    def replace(node: Any) -> object:
        path = path_of(node) if type(node) is Passenger else paths.get(id(node))
        return _batch.DESCEND if path is None else Ref(path)

    return _batch.rebuild(output, replace)


def run_forward(
    parts: ModelParts, nodes: Nodes, calls: Sequence[Call], answer: Callable[[Call], object]
) -> object:
    """Run forward on `nodes["batch"]`, with `answer(call)` as the result of each of `calls`.

    Raises:
        Uncapturable: If it reads sealed ids, or does not make exactly those calls.
    """
    expected = list(calls)

    def intercept(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        call = expected.pop(0) if expected else None
        if call is None or call.module is not module:
            raise Uncapturable(different_calls(users_line()))
        if call.arguments is not None and not call.matches(nodes, args, kwargs):
            raise Uncapturable(different_calls(users_line()))
        return answer(call)

    answers = [
        (module, nn_modules.calling_only(functools.partial(intercept, module)))
        for module in parts.prefetchable
    ]
    with overriding(answers), with_sealed_ids():
        result = parts.forward_without_wrappers(nodes["batch"], may_compile=False)
    if expected:
        raise Uncapturable(different_calls())
    return result


@contextlib.contextmanager
def with_sealed_ids() -> Iterator[None]:
    """Raise `Uncapturable` if sealed ids are read inside the block."""
    try:
        yield
    except kjts.IdsWereRead as error:
        what = "forward reads ids, whose number varies, in a way that cannot be padded"
        remedy = "Move that into an id transform"
        raise Uncapturable(Obstacle(what, remedy, raised_at(error))) from None


@contextlib.contextmanager
def aliased(modules: Sequence[nn.Module]) -> Iterator[dict[Tensor, Tensor]]:
    """Replace each of the modules' trainable tensors by a new leaf over the same memory.

    It yields a map from the real tensors to their aliases. The real ones' gradient accumulators
    belong to the compute stream and carry DDP's hooks, and a capture may touch neither.
    """
    tensors = (tensor for module in modules for tensor in nn_modules.own_tensors(module))
    aliases: dict[Tensor, Tensor] = {
        tensor: nn.Parameter(tensor.detach()) for tensor in tensors if tensor.requires_grad
    }
    # A module may cache its parameters in an attribute, as the recurrent layers do, or in a dict.
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    swapped = [
        (slots, name, tensor)
        for module in modules
        for slots in vars(module).values()
        if isinstance(slots, dict)
        for name, tensor in slots.items()
        if isinstance(tensor, Tensor) and tensor in aliases
    ]
    for slots, name, tensor in swapped:
        slots[name] = aliases[tensor]
    try:
        yield aliases
    finally:
        for slots, name, tensor in swapped:
            slots[name] = tensor
        for live, before in attributes:
            live.update(before)


@contextlib.contextmanager
def restoring(modules: Sequence[nn.Module], device: torch.device) -> Iterator[list[Tensor]]:
    """Yield copies of the modules' buffers in their place, and restore those and the generators."""
    copies: list[Tensor] = []
    with contextlib.ExitStack() as scope:
        scope.enter_context(torch.random.fork_rng([device] * (device.type != "cpu")))
        scope.callback(torch.clear_autocast_cache)
        for module in modules:
            if (held := held_gradient(module)) is not None:
                scope.enter_context(_dropping_gradients(held))  # Its tables are too large to copy.
                continue
            _, buffers = nn_modules.tensor_slots(module)
            scope.callback(buffers.update, dict(buffers))
            own = {
                name: each.detach().clone() for name, each in buffers.items() if each is not None
            }
            buffers.update(own)
            copies += own.values()
        yield copies


@contextlib.contextmanager
def _dropping_gradients(held: HeldGradient) -> Iterator[None]:
    """Keep the block's backward passes from training a bare table-batched embedding module."""
    held.before_pass()
    held.claims += 1
    try:
        with held.recording():
            yield
    finally:
        held.claims -= 1


@contextlib.contextmanager
def as_in_backward(device: torch.device) -> Iterator[None]:
    """Turn off autocast and autograd's worker threads, as the pipeline's eager backward does."""
    with (
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
