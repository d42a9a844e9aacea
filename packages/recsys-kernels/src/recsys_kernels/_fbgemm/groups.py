"""Finds the tables in a TorchRec model."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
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
    replicas: dist.ProcessGroup | None = None  # Under 2D parallelism, the ranks with these shards.
    is_parameter: bool = False  # Whether they are whole on this rank, and autograd trains them.
    optimizers: tuple[Any, ...] = ()  # TorchRec's, which hold views of the module's state.


def find_groups(model: nn.Module) -> Iterator[TableGroup]:
    """This rank's groups. Sharded modules keep their lookups in lists that `modules()` skips."""
    seen: set[int] = set()

    def visit(module: Any, path: str, env: Any) -> Iterator[TableGroup]:
        if id(module) in seen or not isinstance(module, nn.Module):
            return
        seen.add(id(module))
        env = vars(module).get("_env", env)
        place = _NOT_THE_USERS.sub("", path).rstrip(".")
        config: Any = getattr(module, "_config", None)
        if hasattr(config, "embedding_tables"):
            inner = getattr(module, "emb_module", None)
            seen.add(id(inner))
            names = [table.name for table in config.embedding_tables]
            kind = f"TorchRec's {config.compute_kernel.value} kernel"
            is_whole = config.embedding_tables[0].local_metadata is None
            replicas = getattr(env, "replica_pg", None)
            where = kind, place, replicas, is_whole
            yield TableGroup(inner, names, config.feature_names(), *where, _optimizers(module))
            return
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            tables = range(len(module.embedding_specs))
            names = module.table_names or [f"{path}table_{table}" for table in tables]
            yield TableGroup(module, list(names), None, type(module).__name__, place)
            return
        for hidden in vars(module).get("_lookups", ()):
            yield from visit(hidden, path, env)
        for name, child in module._modules.items():
            yield from visit(child, f"{path}{name}.", env)
        for name in ("embedding_bags", "embeddings"):
            unsharded = module._modules.get(name)
            if isinstance(unsharded, nn.ModuleDict) and not hasattr(module, "_lookups"):
                kinds = (nn.EmbeddingBag, nn.Embedding)
                if names := [key for key, table in unsharded.items() if isinstance(table, kinds)]:
                    kind = "plain PyTorch, as it is not sharded"
                    yield TableGroup(None, names, None, kind, is_parameter=True)

    return visit(model, "", None)


def _optimizers(wrapper: Any) -> tuple[Any, ...]:
    if not hasattr(wrapper, "fused_optimizer"):
        return ()
    weights = dict(wrapper.named_parameters_by_table()).values()
    of_tables = [each for one in weights for each in getattr(one, "_in_backward_optimizers", ())]
    return wrapper.fused_optimizer, *of_tables


def find_ranks(module: Any) -> tuple[dist.ProcessGroup | None, torch.device] | None:
    """All ranks that train a sharded model together, and this one's device."""
    own = vars(module)
    if hasattr(own.get("_env"), "process_group"):
        return own["_env"].process_group, torch.device(own.get("device") or own["_device"] or "cpu")
    found = [find_ranks(child) for child in module._modules.values() if child is not None]
    return max(filter(None, found), key=lambda each: each[0].size() if each[0] else 0, default=None)
