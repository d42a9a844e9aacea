"""TorchRec's optimizers, and the options that it hands to FBGEMM's fused ones."""

import dataclasses
import inspect
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec.distributed import batched_embedding_kernel
from torchrec.distributed.embedding_sharding import USE_ONE_TBE_PER_TABLE
from torchrec.distributed.types import KeyValueParams
from torchrec.distributed.utils import convert_to_fbgemm_types, optimizer_type_to_emb_opt_type
from torchrec.optim.fused import FusedOptimizer

# TorchRec passes these to FBGEMM itself, so a fused parameter of the same name would collide.
SET_BY_TORCHREC = frozenset(
    {
        "device",
        "embedding_shard_info",
        "embedding_specs",
        "feature_table_map",
        "pooling_mode",
        "res_params",
        "table_names",
        "weights_precision",
    }
)
_READ_BY_TORCHREC = [USE_ONE_TBE_PER_TABLE] + [
    value
    for name, value in vars(batched_embedding_kernel).items()
    if name.startswith(("RES_", "ENABLE_")) and name.endswith("_STR")
]


def fused_param_defaults() -> dict[str, Any]:
    """The fused parameters that the installed stack accepts, with FBGEMM's defaults."""
    names = [field.name for field in dataclasses.fields(KeyValueParams)]
    defaults: dict[str, Any] = dict.fromkeys([*names, *_READ_BY_TORCHREC])
    for name, option in inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.items():
        if name not in SET_BY_TORCHREC:
            defaults[name] = option.default
    return defaults


def attached_optimizer(parameter: Tensor) -> tuple[Any, Any]:
    """The classes and arguments that `apply_optimizer_in_backward` left on a parameter."""
    classes = getattr(parameter, "_optimizer_classes", None)
    return classes, getattr(parameter, "_optimizer_kwargs", None)


def kernel_options(sharder: Any, weight: Tensor) -> dict[str, Any]:
    """The options that TorchRec will hand FBGEMM for a table, without those that have effects."""
    classes, arguments = attached_optimizer(weight)
    attached = dict(arguments[0]) if arguments else {}
    if classes and classes[0] and "optimizer" not in attached:
        attached["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
    if "lr" in attached:
        attached["learning_rate"] = attached.pop("lr")
    options = (getattr(sharder, "fused_params", None) or {}) | attached
    left_out = (*_READ_BY_TORCHREC, "stats_reporter_config")
    return convert_to_fbgemm_types(
        {name: value for name, value in options.items() if name not in left_out and name[0] != "_"}
    )


def try_kernel(options: dict[str, Any], device: torch.device) -> None:
    """Build a one-row table, so that FBGEMM raises if it refuses the options."""
    on_cuda = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    place = on_cuda if device.type == "cuda" else (EmbeddingLocation.HOST, ComputeDevice.CPU)
    SplitTableBatchedEmbeddingBagsCodegen([(1, 4, *place)], device=device, **options)


def wrapped_optimizer(wrapper: Any) -> Any:
    return wrapper._optimizer


def kernel_module(fused_optimizer: Any) -> Any:
    """None for the empty optimizer of a table that this rank does not hold."""
    return getattr(fused_optimizer, "_emb_module", None)


def in_backward_optimizers(parameter: Tensor) -> list[Any]:
    return getattr(parameter, "_in_backward_optimizers", [])


def is_fused(parameter: Tensor) -> bool:
    """Whether it stands for a table that its kernel updates, on this rank or on others."""
    return any(isinstance(each, FusedOptimizer) for each in in_backward_optimizers(parameter))


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return zero_redundancy_optimizer._overlap_with_ddp
