"""On one GPU, recsys-kernels' lookups go inside the CUDA graph whenever that changes nothing."""

import sys

import pytest
import torch
from torchrec import KeyedJaggedTensor

import recsys_kernels
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from testkit import training as kit
from testkit.ranks import Ranks, each_scenario, scenarios_in

pytestmark = pytest.mark.gpu


class Twice(kit.Model):
    def embed(self, batch):
        return super().embed(batch) + super().embed(batch).tanh()


def fixed_counts(count, first=0):
    """Each feature has 12 ids in every batch, though its bags' lengths vary."""
    batches = kit.make_batches(count, first)
    for batch in batches:
        generator = torch.Generator().manual_seed(int(batch.tag))
        lengths = torch.cat([torch.randperm(6, generator=generator) % 3 + 1 for _ in kit.KEYS])
        values = torch.randint(kit.ROWS, (int(lengths.sum()),), generator=generator)
        batch.ids = KeyedJaggedTensor(kit.KEYS, values, lengths=lengths.int())
    return batches


def pair(setup, kind=kit.Model, accelerate=True, stats=(None, None), **options):
    loops = []
    for config in stats:
        params = config and {"stats_reporter_config": config}
        model, optimizer = setup.build(kind, fused_params=params)
        if accelerate:
            assert not recsys_kernels.accelerate(model).skipped
        loops.append(kit.PlainLoop(model, optimizer, setup.device))
    ours, plain = loops
    pipeline = TrainPipeline(ours.model, ours.optimizer, setup.device, cuda_graphs=True, **options)
    return pipeline, ours.model, plain


def compare(pipeline, plain, batches, lookups_in_graph):
    kit.assert_same(pipeline.train(batches), plain.train(batches))
    report = pipeline.report()
    assert (report.why_no_graph, report.lookups_in_graph) == (None, lookups_in_graph)


def check_training_and_evaluation(setup):
    pipeline, _, plain = pair(setup)
    for first in (0, 20):
        compare(pipeline, plain, fixed_counts(8, first), True)
        held_out = fixed_counts(6, first + 10)
        kit.assert_same(pipeline.evaluate(held_out), plain.evaluate(held_out))
        assert "lookups included" in str(pipeline.report())


def check_a_learning_rate_schedule_and_a_loaded_checkpoint(setup):
    pipeline, model, plain = pair(setup)
    batches, outputs, expected = fixed_counts(10), [], []
    for step, output in enumerate(pipeline.train(batches)):
        outputs.append(output)
        expected += plain.train([batches[step]])
        for each in (model, plain.model):
            for group in each.fused_optimizer.param_groups:
                group["lr"] = 0.1 * (step + 1)
            each.fused_optimizer.step()
            if step == 6:
                each.load_state_dict(setup.build()[0].state_dict())
    kit.assert_same(outputs, expected)
    assert pipeline.report().lookups_in_graph


def check_a_table_is_frozen_and_unfrozen_between_steps(setup):
    pipeline, model, plain = pair(setup)
    weights = [next(each.module.bags.parameters()) for each in (model, plain.model)]
    for first, trains in ((0, True), (10, False), (20, True)):
        for weight in weights:
            weight.requires_grad_(trains)
        before = weights[0].detach().clone()
        kit.assert_same(*(loop.train(fixed_counts(8, first)) for loop in (pipeline, plain)))
        assert torch.equal(weights[0], before) != trains


def check_one_module_called_twice_under_autocast(setup):
    pipeline, _, plain = pair(setup, Twice, autocast=torch.bfloat16)
    kit.assert_same(pipeline.train(fixed_counts(7)), plain.train(fixed_counts(7), torch.bfloat16))
    assert pipeline.report().lookups_in_graph


def check_counts_that_begin_to_vary(setup):
    pipeline, _, plain = pair(setup)
    compare(pipeline, plain, fixed_counts(6) + kit.make_batches(3) + fixed_counts(2), False)
    assert pipeline.report().graph_replays == 8


def check_a_hook_that_is_added_later_runs(setup):
    pipeline, model, plain = pair(setup)
    compare(pipeline, plain, fixed_counts(6), True)
    calls = []
    kernel = model.module.bags._lookups[0]._emb_modules[0].emb_module
    kernel.register_forward_hook(lambda *_: calls.append(None))
    compare(pipeline, plain, fixed_counts(6), False)
    assert len(calls) == 6


def check_stats_are_those_of_a_plain_loop(setup):
    def counts(events):
        return sorted((e.step, e.name, e.tables, e.unit == "ms" or e.value) for e in events)

    for kind, interval, replays_whole in (
        (kit.Model, 1, []),
        (kit.Model, 4, [5, 6, 7, 9, 10, 11]),
        (Twice, 5, [4, 6, 7, 9, 11, 12]),
    ):
        ours, theirs = [], []
        configs = [StatsReporterConfig(interval, [events.append]) for events in (ours, theirs)]
        pipeline, _, plain = pair(setup, kind, stats=configs)
        outputs, whole = [], []
        for step, output in enumerate(pipeline.train(fixed_counts(12)), 1):
            outputs.append(output)
            whole += [step] * pipeline.report().lookups_in_graph
        kit.assert_same(outputs, plain.train(fixed_counts(12)))
        assert (whole, pipeline.report().graph_replays) == (replays_whole, 9)
        assert all(config.flush() for config in configs)
        assert counts(ours) == counts(theirs)
        assert {e.value for e in ours if e.name == "tbe.ids"} == {12}


def check_fbgemms_kernels_stay_outside(setup):
    pipeline, _, plain = pair(setup, accelerate=False)
    compare(pipeline, plain, fixed_counts(6), False)


@pytest.fixture(scope="module")
def ranks():
    with Ranks("cuda", 1) as ranks:
        yield ranks


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {})
