"""The pipeline with 2D parallelism, recsys-kernels and the stats reporter, on four ranks.

On a GPU the steps replay from CUDA graphs, while both sync and stats depend on Python hooks.
"""

import sys

import pytest
import torch

import recsys_kernels
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from recsys_sharding import ModelParallel2D, ReplicaSync
from testkit import training as kit
from testkit.ranks import KINDS, Ranks, each_scenario, scenarios_in
from testkit.stock import stock_collection

GROUP, STEPS = 2, 7


def build(setup, stock=False, fused_params=None, **options):
    torch.manual_seed(kit.rank() % GROUP)
    module = kit.Model()
    options.update(
        device=setup.device,
        sharding_group_size=GROUP,
        plan=kit.make_plan(module, GROUP, setup.device),
        sharders=kit.make_sharders(**(fused_params or {})),
    )
    model = (stock_collection if stock else ModelParallel2D)(module, **options)
    return kit.PlainLoop(model, kit.dense_optimizer(model), setup.device)


def compare(setup, ours, plain, after_step, **options):
    pipeline = TrainPipeline(ours.model, ours.optimizer, setup.device, **setup.options, **options)
    batches = kit.make_batches(STEPS)
    outputs = list(pipeline.train(batches))
    kit.assert_same(outputs, plain.train(batches, after_step=after_step))
    assert pipeline.report().overlapped == {"bags": "batch.ids"}
    assert pipeline.report().graph_replays == (STEPS - 3 if setup.device.type == "cuda" else 0)
    return pipeline, batches


def check_touched_rows_sync_equals_a_dense_one(setup):
    plain = build(setup, sync_every=2, touched_rows=False)
    pipeline, batches = compare(setup, build(setup, sync_every=2), plain, plain.model.maybe_sync)
    count = 2 + kit.rank()
    kit.assert_same(pipeline.evaluate(batches[:count]), plain.evaluate(batches)[:count])


def check_fully_sharded_tables(setup):
    plain = build(setup, touched_rows=False)
    compare(setup, build(setup, fully_sharded=True), plain, plain.model.sync)


def check_a_stock_collection_is_synced(setup):
    plain = build(setup, stock=True)
    compare(setup, build(setup, stock=True), plain, plain.model.sync)


def check_a_stock_collection_with_replica_sync(setup):
    ours, plain = build(setup, stock=True), build(setup, stock=True)
    compare(setup, ours, plain, plain.model.sync, replica_sync=ReplicaSync(ours.model))


def check_our_kernels_sync_and_report_every_step(setup):
    loops, events = [], ([], [])
    configs = [StatsReporterConfig(1, [each.append]) for each in events]
    for config, touched_rows in zip(configs, (True, False), strict=True):
        fused_params = {"stats_reporter_config": config}
        loops.append(build(setup, fused_params=fused_params, touched_rows=touched_rows))
        assert recsys_kernels.accelerate(loops[-1].model).switched
    compare(setup, *loops, loops[1].model.sync)
    assert all(config.flush() for config in configs)
    counted = ("tbe.ids", "tbe.distinct_rows")
    ours, plain = (
        sorted((e.step, e.name, e.tables, e.value) for e in each if e.name in counted)
        for each in events
    )
    assert ours == plain
    assert {step for step, *_ in ours} == set(range(1, STEPS + 1))


@pytest.fixture(scope="module", params=KINDS)
def ranks(request):
    with Ranks(request.param, 2 * GROUP) as ranks:
        yield ranks


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": ranks.kind == "cuda"})
