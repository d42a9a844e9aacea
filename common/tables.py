"""Finds the table-batched embedding modules (TBEs) of a model, wherever TorchRec keeps them.

A sharded module has a lookup for each sharding type. A lookup has a wrapper for each group of
tables, and a wrapper holds one TBE. This file imports neither TorchRec nor FBGEMM, which a model
with only recsys-kernels' own module does not need.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .contracts import held_gradient


class Node(NamedTuple):
    """A module, and where `walk` found it."""

    module: nn.Module
    path: str  # As in `named_modules`. A hidden lookup has the path of its sharded module.
    parent: "Node | None"

    def ancestors(self) -> Iterator["Node"]:
        """Its parent, and so on up to the root."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


class TableGroup(NamedTuple):
    """The tables that one TBE looks up. TorchRec's objects are `Any`, since it ships no types."""

    tbe: Any  # None for a compute kernel that has no such module.
    path: str  # Of the sharded module, or of a TBE that the model holds itself.
    wrapper: Any = None  # TorchRec's `BaseEmbedding`. This and the rest are None for a bare TBE.
    lookup: Any = None
    env: Any = None  # The nearest `ShardingEnv`.

    @property
    def table_names(self) -> list[str]:
        """Column-wise shards of one table repeat its name. A bare TBE's tables may have none."""
        if self.wrapper is None:
            return list(getattr(self.tbe, "table_names", None) or ())
        return [table.name for table in self.wrapper.config.embedding_tables]

    @property
    def is_data_parallel(self) -> bool:
        """Whether every rank holds these tables in full, as ordinary parameters."""
        if self.wrapper is None:
            return False
        return self.wrapper.config.embedding_tables[0].local_metadata is None

    @property
    def replica_group(self) -> dist.ProcessGroup | None:
        """Under 2D parallelism, the ranks that hold the same shards."""
        return getattr(self.env, "replica_pg", None)


def walk(model: nn.Module, remove_duplicate: bool = True) -> Iterator[Node]:
    """Yield each module of `model`, parents first: once, or if not `remove_duplicate` once a path.

    Unlike `named_modules`, it enters sharded modules and the lookups that they keep in plain lists.
    """
    seen: set[int] = set()

    def visit(module: nn.Module | None, path: str, parent: Node | None) -> Iterator[Node]:
        if not isinstance(module, nn.Module) or id(module) in seen:
            return
        if remove_duplicate:
            seen.add(id(module))
        yield (node := Node(module, path, parent))
        for lookup in lookups_of(module):
            yield from visit(lookup, path, node)
        for name, child in module._modules.items():
            yield from visit(child, f"{path}.{name}" if path else name, node)

    return visit(model, "", None)


def find_table_groups(model: nn.Module) -> list[TableGroup]:
    """This rank's groups of tables: those of sharded modules, and bare TBEs."""
    groups: list[TableGroup] = []
    wrapped: set[int] = set()
    for node in walk(model):
        if wrappers := wrappers_of(node.module):
            above = list(node.ancestors())
            sharded = next((each for each in above if _is_sharded(each.module)), node)
            envs = (vars(each.module).get("_env") for each in above)
            env = next((each for each in envs if each is not None), None)
            for wrapper in wrappers:
                tbe = tbe_of(wrapper)
                wrapped.add(id(tbe))
                groups.append(TableGroup(tbe, sharded.path, wrapper, node.module, env))
        elif hasattr(type(node.module), "split_optimizer_states"):
            groups.append(TableGroup(node.module, node.path))
    return [each for each in groups if each.wrapper is not None or id(each.tbe) not in wrapped]


def add_squared_norms(
    total: Tensor, groups: Iterable[TableGroup], ranks: dist.ProcessGroup | None, *, of_mean: bool
) -> Tensor:
    """Add the squared 2-norms of the groups' held gradients to `total`, and sum it over `ranks`.

    Collective. `total` is a float32 scalar, which is changed in place and returned. With `of_mean`,
    the norm is that of the 2D replicas' mean gradient, which costs replicas that average their
    weights an exchange of gradients. Without it, only the result's finiteness has a meaning.
    """
    for group in groups:
        if (held := held_gradient(group.tbe)) is not None:
            total += held.squared_norm(group.replica_group if of_mean else None).to(total.device)
    if ranks is not None and ranks.size() > 1:
        dist.all_reduce(total, group=ranks)
    return total


def without_ddp(lookup: nn.Module) -> nn.Module:
    """The lookup itself. That of data-parallel tables is inside a `DistributedDataParallel`."""
    return lookup.module if isinstance(lookup, DistributedDataParallel) else lookup


def lookups_of(module: nn.Module) -> Sequence[nn.Module]:
    """A sharded module's lookups, one for each sharding type. Any other module has none."""
    return vars(module).get("_lookups", ())


def tbe_of(wrapper: nn.Module) -> nn.Module | None:
    """A wrapper's TBE, or None for a compute kernel that has no such module."""
    tbe = wrapper._modules.get("_emb_module")  # Much quicker than the property, at every step.
    return getattr(wrapper, "emb_module", None) if tbe is None else tbe


def wrappers_of(lookup: nn.Module) -> Collection[Any]:
    """A lookup's wrappers, in the order of its features. Any other module has none."""
    # This runs several times a step, and `nn.Module.__getattr__` is slow.
    children = lookup._modules  # A scripted module's has no `get`.
    wrappers = children["_emb_modules"] if "_emb_modules" in children else None  # noqa: SIM401
    return () if wrappers is None else wrappers._modules.values()


def _is_sharded(module: nn.Module) -> bool:
    return "_lookups" in vars(module)  # Every `ShardedEmbeddingModule` has the list.
