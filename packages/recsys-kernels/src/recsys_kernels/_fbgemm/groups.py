"""Finds the tables in a TorchRec model."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

# The parts of a path that wrappers add, and those that depend on the plan.
_NOT_THE_USERS = re.compile(
    r"_dmp_wrapped_module\.(module\.)?|_orig_mod\.|(_lookup\.)?_emb_modules\..*"
)


class TableGroup(NamedTuple):
    """Tables that one kernel looks up. `module` is None where TorchRec uses no FBGEMM module."""

    module: Any
    tables: list[str]
    features: list[str] | None
    kind: str
    place: str = ""  # The path of their collection or module in the model.


def find_groups(model: nn.Module) -> Iterator[TableGroup]:
    """This rank's groups. Sharded modules keep their lookups in lists that `modules()` skips."""
    seen: set[int] = set()

    def visit(module: Any, path: str) -> Iterator[TableGroup]:
        if id(module) in seen or not isinstance(module, nn.Module):
            return
        seen.add(id(module))
        place = _NOT_THE_USERS.sub("", path).rstrip(".")
        config: Any = getattr(module, "_config", None)
        if hasattr(config, "embedding_tables"):
            inner = getattr(module, "emb_module", None)
            seen.add(id(inner))
            names = [table.name for table in config.embedding_tables]
            kind = f"TorchRec's {config.compute_kernel.value} kernel"
            yield TableGroup(inner, names, config.feature_names(), kind, place)
            return
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            tables = range(len(module.embedding_specs))
            names = module.table_names or [f"{path}table_{table}" for table in tables]
            yield TableGroup(module, list(names), None, type(module).__name__, place)
            return
        for hidden in vars(module).get("_lookups", ()):
            yield from visit(hidden, path)
        for name, child in module._modules.items():
            yield from visit(child, f"{path}{name}.")
        for name in ("embedding_bags", "embeddings"):
            unsharded = module._modules.get(name)
            if isinstance(unsharded, nn.ModuleDict) and not hasattr(module, "_lookups"):
                kinds = (nn.EmbeddingBag, nn.Embedding)
                if names := [key for key, table in unsharded.items() if isinstance(table, kinds)]:
                    yield TableGroup(None, names, None, "plain PyTorch, as it is not sharded")

    return visit(model, "")
