"""Padding and out-of-range ids read and train nothing, under every plan, accelerated or not."""

import sys
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torchrec.distributed.sharding_plan import row_wise

from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from recsys_sharding import ReplicaSync
from testkit.ranks import each_scenario, scenarios_in

from . import kit
from . import table_kit as tk

SPLITS = ["whole", "rows", "rows2", "columns"]
EVERYWHERE = [*SPLITS, "host", "grid", "copies"]
# Any step would move a row, even one with a gradient of zero.
DECAYING = {"optimizer": "exact_row_wise_adagrad", "weight_decay": 0.1, "weight_decay_mode": "l2"}
WEIGHTS = torch.arange(1.0, 13.0)


def padded_bags():
    """Row-wise sharding routes an id just past its table like a row, and wraps larger ones."""
    rank = dist.get_rank()
    outside = [tk.ROWS, tk.ROWS + 1 + rank, 2**31 - 1, -2 - rank, -(2**31)]
    return [[-1, 1 + rank, -1, 200 - rank], [], [-1, -1], [*outside, 1 + rank]]


def compare(model, sync=None, **options):
    names, pooling, bags = model.module.names, model.module.pooling, padded_bags()
    dense = kit.dense_optimizer(model) if "copies" in names else None
    found = tk.step(model, bags, dense, **options)
    for rows in found.values():
        wanted = tk.expected(bags, pooling, options.get("weights"), rows.shape[1])
        torch.testing.assert_close(rows, wanted, rtol=1e-5, atol=1e-5)
    stats = (sync or getattr(model, "sync", list))()
    tables = tk.tables_of(model)
    for name, table in tables.items():
        assert tk.trained_rows(table) == tk.OWN_ROWS, name
        if name in ("rows", "host"):
            torch.testing.assert_close(table, tables[names[0]], rtol=1e-5, atol=1e-5)
    return stats


def check_sums_under_every_placement(kind):
    for fast in (False, True):
        compare(tk.shard(kind, tk.Tables(EVERYWHERE), group=4, fast=fast))


def check_means_of_int32_ids_under_every_placement(kind):
    for fast in (False, True):
        model = tk.shard(kind, tk.Tables(EVERYWHERE, "MEAN"), group=4, fast=fast)
        compare(model, dtype=torch.int32)


def check_weights_sequences_and_variable_batches(kind):
    for fast in (False, True):
        model = tk.shard(kind, tk.Tables([*SPLITS, "copies"], weighted=True), fast=fast)
        compare(model, weights=WEIGHTS)
        compare(tk.shard(kind, tk.Tables([*SPLITS, "copies"], None), fast=fast))
        compare(tk.shard(kind, tk.Tables(SPLITS[:3]), fast=fast), variable=True)


def check_stock_models_after_accelerate(kind):
    for pooling in ("MEAN", None):
        compare(tk.shard(kind, tk.Tables([*SPLITS, "copies"], pooling), "stock 1d", 4, fast=True))
    model = tk.shard(kind, tk.Tables(["rows"], "MEAN"), "stock 2d", fast=True)
    assert compare(model, ReplicaSync(model).sync).rows == 4


def check_padding_takes_no_step_and_is_not_synced(kind):
    for fast in (True, False):
        model = tk.shard(kind, tk.Tables(["rows", "rows2"]), fast=fast, fused=DECAYING)
        assert compare(model).rows == 2 * 4
        tk.step(model, [[-1] * 1100, [5000]])
        assert model.sync().rows == 0
        assert tk.trained_rows(tk.tables_of(model)["rows"]) == tk.OWN_ROWS
        sequences = tk.shard(kind, tk.Tables(["rows"], None), fast=fast, fused=DECAYING)
        assert not tk.step(sequences, [[-1, 5000]])["rows"].any()
        assert not tk.trained_rows(tk.tables_of(sequences)["rows"])


def check_padding_that_first_comes_late(kind):
    model = tk.shard(kind, tk.Tables(["rows"]), group=4, fused=DECAYING)
    with torch.no_grad():
        for _ in range(10):
            model(tk.batch_of(["rows"], [[0, 60, 120, 200]]).to(model.device))
    compare(model)


def check_shards_of_any_sizes(kind):
    uneven = row_wise(([3, 150, 50, 0], kind), compute_kernel="fused")
    every_row = [[*range(-3, tk.ROWS + 420), 2**63 - 1]]
    with mock.patch.dict(tk.PLACEMENTS, uneven=uneven):
        for pooling, fast in (("MEAN", False), (None, True)):
            model = tk.shard(kind, tk.Tables(["rows", "uneven"], pooling), group=4, fast=fast)
            with torch.no_grad():
                found = model(tk.batch_of(model.module.names, every_row).to(model.device))
            torch.testing.assert_close(
                found["uneven"].cpu(), tk.expected(every_row, pooling).float()
            )
            compare(model)


def check_tables_with_int32_indices(kind):
    bags = [[2**32 + 5, 1, 7 - 2**32]]
    for fast in (False, True):
        narrow = {f"embedding_table_{part}_type": torch.int32 for part in ("index", "offset")}
        model = tk.shard(kind, tk.Tables(["whole"]), fast=fast, fused=narrow)
        torch.testing.assert_close(tk.step(model, bags)["whole"], tk.expected(bags, "SUM"))


def check_statistics_tell_padding_from_bad_ids(kind):
    events, totals = [], Counter()
    config = StatsReporterConfig(1, [events.append])
    fused = {"stats_reporter_config": config}
    model = tk.shard(kind, tk.Tables(["whole", "rows"]), group=4, fast=True, fused=fused)
    tk.step(model, [[-1, 5, -1], [-2, -3, -4, 2**63 - 1, 2**62 - 1]])
    config.flush()
    everyone = [None] * 4
    dist.all_gather_object(everyone, [(e.name, e.tables, e.value) for e in events])
    for name, tables, value in (event for own in everyone for event in own):
        totals[name, tables[0]] += value
    for table in ("whole", "rows"):
        assert (totals["tbe.ids", table], totals["tbe.out_of_range_ids", table]) == (24, 20)


class WithLoss(tk.Tables):
    def forward(self, batch):
        rows = super().forward(batch)["rows"]
        return rows.sum(), rows.detach()


def check_ids_that_the_pipeline_sends_early(kind):
    model = tk.shard(kind, WithLoss(["rows"]), fast=True)
    batches = [tk.batch_of(["rows"], padded_bags()) for _ in range(3)]
    outputs = list(TrainPipeline(model, None, model.device).evaluate(batches))
    wanted = tk.expected(padded_bags(), "SUM").float()
    torch.testing.assert_close([rows.cpu() for rows in outputs], [wanted] * 3)


def unique_on_cpu(first_rows, _first_features, offsets, ids):
    """What FBGEMM's operator does on CUDA, the only device that it has, for unshared tables."""
    samples = (len(offsets) - 1) // (len(first_rows) - 1)
    keys = ids + first_rows[:-1].repeat_interleave(offsets[::samples].diff())
    distinct, reverse = keys.unique(return_inverse=True)
    lengths = torch.zeros(len(offsets) - 1, dtype=torch.int64)
    lengths[::samples] = torch.searchsorted(distinct, first_rows).diff()
    rows = torch.empty_like(distinct).index_put_((reverse,), ids)
    return lengths, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), rows, reverse


def check_index_dedup(kind):
    operator = unique_on_cpu if kind == "cpu" else torch.ops.fbgemm.jagged_unique_indices
    with mock.patch.object(torch.ops.fbgemm, "jagged_unique_indices", operator):
        for fast in (False, True):
            model = tk.shard(kind, tk.Tables(SPLITS[:3], None), fast=fast, dedup=True)
            compare(model)
            ids = [-1, tk.ROWS - 1, 0, -1, 7, *range(-450, 450, 3), 2**63 - 1, -(2**63)]
            table = tk.tables_of(model)["rows"]
            found = model.module.tables(tk.batch_of(SPLITS[:3], [ids]).to(model.device))["rows"]
            assert found.weights().tolist() == ids
            wanted = tk.expected([ids], None, table=table).float()
            torch.testing.assert_close(found.values().detach().cpu(), wanted)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(scenario)
