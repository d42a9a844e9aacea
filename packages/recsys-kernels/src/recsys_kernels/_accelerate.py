"""Switches the tables of a sharded TorchRec model to our kernels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from recsys_kernels._common.contracts import host_rows
from recsys_kernels._common.tables import TableGroup, find_table_groups, walk
from recsys_kernels._options import UnsupportedOption
from recsys_kernels._options.dynamic_ids import DynamicIds

_logger = logging.getLogger("recsys_kernels")
_NOT_SHARDED = "it runs on plain PyTorch, as it is not sharded, not on one of FBGEMM's modules"


@dataclass(frozen=True)
class Report:
    """What `accelerate` did with each table that has a shard on this rank.

    Attributes:
        switched: The names of the tables that now use our kernels.
        skipped: For each other table, by name, why it was left as it was.
    """

    switched: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        total = len(self.switched) + len(self.skipped)
        lines = [f"{len(self.switched)} of {total} tables on this rank use recsys-kernels"]
        return "\n".join(lines + [f"  {name!r}: {why}" for name, why in self.skipped.items()])


def accelerate(model: nn.Module, *, dynamic_ids: Mapping[str, DynamicIds] | None = None) -> Report:
    """Switch the tables of an already sharded model to our kernels, in place.

    It is not collective, and copies no table, not even one in host memory. State dicts, the fused
    optimizer and learning-rate schedules work as before. A table that needs an option that our
    kernels lack stays on FBGEMM. A second call changes nothing.

    Data-parallel tables, and others with the dense compute kernel, stay ordinary parameters:
    backward gives them a gradient, and the dense optimizer applies it.

    Afterwards, under any sharding plan, and for the tables that stay on FBGEMM too:

    - Bags pool as in the unsharded model.
    - Padding (id -1) and out-of-range ids read and train no row.

    `requires_grad_(False)` on the weight of a switched table freezes that table.

    Args:
        model: A `DistributedModelParallel`, `DMPCollection` or `ModelParallel2D`, or any module
            that contains FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`.
        dynamic_ids: The tables of TorchRec's collections that are to take any int64 id, by name,
            each with its `DynamicIds`. Every rank must pass the same. In a model that is not
            sharded, such a table serves the ids that a checkpoint brings, and does not train.

    Returns:
        A report that names the switched tables, and says why each other table was skipped.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If one of `dynamic_ids` is unknown, data-parallel, or has to stay on FBGEMM.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    # These import FBGEMM and TorchRec, which the rest of the package does not need.
    from recsys_kernels._common.sharded.prepare import prepare
    from recsys_kernels._fbgemm.dynamic import find_requests, make_dynamic
    from recsys_kernels._fbgemm.switch import is_fbgemm_tbe, switch
    from recsys_kernels._fbgemm.torchrec_views import watch_torchrec_views

    requests = [] if dynamic_ids is None else find_requests(model, dynamic_ids)
    switched: dict[str, None] = {}  # An ordered set: column-wise shards repeat their table's name.
    skipped: dict[str, str] = {}
    with_host_tables: list[TableGroup] = []
    for group in find_table_groups(model):
        if group.wrapper is None and not is_fbgemm_tbe(group.tbe):
            continue  # Such as our own `TableBatchedEmbeddingBags`.
        names = table_names(group)
        try:
            switch(group, names)
        except UnsupportedOption as reason:
            skipped.update(dict.fromkeys(names, str(reason)))
        else:
            switched.update(dict.fromkeys(names))
            if host_rows(group.tbe) is not None:
                with_host_tables.append(group)
    prepare(model, _warn_not_frozen)
    if with_host_tables:
        watch_torchrec_views(model, with_host_tables)
    make_dynamic(requests, skipped)
    skipped.update(dict.fromkeys(_unsharded_tables(model), _NOT_SHARDED))
    return Report(tuple(switched), skipped)


def table_names(group: TableGroup) -> list[str]:
    """Return the names of a group's tables. Unnamed tables of a bare TBE go by path and number."""
    if names := group.table_names:
        return names
    prefix = f"{group.path}." if group.path else ""
    return [f"{prefix}table_{number}" for number in range(len(group.tbe.embedding_specs))]


def _unsharded_tables(model: nn.Module) -> list[str]:
    """Return the names of the tables in TorchRec's collections that have not been sharded."""
    names = []
    for node in walk(model):
        if hasattr(node.module, "_lookups"):  # It is sharded.
            continue
        for attribute, tables in node.module._modules.items():
            if attribute in ("embedding_bags", "embeddings") and isinstance(tables, nn.ModuleDict):
                kinds = nn.EmbeddingBag, nn.Embedding
                names += [name for name, table in tables.items() if isinstance(table, kinds)]
    return names


def _warn_not_frozen(_tbe: nn.Module, table: str) -> None:
    _logger.warning(
        "Table %r is not frozen and goes on training, because accelerate left it on FBGEMM. "
        "The report's `skipped` says why.",
        table,
    )
