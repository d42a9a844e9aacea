"""What a checkpoint holds.

Format 1 is a checkpoint of this dictionary:

    model            model.state_dict()
    fused_optimizer  model.fused_optimizer.state_dict()
    optimizer        {parameter name: {state name: value}}, for the dense optimizer
    recsys_sharding  {"format": 1, "steps": {table: the fused optimizer's step count},
                      "optimizer": the dense optimizer's class names, or ""}
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.kernel import Kernel

FORMAT = 1
HEADER = "recsys_sharding"


def fused_tables(model: Any) -> Iterator[tuple[str, Kernel]]:
    for kernel in sharded_model.find_kernels(model):
        if kernel.is_fused:
            yield from ((f"{kernel.path}/{name}", kernel) for name in kernel.table_names)


def section_template(metadata: Metadata, section: str) -> dict[str, Any]:
    """Empty values, nested as one section of the checkpoint was, for `dcp.load` to fill."""
    template: dict[str, Any] = {}
    for key, (top, *names) in (metadata.planner_data or {}).items():
        if top == section and names:
            node = template
            for name in names[:-1]:
                node = node.setdefault(name, {})
            saved = metadata.state_dict_metadata[key]
            node[names[-1]] = None
            if isinstance(saved, TensorStorageMetadata):
                node[names[-1]] = torch.empty(saved.size, dtype=saved.properties.dtype)
    return template
