"""A call of a sharded module or id transform, and where in a batch its arguments are."""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind


@dataclass(frozen=True)
class Ref:
    """Stands for the node of a step's inputs at `path`."""

    path: str


@dataclass(eq=False)
class Call:
    """The n-th call of one module in a step. With `arguments` it runs ahead; else `why_not`."""

    name: str
    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    why_not: str | None = None
    misses: int = 0
    exchanges: list[Any] = field(default_factory=list)

    @functools.cached_property
    def signature(self) -> str:
        """The same for this call in every pass. Ask only while it has `arguments`."""
        return f"{self.name}{self.arguments!r}"

    @functools.cached_property
    def is_lookup(self) -> bool:
        return isinstance(self.module, ShardedModule)

    @functools.cached_property
    def paths(self) -> list[str]:
        """Ask only while it has `arguments`."""
        return [node.path for node in _flat(self.arguments) if isinstance(node, Ref)]

    def resolve(self, nodes: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, taken from a step's inputs."""

        def replace(node: Any) -> Any:
            return self.find(nodes, node.path) if isinstance(node, Ref) else _batch.DESCEND

        return _batch.rebuild(self.arguments, replace)

    def find(self, nodes: dict[str, Any], path: str) -> Any:
        if path not in nodes:
            raise RuntimeError(
                f"{self.name} was given {path}, which is now missing: an id transform must return"
                " the same structure for every batch"
            )
        return nodes[path]

    def matches(self, nodes: dict[str, Any], args: Any, kwargs: Any) -> bool:
        """Whether these are the very objects that `resolve` finds."""
        expected, given = _flat(self.resolve(nodes)), _flat((args, kwargs))
        return len(expected) == len(given) and all(map(_batch.same, expected, given))


def _flat(node: Any) -> list[Any]:
    """The keys, lengths and leaves of plain containers, which DDP rebuilds around a batch."""
    kind = _batch.kind_of(node)
    if kind is Kind.DICT:
        return [len(node), *(leaf for item in node.items() for leaf in _flat(item))]
    if kind is Kind.SEQUENCE:
        return [len(node), *(leaf for child in node for leaf in _flat(child))]
    return [node]
