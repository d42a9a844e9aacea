"""`save_checkpoint` and `load_checkpoint`: which parts make up a checkpoint, and in what order."""

import json
import os
from collections.abc import Iterator

from torch import Tensor, nn
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.optim.keyed import KeyedOptimizer

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import flatten_state_dict, set_element
from recsys_sharding._adapters.tbe import find_sharded_tbes
from recsys_sharding._checkpoint.files import reading
from recsys_sharding._checkpoint.files.folders import CheckpointFolder, VerifiedCheckpoint
from recsys_sharding._checkpoint.files.format import (
    FORMAT,
    HEADER,
    Header,
    StateDict,
    canonical,
    canonical_keys,
    section_keys,
)
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.series import CheckpointSeries
from recsys_sharding._checkpoint.files.writing import CheckpointWriter
from recsys_sharding._checkpoint.shield import run_shielded
from recsys_sharding._checkpoint.state import learning_rates, metrics, objects, optimizers
from recsys_sharding._checkpoint.state.collisions import ManagedCollisionLoader
from recsys_sharding._checkpoint.state.dynamic import DynamicTableLoader, without_ids
from recsys_sharding._checkpoint.state.matching import LoadReport, Matcher, is_exact, log_report
from recsys_sharding._checkpoint.state.optimizers import (
    Optimizers,
    OptimizerTree,
    fused_tbes,
    table_keys,
)
from recsys_sharding._common.contracts import CountsSteps, set_statistics_step
from recsys_sharding._model_parallel import ModelParallel2D
from recsys_sharding._object_collectives import (
    ALONE,
    Ranks,
    failing_together,
    from_first_rank,
    gather,
    rank_and_size,
    require_same,
)


def save_checkpoint(
    model: DistributedModelParallel, path: str | os.PathLike, *, optimizer: Optimizers = None
) -> None:
    """Sync the replicas, then save the weights, the optimizers' state and the model's metrics.

    Collective and blocking. If a signal handler raises meanwhile, the save is finished first.

    Args:
        model: a `ModelParallel2D` or any other `DistributedModelParallel`.
        path: a folder or an fsspec URL that all ranks see.
        optimizer: an optimizer or a list of them. The fused optimizer is saved in any case.

    Raises:
        FileExistsError: if `path` already holds a checkpoint.
        OSError: if any rank cannot write. The new files are removed.
    """
    run_shielded(lambda _: _save(uncompiled(model), path, optimizer))


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike,
    *,
    optimizer: Optimizers = None,
    weights_only: bool = False,
    strict: bool = True,
) -> LoadReport:
    """Load a checkpoint under any world size, group size or plan, or into an unsharded model.

    Collective if the model is sharded.

    Args:
        model: a `DistributedModelParallel`, or a model with no sharded module.
        path: a checkpoint, or a `CheckpointManager`'s folder for its newest intact one.
        optimizer: an optimizer or a list of them. The fused optimizer is loaded in any case.
        weights_only: leave optimizer state, learning rates and metrics as they are.
        strict: if False, load what fits, and give a table that has grown its saved rows. Learning
            rates and metrics stay as they are.

    Returns:
        What was loaded and what was not. It is the same on every rank.

    Raises:
        FileNotFoundError: if `path` holds no finished checkpoint.
        ValueError: if the checkpoint is damaged or does not fit. Every rank raises, before
            anything is overwritten.
    """
    group = _loading_ranks(model := uncompiled(model))
    with failing_together(group):
        folder = CheckpointFolder(CheckpointPath(path))
    settings = {
        "the checkpoint's path": str(folder.path),
        "weights_only": bool(weights_only),
        "strict": bool(strict),
        "whether an optimizer is given": optimizer is not None,
    }
    require_same(settings, group)
    if from_first_rank(folder.has_index, group):
        checkpoint: VerifiedCheckpoint | None = folder.verify(group)
    else:
        checkpoint = CheckpointSeries(folder.path).newest_intact(group)
    if checkpoint is None:
        raise FileNotFoundError(f"{folder.path!r} holds no complete checkpoint")
    return load_state(model, checkpoint, optimizer, weights_only, strict)


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module inside a result of `torch.compile`, or any other module as it is."""
    return getattr(model, "_orig_mod", model)


def require_sharded(model: object) -> None:
    """Raise `TypeError` unless `model` is a `DistributedModelParallel`."""
    if not isinstance(model, DistributedModelParallel):
        raise TypeError(f"model must be a DistributedModelParallel, not {type(model).__name__}")


# Saving.


def _save(model: DistributedModelParallel, path: str | os.PathLike, optimizer: Optimizers) -> None:
    with failing_together():
        require_sharded(model)
        folder = CheckpointFolder(CheckpointPath(path))
        folder.path.require_reachable()
        if folder.has_index():
            raise FileExistsError(
                f"{folder.path!r} holds a checkpoint, which a failed save over it would destroy; "
                "save to a new folder"
            )
    require_same({"the checkpoint's path": str(folder.path)})
    CheckpointWriter(collect_state(model, optimizer)).write(folder, step=None, group=None)


def collect_state(model: DistributedModelParallel, optimizer: Optimizers) -> StateDict:
    """Sync the replicas, and return a checkpoint's sections. Its tensors are views. Collective."""
    sync_stock_replicas(model)
    model_metrics = metrics.ModelMetrics(model)
    state = collect_tables(model)
    with failing_together():
        tree = OptimizerTree(model, optimizer)
        dense = optimizers.collect_dense_state(tree)
        state["optimizer"] = optimizers.as_sharded(dense, tree, model, state["model"])
        state[objects.METRICS] = objects.collect_model_metrics(model_metrics)
    return state | {HEADER: _collect_header(model, tree)}


def sync_stock_replicas(model: DistributedModelParallel) -> None:
    """Sync a `DMPCollection`, whose state dict does not do so by itself. Collective."""
    if sharded_model.environment_2d(model) is not None and not isinstance(model, ModelParallel2D):
        model.sync()


def collect_tables(model: DistributedModelParallel) -> StateDict:
    """Return the sections that have the tables and their fused state. Collective."""
    weights, fused = collect_weights(model), model.fused_optimizer.state_dict()
    return {"model": weights, "fused_optimizer": fused | {"state": canonical_keys(fused["state"])}}


def collect_weights(model: nn.Module) -> StateDict:
    """Return the state dict under canonical names, without metrics. A `ModelParallel2D` syncs."""
    is_metric = metrics.ModelMetrics(model).owns
    return {n: value for n, value in canonical_keys(model.state_dict()).items() if not is_metric(n)}


def _collect_header(model: DistributedModelParallel, tree: OptimizerTree) -> Header:
    """Collective, since each rank knows only its own tables."""
    steps = {key: tbe.optimizer_step for tbe in fused_tbes(model) for key in table_keys(tbe)}
    forwards = {key: module.step for keys, module in _step_counters(model) for key in keys}
    rates = learning_rates.describe_fused_tables(model)
    for other_steps, other_forwards, other_rates in gather((steps, forwards, rates)):
        steps |= other_steps
        forwards |= other_forwards
        rates |= other_rates
    return {
        "format": FORMAT,
        "checksums": "sha256",
        "steps": steps,
        "forwards": forwards,
        "rates": json.dumps(rates),
        "optimizer": tree.class_names,
        "groups": json.dumps(learning_rates.describe_dense_groups(tree)),
    }


def _step_counters(model: nn.Module) -> Iterator[tuple[list[str], CountsSteps]]:
    """Yield `(header keys, module)` for each table-batched embedding module that counts steps."""
    for tbe in find_sharded_tbes(model):
        if isinstance(tbe.module, CountsSteps):
            yield table_keys(tbe), tbe.module
    for path, module in sharded_model.unwrapped(model).named_modules():
        if isinstance(module, CountsSteps):
            yield [canonical(path)], module


# Loading.


def load_state(
    model: nn.Module,
    checkpoint: VerifiedCheckpoint,
    optimizer: Optimizers,
    weights_only: bool = False,
    strict: bool = True,
) -> LoadReport:
    """Do the work of `load_checkpoint`, with the same arguments, once the files are verified."""
    group, report = _loading_ranks(model), LoadReport(str(checkpoint.path), checkpoint.step)
    matcher = Matcher(checkpoint.index, report, strict, group)
    state_dict, model_metrics = model.state_dict(), metrics.ModelMetrics(model)
    for name in [name for name in state_dict if model_metrics.owns(canonical(name))]:
        del state_dict[name]

    # Decide what to load, and run every check. `wanted` holds the values of `state` to overwrite.
    dynamic, weights = DynamicTableLoader(model, checkpoint, matcher), canonical_keys(state_dict)
    state = {"model": without_ids(weights, dynamic.weights)}
    collisions = ManagedCollisionLoader(model, state["model"], checkpoint, matcher)
    with failing_together(group):
        header = _read_header(checkpoint)
        growable = {*map(canonical, sharded_model.table_names(model)), *collisions.growable_names}
        wanted = matcher.match_weights(state["model"], growable, dynamic.weights)
        collisions.skip_mismatched(wanted)
        dynamic.skip_mismatched(wanted)
        matcher.require_any_match(state["model"], wanted)
    # Older checkpoints have the metrics' states among the weights.
    saved_keys = (key for key in checkpoint.index.state_dict_metadata if key.startswith("model."))
    old_metric_keys = [key for key in saved_keys if model_metrics.owns(key.removeprefix("model."))]
    matcher.report_dropped({*wanted, *old_metric_keys, *dynamic.saved_keys})
    optimizer_loader = metric_state = None
    if not weights_only and (group is not ALONE or optimizer is not None):
        optimizer_loader = _OptimizerLoader(model, optimizer, state, matcher, header)
        wanted |= optimizer_loader.wanted
    if strict and not weights_only:
        metric_state = objects.read_model_metrics(model_metrics, checkpoint, old_metric_keys, group)
    collisions.plan_moves(wanted, group)
    tensors = {key: value for key, value in wanted.items() if isinstance(value, Tensor)}
    with failing_together(group):
        dynamic.plan_moves(wanted, weights)
        reading.require_no_overflow(checkpoint, tensors, matcher.row_maps)
        values = reading.read_values(checkpoint, wanted.keys() - tensors)

    # Overwrite the model. Nothing is refused from here on.
    with failing_together(group):
        paths = flatten_state_dict(state)[1]
        for key, value in values.items():
            set_element(state, paths[key], value)
        reading.read_into(checkpoint, tensors, matcher.row_maps)
        collisions.install()
    weights |= state["model"]
    state_dict.update({name: weights[canonical(name)] for name in state_dict})
    model.load_state_dict(state_dict, strict=False)  # It lacks the metrics.
    with failing_together(group):
        if metric_state is not None:
            metrics.install_state(model_metrics, metric_state)
    if optimizer_loader:
        optimizer_loader.install()
        if isinstance(model, ModelParallel2D) and is_exact(report):
            model._assume_replicas_equal()
    forwards = header.get("forwards", {})
    for keys, module in _step_counters(model):
        if saved := [forwards[key] for key in keys if key in forwards]:
            set_statistics_step(module, max(saved))
    if rank_and_size(group)[0] == 0:
        log_report(report)
    return report


def _loading_ranks(model: nn.Module) -> Ranks:
    """Return the default group for a `DistributedModelParallel`, `ALONE` for an unsharded model."""
    if isinstance(model, nn.Module) and not any(sharded_model.sharded_modules(model)):
        return None if isinstance(model, DistributedModelParallel) else ALONE
    require_sharded(model)
    return None


def _read_header(checkpoint: VerifiedCheckpoint) -> Header:
    """Return the header, which is empty if DCP wrote the checkpoint. Raise if it is too new."""
    keys = section_keys(checkpoint.index, HEADER)
    header: Header = checkpoint.header or reading.read_nested(checkpoint, keys).get(HEADER, {})
    if header and header["format"] > FORMAT:
        raise ValueError(
            f"the checkpoint has format {header['format']}; this release of recsys-sharding "
            f"reads up to {FORMAT}"
        )
    return header


class _OptimizerLoader:
    """Loads the state, learning rates and step counts of the fused and the dense optimizers.

    Attributes:
        wanted: the values that the caller reads from the checkpoint, by key, before `install`.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        optimizer: Optimizers,
        state: StateDict,
        matcher: Matcher,
        header: Header,
    ) -> None:
        """Match the saved state to the optimizers, and add its sections to `state`. Collective."""
        self._model, self._optimizer, self._header = model, optimizer, header
        saved_groups, group = json.loads(canonical(header.get("groups", "[]"))), matcher.group
        is_sharded = group is not ALONE
        fused = model.fused_optimizer.state_dict() if is_sharded else {"state": {}}
        with failing_together(group):
            tables = matcher.match_fused_state(model.fused_optimizer) if is_sharded else set()
            fused_state = {n: s for n, s in canonical_keys(fused["state"]).items() if n in tables}
            tree = OptimizerTree(model, optimizer)
            classes = {name: saved["class"] for saved in saved_groups for name in saved["params"]}
            optimizers.match_dense_state(tree, matcher, classes, header.get("optimizer", ""))
            rates = json.loads(header.get("rates", "{}")) if is_sharded else {}
            self._groups = learning_rates.GroupLoader(
                model, tree, saved_groups, rates, matcher.strict
            )
            self._dense = optimizers.allocate_dense_state(tree, state["model"], matcher.index)
            self._dense_sharded = optimizers.as_sharded(self._dense, tree, model, state["model"])
        self._tree, self._loaded_tables = tree, tables
        sections = {
            "fused_optimizer": fused | {"state": fused_state},
            "optimizer": self._dense_sharded,
        }
        state |= sections
        saved = matcher.index.state_dict_metadata
        self.wanted = {k: v for k, v in flatten_state_dict(sections)[0].items() if k in saved}
        matcher.gather_skipped_state()
        matcher.report_unused_state("fused_optimizer", self.wanted)
        if optimizer is not None:
            matcher.report_unused_state("optimizer", self.wanted)

    def install(self) -> None:
        """Put the values that were read into the optimizers."""
        has_all_state = "groups" in self._header  # The first release saved only some.
        optimizers.install_dense_state(self._tree, self._dense, self._dense_sharded, has_all_state)
        keyed = [o for o in optimizers.as_list(self._optimizer) if isinstance(o, KeyedOptimizer)]
        if has_all_state and keyed:
            for optimizer in keyed:
                optimizer.post_load_state_dict()  # A warm-up sets its learning rate here.
            for fused in optimizers.fused_optimizers(keyed):
                fused.step()  # This only passes its learning rate to the TBE.
        self._groups.install()
        steps = self._header.get("steps", {})
        for tbe in fused_tbes(self._model):
            # A TBE has one count for all its tables. If none got its state, the count stays too.
            path, endings = canonical(tbe.path), tuple(f".{t}.weight" for t in tbe.table_names)
            if any(n.startswith(path) and n.endswith(endings) for n in self._loaded_tables):
                tbe.optimizer_step = max(steps.get(key, 0) for key in table_keys(tbe))
