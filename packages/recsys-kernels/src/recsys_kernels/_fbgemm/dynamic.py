"""Makes some tables of a TorchRec model dynamic."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from recsys_kernels._common.tables import TableGroup, find_table_groups, walk
from recsys_kernels._dynamic import unsharded
from recsys_kernels._dynamic.replicas import Replicas
from recsys_kernels._dynamic.table import DynamicTable
from recsys_kernels._fbgemm.dropped_outputs import BreakCycles
from recsys_kernels._fbgemm.raw_routing import route_by_hash
from recsys_kernels._id_layout import Shard
from recsys_kernels._lookup.module import LookupModule
from recsys_kernels._options.dynamic_ids import DynamicIds, check_dynamic_ids

_SHARDED = ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
_MANAGED = BaseShardedManagedCollisionEmbeddingCollection, BaseManagedCollisionEmbeddingCollection


class Request(NamedTuple):
    """The tables of one collection that are to become dynamic."""

    collection: Any
    modules: nn.ModuleDict  # Each table's module, by name.
    options: dict[str, DynamicIds]


def find_requests(model: nn.Module, dynamic_ids: Mapping[str, DynamicIds]) -> list[Request]:
    """Return what `dynamic_ids` asks for that is not done yet, or raise if it cannot be done."""
    found = list(_collections(model))
    check_dynamic_ids(dynamic_ids, [name for _, modules, _ in found for name in modules])
    requests = []
    for collection, modules, is_managed in found:
        wanted = {name: dynamic_ids[name] for name in modules if name in dynamic_ids}
        present = {
            n: m.dynamic_ids.options for n, m in modules.items() if hasattr(m, "dynamic_ids")
        }
        if all(present.get(name) == options for name, options in wanted.items()):
            continue
        if present:
            raise ValueError(
                f"{list(present)} are dynamic already; name all of a collection's dynamic tables "
                "in one call of accelerate"
            )
        for name in wanted:
            _refuse(name, "it has managed collisions" if is_managed else _problem(collection, name))
        requests.append(Request(collection, modules, wanted))
    return requests


def _refuse(name: str, problem: str | None) -> None:
    if problem is not None:
        raise ValueError(f"the table {name!r} cannot be dynamic: {problem}")


def _collections(model: nn.Module) -> Iterator[tuple[nn.Module, Any, bool]]:
    for node in walk(model):
        if isinstance(node.module, (*_SHARDED, EmbeddingBagCollection, EmbeddingCollection)):
            children = node.module._modules
            is_managed = node.parent is not None and isinstance(node.parent.module, _MANAGED)
            tables = children.get("embedding_bags", children.get("embeddings", {}))
            yield node.module, tables, is_managed


def _problem(collection: Any, name: str) -> str | None:
    if not isinstance(collection, _SHARDED):
        is_meta = next(collection.parameters()).is_meta
        return "it is on the meta device; shard the model first" if is_meta else None
    plan = collection.module_sharding_plan[name]
    if plan.sharding_type == "data_parallel" or not plan.compute_kernel.startswith("fused"):
        return (
            f"its plan is {plan.sharding_type} on the {plan.compute_kernel} kernel; give the "
            "planner ParameterConstraints(compute_kernels=['fused']) for it"
        )
    return None


def make_dynamic(requests: list[Request], skipped: Mapping[str, str]) -> None:
    """Carry out `requests` on a model whose tables have been switched, except those `skipped`."""
    for collection, _, options in requests:
        if isinstance(collection, _SHARDED):
            for name in options:
                _refuse(name, skipped.get(name))
    replicas: dict[dist.ProcessGroup, Replicas] = {}
    for collection, modules, options in requests:
        if not isinstance(collection, _SHARDED):
            for name in options:
                unsharded.serve(modules[name], name, options[name])  # type: ignore[arg-type]
            continue
        tables = {name: _whole_table(collection, name, options[name]) for name in options}
        for name, table in tables.items():
            modules[name].dynamic_ids = table
        for group in find_table_groups(collection):
            if tables.keys() & group.table_names:
                _attach(group, tables, replicas)
        _keep_ids_whole(collection, tables)
        for output_dist in collection._output_dists:
            output_dist.register_forward_hook(BreakCycles())


def _whole_table(collection: Any, name: str, options: DynamicIds) -> DynamicTable:
    shards = collection.module_sharding_plan[name].sharding_spec.shards
    sizes = [shard.shard_sizes[0] for shard in shards if shard.shard_offsets[1] == 0]
    columns = {shard.shard_offsets[1] for shard in shards}
    return DynamicTable(name, options, sizes, columns, collection._device)


def _attach(
    group: TableGroup, tables: dict[str, DynamicTable], replicas: dict[dist.ProcessGroup, Replicas]
) -> None:
    tbe: LookupModule = group.tbe
    configs, shards = group.wrapper.config.embedding_tables, {}
    for number, config in enumerate(configs):
        if table := tables.get(config.name):
            own_range = config.get_weight_init_min(), config.get_weight_init_max()
            column = config.local_metadata.shard_offsets[1]
            shards[number] = Shard(table.options, table.name, own_range, column)
    maps = tbe._make_dynamic(shards)
    for number, shard in shards.items():
        tables[shard.name].add_shard(maps, number, configs[number].local_metadata.shard_offsets[0])
    if (ranks := group.replica_group) is not None and ranks.size() > 1:
        maps.replicas = replicas.setdefault(ranks, Replicas(ranks))


def _keep_ids_whole(collection: Any, tables: dict[str, DynamicTable]) -> None:
    """Change the collection's input dist wherever it would take an id for a row's number."""
    collection.has_raw_ids = True  # See `contracts.RawIdSender`.
    if isinstance(collection, ShardedEmbeddingCollection):
        collection._use_index_dedup = False
        shardings = list(collection._sharding_type_to_sharding.values())
    else:
        shardings = collection._embedding_shardings
    senders = collection._input_dists or [None] * len(shardings)
    for sharding, sender, lookup in zip(shardings, senders, collection._lookups, strict=True):
        route_by_hash(sharding, sender, lookup, tables)
