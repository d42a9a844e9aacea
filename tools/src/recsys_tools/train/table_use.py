"""Tables from one day to the next: taking over their rows, and how many of them are in use."""

import math
from typing import Any

import torch
import torch.distributed as dist

from recsys_sharding import load_checkpoint
from recsys_tools.errors import UserError
from recsys_tools.train.checkpoints import loading
from recsys_tools.train.lineage import require_parent
from recsys_tools.train.model import BAGS, table_sizes
from recsys_tools.train.record import RunRecord


def load_parent(record: RunRecord, model: Any, optimizer: torch.optim.Optimizer) -> None:
    """Every rank calls it. An id's row is its hash modulo the rows, so a table that has doubled
    holds its old rows twice over, and every id finds its vector."""
    path, parent = record.settings.from_run, record.parent
    assert parent is not None
    last = str(require_parent(record).checkpoints / f"step-{parent.steps:09d}")
    try:
        with loading(is_quiet=True):
            report = load_checkpoint(model, last, optimizer=optimizer, strict=False)
    except UserError as error:
        raise UserError(f"{error}; --out {path} --resume makes it anew") from None
    if report.new or report.mismatched or report.dropped or report.state_left:
        raise UserError(f"the checkpoint {last} is not of the run in {path}")
    if report.grown:
        weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
        for name, (old_rows, _) in report.grown.items():
            for tensor in (weights[name], *states.get(name, {}).values()):
                for shard in tensor.local_shards():  # A table lies whole on one rank.
                    copies = shard.tensor.detach().unflatten(0, (-1, old_rows))
                    copies[1:] = copies[0]
        model.load_state_dict(weights)


def measure(record: RunRecord, model: Any) -> dict[str, dict[str, Any]]:
    """Each id column's rows, the share that is trained, and its ids so far. Collective."""
    states, schema = model.fused_optimizer.state_dict()["state"], record.schema
    sizes = list(table_sizes(record).items())[len(schema.binned) :][: len(schema.sparse)]
    # One to spare, so that a model without ids has something to reduce.
    trained = torch.zeros(len(sizes) + 1, dtype=torch.int64, device=model.device)
    for at, (table, _) in enumerate(sizes):
        for sums in states.get(f"{BAGS}.embedding_bags.{table}.weight", {}).values():
            for shard in sums.local_shards():  # Adagrad's sum is 0 until a row is trained.
                trained[at] = shard.tensor.count_nonzero()
    dist.all_reduce(trained, dist.ReduceOp.MAX)
    tables, earlier = {}, record.parent.tables if record.parent else {}
    for column, (_, rows), count in zip(schema.sparse, sizes, trained.tolist(), strict=False):
        before = earlier.get(column, {"ids": 0, "full": 0})
        # Each new id leaves a row free with the chance 1 - 1 / rows.
        free, were_free = (max(1 - full, 0.5 / rows) for full in (count / rows, before["full"]))
        ids = before["ids"] + max(round(rows * math.log(were_free / free)), 0)
        tables[column] = {"rows": rows, "full": count / rows, "ids": ids}
    return tables
