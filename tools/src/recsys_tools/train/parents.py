"""Start a run's model from its parent's last checkpoint, whose tables and columns may differ."""

import itertools

import torch
from torchrec.distributed import DistributedModelParallel

from recsys_sharding import load_checkpoint
from recsys_tools.errors import UserError
from recsys_tools.train.checkpoints import reporting_load_errors
from recsys_tools.train.job import parent_folder
from recsys_tools.train.model import ClickModel
from recsys_tools.train.record import RunRecord
from recsys_tools.train.tables import tables_of


def load_parent(
    record: RunRecord, model: DistributedModelParallel, optimizer: torch.optim.Optimizer
) -> None:
    """Load the last checkpoint of `record`'s parent into `model` and `optimizer`. Collective."""
    path, parent = record.settings.from_run, record.parent
    assert parent is not None
    folder = parent_folder(record)
    last, old = str(folder.checkpoints / f"step-{parent.steps:09d}"), folder.read_record()
    try:
        with reporting_load_errors(show_warnings=False):
            report = load_checkpoint(model, last, optimizer=optimizer, strict=False)
            if _layer_inputs(old) != _layer_inputs(record):
                _move_inputs(model, record, old, last)
            elif report.new or report.mismatched or report.dropped or report.state_left:
                raise ValueError(f"the checkpoint {last} does not belong to the run in {path}")
    except UserError as error:
        raise UserError(f"{error}; --out {path} --resume rebuilds it") from None
    if report.grown and record.schema.hash_ids:
        _repeat_rows(model, {name: old_rows for name, (old_rows, _) in report.grown.items()})


def _repeat_rows(model: DistributedModelParallel, old_rows: dict[str, int]) -> None:
    """Fill hashed tables that have grown with copies of their old rows.

    An id's row is its hash modulo the number of rows, so every id keeps its vector and its state.
    """
    weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
    for name, rows in old_rows.items():
        for tensor in (weights[name], *states.get(name, {}).values()):
            for shard in tensor.local_shards():  # Table-wise, so a shard is the full table.
                copies = shard.tensor.detach().unflatten(0, (-1, rows))
                copies[1:] = copies[0]
    model.load_state_dict(weights)


def _layer_inputs(record: RunRecord) -> dict[str, list[object]]:
    """Return a name for each input of the layers that depend on the columns, by their weight."""
    dense: list[object] = [*itertools.product(("value", "missing"), record.schema.dense)] or [1]
    features = [feature.name for table in tables_of(record) for feature in table.features]
    width, pairs = range(record.settings.embedding_dim), itertools.combinations(["", *features], 2)
    upper: list[object] = [*width, *map(frozenset, pairs)]
    inputs = {"dlrm.dense_arch.model._mlp.0._linear.weight": dense}
    if record.has_shortcuts:
        inputs["linear.weight"] = dense
        upper += itertools.product(features, width)
    return inputs | {"dlrm.over_arch.model.0._mlp.0._linear.weight": upper}


@torch.no_grad()
def _move_inputs(
    model: DistributedModelParallel, record: RunRecord, parent: RunRecord, checkpoint: str
) -> None:
    """Give each input of a layer the parent's weights for it. A new input starts with none."""
    old = ClickModel(parent, table_device=torch.device("meta")).without_tables()
    load_checkpoint(old, checkpoint, strict=False)
    old_inputs = _layer_inputs(parent)
    for name, inputs in _layer_inputs(record).items():
        columns = {each: column for column, each in enumerate(old_inputs[name])}
        saved = torch.nn.functional.pad(old.get_parameter(name), (0, 1))
        moved = saved[:, [columns.get(each, -1) for each in inputs]]
        model.module.get_parameter(name).copy_(moved)
