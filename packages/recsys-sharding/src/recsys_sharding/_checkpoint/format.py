"""What a checkpoint holds. docs/checkpoints.md describes each key.

The format's number rises only when an older release would misread a key that it knows. It passes
over new keys, so each of those must also have a meaning when it is absent.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import unflatten_state_dict
from recsys_sharding._adapters.tbe import ShardedTBE, find_sharded_tbes
from recsys_sharding._checkpoint.names import plain
from recsys_sharding._common.contracts import CountsSteps

FORMAT = 1
HEADER = "recsys_sharding"


def table_keys(kernel: ShardedTBE) -> list[str]:
    return [f"{plain(kernel.path)}/{name}" for name in kernel.table_names]


def fused_kernels(model: Any) -> list[ShardedTBE]:
    return [kernel for kernel in find_sharded_tbes(model) if kernel.is_fused]


def fused_tables(model: Any) -> Iterator[tuple[str, ShardedTBE]]:
    return ((table, kernel) for kernel in fused_kernels(model) for table in table_keys(kernel))


def step_counters(model: Any) -> Iterator[tuple[list[str], CountsSteps]]:
    """Each module that counts steps for its statistics, under keys that no plan changes."""
    for kernel in find_sharded_tbes(model):
        if isinstance(kernel.module, CountsSteps):
            yield table_keys(kernel), kernel.module
    for path, module in sharded_model.unwrapped(model).named_modules():
        if isinstance(module, CountsSteps):
            yield [plain(path)], module


def section_template(metadata: Metadata, section: str) -> dict[str, Any]:
    """One section of the checkpoint, nested as it was, with meta tensors and None for values."""
    paths = {key: path for key, path in (metadata.planner_data or {}).items() if path[0] == section}
    values = dict.fromkeys(paths)
    for key in paths:
        if isinstance(saved := metadata.state_dict_metadata[key], TensorStorageMetadata):
            values[key] = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta")
    return unflatten_state_dict(values, paths).get(section, {})
