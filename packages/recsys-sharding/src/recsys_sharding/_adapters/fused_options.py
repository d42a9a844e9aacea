"""Build and check the options that TorchRec passes to FBGEMM's fused embedding modules."""

import dataclasses
import difflib
import enum
import inspect
from collections.abc import Iterable

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec.distributed import batched_embedding_kernel
from torchrec.distributed.embedding_sharding import USE_ONE_TBE_PER_TABLE
from torchrec.distributed.types import KeyValueParams, ModuleSharder
from torchrec.distributed.utils import convert_to_fbgemm_types, optimizer_type_to_emb_opt_type

# TorchRec passes these to FBGEMM itself, so a fused parameter of the same name would collide.
_SET_BY_TORCHREC = frozenset(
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
# TorchRec reads these itself, and does not pass them on.
_READ_BY_TORCHREC = [USE_ONE_TBE_PER_TABLE] + [
    value
    for name, value in vars(batched_embedding_kernel).items()
    if name.startswith(("RES_", "ENABLE_")) and name.endswith("_STR")
]
# Names from torch.optim that are too unlike FBGEMM's for a spelling match.
_TORCH_NAMES = {"lr": "learning_rate", "betas": "beta1", "epsilon": "eps"}


def fused_params(**options: object) -> dict[str, object]:
    """Return `options` as the `fused_params` of a TorchRec sharder, without those that are None.

    An option whose default is an enum also takes a member's name, as in `optimizer="adam"`.

    Raises:
        TypeError: the installed TorchRec and FBGEMM have no option of that name.
        ValueError: an enum has no member of that name.
    """
    defaults = fused_param_defaults()
    for name in options:
        if name in _SET_BY_TORCHREC:
            raise TypeError(
                f"{name!r} cannot be a fused parameter: TorchRec sets it from the tables' configs"
            )
        if name not in defaults:
            hint = _suggest(_TORCH_NAMES.get(name, name), defaults)
            raise TypeError(f"unknown fused parameter {name!r}; {hint}")
    return {
        name: _parse_enum(name, value, defaults[name])
        for name, value in options.items()
        if value is not None
    }


def fused_param_defaults() -> dict[str, object]:
    """Return the fused parameters that the installed stack accepts, with FBGEMM's defaults."""
    names = [field.name for field in dataclasses.fields(KeyValueParams)]
    defaults: dict[str, object] = dict.fromkeys([*names, *_READ_BY_TORCHREC])
    for name, option in inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.items():
        if name not in _SET_BY_TORCHREC:
            defaults[name] = option.default
    return defaults


def attached_optimizers(parameter: Tensor) -> tuple[list[type], list[dict[str, object]]]:
    """Return the classes and arguments that `apply_optimizer_in_backward` left on a parameter."""
    classes = getattr(parameter, "_optimizer_classes", None)
    return classes or [], getattr(parameter, "_optimizer_kwargs", None) or []


def fbgemm_options(sharder: ModuleSharder, weight: Tensor) -> dict[str, object]:
    """Return the options that TorchRec will pass FBGEMM for a table.

    The statistics reporter is left out, because building one has side effects.
    """
    classes, arguments = attached_optimizers(weight)
    attached = dict(arguments[0]) if arguments else {}
    if classes and classes[0] is not None and "optimizer" not in attached:
        attached["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
    if "lr" in attached:
        attached["learning_rate"] = attached.pop("lr")
    options = (getattr(sharder, "fused_params", None) or {}) | attached
    left_out = (*_READ_BY_TORCHREC, "stats_reporter_config")
    return convert_to_fbgemm_types(
        {name: value for name, value in options.items() if name not in left_out and name[0] != "_"}
    )


def check_fbgemm_accepts(options: dict[str, object], device: torch.device) -> None:
    """Build a one-row table, so that FBGEMM raises if it refuses the options."""
    on_cuda = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    location = on_cuda if device.type == "cuda" else (EmbeddingLocation.HOST, ComputeDevice.CPU)
    SplitTableBatchedEmbeddingBagsCodegen([(1, 4, *location)], device=device, **options)


def _parse_enum(name: str, value: object, default: object) -> object:
    """Turn a string into a member of the default's enum, by its name or its value."""
    if not isinstance(default, enum.Enum) or not isinstance(value, str):
        return value
    by_name = {member.name.lower(): member for member in type(default)}
    by_value = {member.value: member for member in type(default)}
    member = by_name.get(value.lower(), by_value.get(value.lower()))
    if member is None:
        raise ValueError(f"unknown {name} {value!r}; {_suggest(value, by_name)}")
    return member


def _suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
