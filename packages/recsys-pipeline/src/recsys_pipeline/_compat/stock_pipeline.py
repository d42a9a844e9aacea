"""Refusing the options and hooks of `TrainPipelineSparseDist` that `TrainPipeline` lacks."""

import inspect
from collections.abc import Collection

from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

_OPTIONS = inspect.signature(TrainPipelineSparseDist.__init__).parameters
# Users call these, and `TrainPipelineSparseDist.progress` does not.
_NOT_HOOKS = {"attach", "detach", "progress", "register_backward_hook", "reset"}
_HOOKS = {
    "_model_fwd",
    "_optimizer_step",  # Only in TorchRec 1.9 and later.
    *(name for name, _ in inspect.getmembers(TrainPipelineSparseDist, inspect.isfunction)),
} - {*_NOT_HOOKS, *dir(object), "__del__"}

_INSTEAD = {
    "apply_jit": "use cuda_graphs",
    "dmp_collection_sync_interval_batches": "use sync_interval",
    "enable_inplace_copy_batch": "use inplace_copy, which is on by default",
    "pipeline_postproc": "list those modules in id_transforms",
    "_backward": "scale the loss in custom_model_fwd, and change gradients in the optimizer's step",
    "_model_fwd": "pass custom_model_fwd",
    "_optimizer_step": "override the step method of the optimizer",
    "_next_batch": "wrap the iterator",
    "copy_batch_to_gpu": "give the batch a `to` method",
    "sync_embeddings": "pass replica_sync",
}


def refuse_options(names: Collection[str]) -> None:
    """Raise `TypeError` for any of these keyword arguments, and say what to use instead."""
    for name in names:
        if name not in _OPTIONS and name not in _INSTEAD:
            raise TypeError(f"TrainPipeline got an unexpected keyword argument {name!r}")
    if names:
        fixes = "; ".join(f"{name}: {_INSTEAD.get(name, 'leave it out')}" for name in names)
        raise TypeError(f"TrainPipeline lacks these options of TrainPipelineSparseDist. {fixes}")


def refuse_hooks(pipeline: object) -> None:
    """Raise `TypeError` if `pipeline` defines a hook, which would silently never be called."""
    if found := sorted(name for name in _HOOKS if hasattr(pipeline, name)):
        fixes = "; ".join(f"{name}: {_INSTEAD.get(name, 'remove or rename it')}" for name in found)
        raise TypeError(
            f"{type(pipeline).__name__} overrides hooks of TrainPipelineSparseDist, which"
            f" TrainPipeline would never call. {fixes}"
        )
