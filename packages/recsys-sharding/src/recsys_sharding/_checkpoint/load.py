"""`load_checkpoint`."""

import json
import os
from typing import Any

from torch import Tensor, nn
from torchrec.optim.keyed import KeyedOptimizer

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import flatten_state_dict, set_element
from recsys_sharding._checkpoint import collisions, dense_state, groups, metrics, objects, reading
from recsys_sharding._checkpoint.fit import Fit, group_of, uncompiled
from recsys_sharding._checkpoint.folder import Folder, Stored
from recsys_sharding._checkpoint.format import (
    FORMAT,
    HEADER,
    fused_kernels,
    step_counters,
    table_keys,
)
from recsys_sharding._checkpoint.names import plain, plain_keys
from recsys_sharding._checkpoint.optimizer_tree import (
    Optimizers,
    OptimizerTree,
    as_list,
    fused_parts,
)
from recsys_sharding._checkpoint.place import Place
from recsys_sharding._checkpoint.report import LoadReport, left_anything, log
from recsys_sharding._checkpoint.series import Series
from recsys_sharding._common.contracts import set_statistics_step
from recsys_sharding._model_parallel import ModelParallel2D
from recsys_sharding._object_collectives import (
    ALONE,
    failing_together,
    from_first_rank,
    gather,
    rank_and_size,
    require_same,
)


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike,
    *,
    optimizer: Optimizers = None,
    weights_only: bool = False,
    strict: bool = True,
) -> LoadReport:
    """Load a checkpoint under any world size, group size or plan, or into an unsharded model.

    Collective if the model is sharded. A checkpoint that is damaged or does not fit raises on
    every rank before anything is overwritten.

    Args:
        path: a checkpoint, or a `CheckpointManager`'s folder for its newest whole one.
        weights_only: leave optimizer state, learning rates and metrics as they are.
        strict: if False, load what fits. A table that has grown gets its old rows. Learning
            rates and metrics stay as they are.
    """
    group = group_of(model := uncompiled(model))
    with failing_together(group):
        folder = Folder(Place(path))
    settings = {
        "the checkpoint's path": folder.place.path,
        "weights_only": bool(weights_only),
        "strict": bool(strict),
        "whether an optimizer is given": optimizer is not None,
    }
    require_same(settings, group)
    if from_first_rank(folder.has_an_index, group):
        stored: Stored | None = folder.verify(group)
    else:
        stored = Series(folder.place).newest_whole(group)
    if stored is None:
        raise FileNotFoundError(f"{folder.place.path!r} holds no complete checkpoint")
    return load(model, stored, optimizer, weights_only, strict)


def load(
    model: Any,
    stored: Stored,
    optimizer: Optimizers,
    weights_only: bool = False,
    strict: bool = True,
) -> LoadReport:
    group, report = group_of(model), LoadReport(stored.place.path, stored.step)
    fit = Fit(stored.index, report, strict, group)
    state_dict, own_metrics = model.state_dict(), metrics.ModelMetrics(model)
    for name in [name for name in state_dict if own_metrics.owns(plain(name))]:
        del state_dict[name]
    state = {"model": plain_keys(state_dict)}
    managed = collisions.ManagedTables(model, state["model"], stored, fit)
    with failing_together(group):
        header = _read_header(stored)
        tables = {*map(plain, sharded_model.table_names(model)), *managed.growing}
        wanted = fit.weights(state["model"], tables)
        managed.leave_misfits(wanted)
        fit.require_any(state["model"], wanted)
    saved_names = (key for key in stored.index.state_dict_metadata if key.startswith("model."))
    of_metrics = [key for key in saved_names if own_metrics.owns(key.removeprefix("model."))]
    fit.note_dropped({*wanted, *of_metrics})
    optimizers = metric_state = None
    if not weights_only and (group is not ALONE or optimizer is not None):
        optimizers = _OptimizerState(model, optimizer, state, fit, header)
        wanted |= optimizers.wanted
    if strict and not weights_only:
        metric_state = objects.read_model_metrics(own_metrics, stored, of_metrics, group)
    managed.plan_moves(wanted, group)
    tensors = {key: value for key, value in wanted.items() if isinstance(value, Tensor)}
    with failing_together(group):
        reading.require_in_range(stored, tensors, fit.moves)
        values = reading.read_values(stored, wanted.keys() - tensors)

    # Nothing is refused from here on.
    with failing_together(group):
        paths = flatten_state_dict(state)[1]
        for key, value in values.items():
            set_element(state, paths[key], value)
        reading.fill(stored, tensors, fit.moves)
        managed.install()
    state_dict.update({name: state["model"][plain(name)] for name in state_dict})
    model.load_state_dict(state_dict, strict=False)  # It lacks the metrics.
    with failing_together(group):
        if metric_state is not None:
            metrics.install(own_metrics, metric_state)
    if optimizers:
        optimizers.install()
        if isinstance(model, ModelParallel2D) and not left_anything(report):
            model._assume_replicas_equal()
    forwards = header.get("forwards", {})
    for keys, module in step_counters(model):
        if saved := [forwards[key] for key in keys if key in forwards]:
            set_statistics_step(module, max(saved))
    if rank_and_size(group)[0] == 0:
        log(report)
    return report


def _read_header(stored: Stored) -> dict[str, Any]:
    """Empty for a checkpoint that DCP wrote directly."""
    keys = [key for key, path in (stored.index.planner_data or {}).items() if path[0] == HEADER]
    header = stored.header or reading.read_nested(stored, keys).get(HEADER, {})
    if header and header["format"] > FORMAT:
        raise ValueError(
            f"the checkpoint has format {header['format']}; this release of recsys-sharding "
            f"reads up to {FORMAT}"
        )
    return header


class _OptimizerState:
    def __init__(
        self, model: Any, optimizer: Any, state: dict[str, Any], fit: Fit, header: dict[str, Any]
    ) -> None:
        """Add to `state` what is to be filled. Collective."""
        self._model, self._optimizer, self._header = model, optimizer, header
        saved_groups, group = json.loads(plain(header.get("groups", "[]"))), group_of(model)
        fused = {"state": {}} if group is ALONE else model.fused_optimizer.state_dict()
        with failing_together(group):
            self._tables = set() if group is ALONE else fit.fused_state(model.fused_optimizer)
            of_tables = {n: s for n, s in plain_keys(fused["state"]).items() if n in self._tables}
            self._tree = tree = OptimizerTree(model, optimizer)
            dense_state.keep_what_fits(tree, fit, saved_groups, header.get("optimizer", ""))
            rates = {} if group is ALONE else json.loads(header.get("rates", "{}"))
            self._groups = groups.SavedGroups(model, tree, saved_groups, rates, fit.strict)
            self._dense = dense_state.template(tree, state["model"], fit.index)
            self._stored = dense_state.as_stored(self._dense, tree, model, state["model"])
        sections = {"fused_optimizer": fused | {"state": of_tables}, "optimizer": self._stored}
        state |= sections
        saved = fit.index.state_dict_metadata
        self.wanted = {k: v for k, v in flatten_state_dict(sections)[0].items() if k in saved}
        left = gather(fit.report.state_left, group)
        fit.report.state_left = dict(
            sorted(item for of_a_rank in left for item in of_a_rank.items())
        )
        fit.note_unused_state("fused_optimizer", self.wanted)
        if optimizer is not None:
            fit.note_unused_state("optimizer", self.wanted)

    def install(self) -> None:
        is_complete = "groups" in self._header
        dense_state.install(self._tree, self._dense, self._stored, is_complete)
        keyed = [each for each in as_list(self._optimizer) if isinstance(each, KeyedOptimizer)]
        if is_complete and keyed:
            for each in keyed:
                each.post_load_state_dict()  # A warm-up sets its rate here.
            for fused in fused_parts(keyed):
                fused.step()  # All it does is pass its rate to the kernel.
        self._groups.install()
        steps = self._header.get("steps", {})
        for kernel in fused_kernels(self._model):
            # One count serves all its tables. With no state loaded, the old count would be wrong.
            path, endings = plain(kernel.path), tuple(f".{t}.weight" for t in kernel.table_names)
            if any(name.startswith(path) and name.endswith(endings) for name in self._tables):
                kernel.optimizer_step = max(steps.get(key, 0) for key in table_keys(kernel))
