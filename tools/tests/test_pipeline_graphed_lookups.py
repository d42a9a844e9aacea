"""recsys-kernels' lookups go inside the CUDA graph, which gloo ranks simulate."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recsys_kernels
from recsys_kernels import _engine
from recsys_kernels._triton import tiles
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from recsys_sharding import ModelParallel2D
from testkit import training as kit
from testkit.logs import logged
from testkit.ranks import each_scenario, ranks_fixture, run_once, scenarios_in

WORLDS = [
    ("cpu", 1),
    ("cpu", 2),
    *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (1, 2, 4)),
]


class Twice(kit.Model):
    def embed(self, batch):
        return super().embed(batch) + super().embed(batch).tanh()


def with_lengths(batch, low, high, weighted=False, rows=kit.ROWS):
    generator = torch.Generator().manual_seed(int(batch.tag) + 100 * kit.rank())
    lengths = torch.randint(low, high + 1, batch.ids.lengths().shape, generator=generator)
    values = torch.randint(-1, rows, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    batch.ids = KeyedJaggedTensor(kit.KEYS, values, weights, lengths.int())
    return batch


def pair(setup, kind=kit.Model, accelerate=True, stats=(None, None), places=None, **options):
    loops = []
    for config in stats:
        params = config and {"stats_reporter_config": config}
        model, optimizer = setup.build(kind, fused_params=params, **(places or {}))
        if accelerate:
            assert not recsys_kernels.accelerate(model).skipped
        loops.append(kit.PlainLoop(model, optimizer, setup.device))
    ours, plain = loops
    pipeline = TrainPipeline(ours.model, ours.optimizer, setup.device, cuda_graphs=True, **options)
    return pipeline, ours.model, plain


def compare(pipeline, plain, batches, lookups_in_graph):
    kit.assert_same(pipeline.train(batches), plain.train(batches))
    report = pipeline.report()
    assert (report.why_no_graph, report.lookups_in_graph) == (None, lookups_in_graph), report


def check_training_and_evaluation(setup):
    pipeline, _, plain = pair(setup)
    for first in (0, 20):
        compare(pipeline, plain, kit.make_batches(8, first), True)
        held_out = kit.make_batches(6, first + 10)
        kit.assert_same(pipeline.evaluate(held_out), plain.evaluate(held_out))
        assert "lookups included" in str(pipeline.report())


def check_a_learning_rate_schedule_and_a_loaded_checkpoint(setup):
    pipeline, model, plain = pair(setup)
    batches, outputs, expected = kit.make_batches(10), [], []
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
    weights = [each.module.bags.embedding_bags["b"].weight for each in (model, plain.model)]
    for first, trains in ((0, True), (10, False), (20, True)):
        for weight in weights:
            weight.requires_grad_(trains)
        before = weights[0].detach().clone()
        kit.assert_same(*(loop.train(kit.make_batches(8, first)) for loop in (pipeline, plain)))
        assert torch.equal(weights[0], before) != trains


def check_one_module_called_twice_under_autocast(setup):
    pipeline, _, plain = pair(setup, Twice, autocast=torch.bfloat16)
    kit.assert_same(
        pipeline.train(kit.make_batches(7)), plain.train(kit.make_batches(7), torch.bfloat16)
    )
    assert pipeline.report().lookups_in_graph


def check_counts_that_fall_to_none_and_jump_on_one_rank(setup):
    pipeline, _, plain = pair(setup)
    batches = kit.make_batches(12)
    with_lengths(batches[5], 0, 0)
    if kit.rank() == 0:
        with_lengths(batches[7], 50, 60)
    with_lengths(batches[9], 0, 8)
    compare(pipeline, plain, batches, True)
    report = pipeline.report()
    assert (report.graph_replays, report.graph_captures, report.outside_graph) == (9, 2, {})


def check_weights_padding_and_out_of_range_ids_under_each_sharding(setup):
    class Weighted(kit.Model):
        def __init__(self):
            super().__init__()
            tables = self.bags.embedding_bag_configs()
            self.bags = EmbeddingBagCollection(
                tables, is_weighted=True, device=torch.device("meta")
            )

    last, fused = dist.get_world_size() - 1, {"compute_kernel": "fused"}
    split = {
        "a": sharding_plan.column_wise([0, last], **fused),
        "c": sharding_plan.row_wise(**fused),
    }
    together = dict.fromkeys("abc", sharding_plan.table_wise(last, **fused))  # Others have none.
    for kind, places in ((Weighted, split), (kit.Model, together)):
        pipeline, _, plain = pair(setup, kind, places=places)
        batches = [with_lengths(each, 1, 5, True, 2 * kit.ROWS) for each in kit.make_batches(8)]
        compare(pipeline, plain, batches, True)


def check_sequences_are_looked_up_in_the_graph(setup):
    class Sequences(kit.Model):
        def __init__(self):
            super().__init__()
            tables = [
                EmbeddingConfig(kit.ROWS, kit.WIDTH, name, feature_names=list(features))
                for name, features in {"s": "s", "t": "ac", "u": "cb"}.items()
            ]
            self.sequence = EmbeddingCollection(tables, device=torch.device("meta"))

        def embed(self, batch):
            sequences = self.sequence(batch.ids)
            rows = sum(sequences[key].to_padded_dense(6).tanh() for key in sequences.keys())  # noqa: SIM118
            positions = torch.arange(1, 7, device=rows.device)[:, None]
            return super().embed(batch) + (rows / positions).sum(1).repeat(1, 3)

    last, fused = dist.get_world_size() - 1, {"compute_kernel": "fused"}
    places = {
        "t": sharding_plan.table_wise(last, **fused),
        "u": sharding_plan.column_wise([0, last], **fused),
    }
    pipeline, _, plain = pair(setup, Sequences, places=places, pad_sequences=True)
    batches = [with_lengths(each, 0, 4) for each in kit.make_batches(11)]
    with_lengths(batches[5], 0, 0)
    with_lengths(batches[7], 20, 30)
    compare(pipeline, plain, batches, True)
    report = pipeline.report()
    assert (report.graph_replays, report.graph_captures) == (8, 2)
    assert report.outside_graph == {}
    kit.assert_same(pipeline.evaluate(batches[:6]), plain.evaluate(batches[:6]))


def check_ranks_that_change_batch_size_or_state_at_different_steps(setup):
    # Gloo cannot sum split rows for batches of unequal size.
    places = {"b": sharding_plan.table_wise(0, compute_kernel="fused")}
    pipeline, model, plain = pair(setup, places=places if setup.device.type == "cpu" else None)
    sizes = [9 if kit.rank() == 0 and tag % 2 else 6 for tag in range(16)]
    batches, outputs = [kit.make_batch(*each) for each in enumerate(sizes)], []
    for step, output in enumerate(pipeline.train(batches)):
        outputs.append(output)
        if step == 7 and kit.rank() == dist.get_world_size() - 1:
            model.module.note = "changed"
    kit.assert_same(outputs, plain.train(batches))
    assert pipeline.report().lookups_in_graph
    assert pipeline.report().graph_captures == 4


def check_an_evaluation_in_which_ranks_run_out(setup):
    pipeline, _, plain = pair(setup)
    batches = kit.make_batches(9)
    count = 5 if kit.rank() else 9
    kit.assert_same(pipeline.evaluate(batches[:count]), plain.evaluate(batches)[:count])
    assert pipeline.report().lookups_in_graph


def check_replicas_under_model_parallel_2d(setup):
    size = max(dist.get_world_size() // 2, 1)

    def build(**options):
        torch.manual_seed(kit.rank())
        module = kit.Model()
        plan, sharders = kit.make_plan(module, size, setup.device), kit.make_sharders()
        model = ModelParallel2D(
            module,
            device=setup.device,
            sharding_group_size=size,
            plan=plan,
            sharders=sharders,
            **options,
        )
        assert not recsys_kernels.accelerate(model).skipped
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        keyed = KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, 0.05))
        return model, CombinedOptimizer([model.fused_optimizer, keyed]), setup.device

    # Touched rows are recorded by the graph only if CUDA says that it is capturing.
    for options in [
        {"touched_rows": False},
        *[{}, {"sync_every": 2}] * (setup.device.type == "cuda"),
    ]:
        ours, plain, batches = (
            build(**options),
            kit.PlainLoop(*build(**options)),
            kit.make_batches(9),
        )
        pipeline = TrainPipeline(*ours, cuda_graphs=True)
        kit.assert_same(
            pipeline.train(batches), plain.train(batches, after_step=plain.model.maybe_sync)
        )
        report = pipeline.report()
        assert (report.lookups_in_graph, report.outside_graph) == (True, {}), report


def check_a_hook_that_is_added_later_runs(setup):
    pipeline, model, plain = pair(setup)
    compare(pipeline, plain, kit.make_batches(6), True)
    calls = []
    if kit.rank() == 0:
        model.module.bags._lookups[0].register_forward_hook(lambda *_: calls.append(None))
    compare(pipeline, plain, kit.make_batches(6), False)
    assert len(calls) == (0 if kit.rank() else 6)
    assert ("another rank" if kit.rank() else "hooks") in pipeline.report().outside_graph["bags"]


def check_a_replayable_hook_that_is_added_later_is_captured(setup):
    class Counting:
        is_replayable = True
        calls = torch.zeros((), device=setup.device)

        def __call__(self, *_):
            self.calls.add_(1)

    pipeline, model, _ = pair(setup)
    for step, _ in enumerate(pipeline.train(kit.make_batches(9))):
        if step == 4:
            model.module.bags._lookups[0].register_forward_pre_hook(Counting())
    assert (Counting.calls, pipeline.report().lookups_in_graph) == (4, True)


def check_an_out_of_range_id_in_a_replay_logs_a_warning(setup):
    pipeline, _, _ = pair(setup)
    batches = kit.make_batches(5) + [with_lengths(kit.make_batch(5), 2, 2)] * 2
    batches[-1].ids.values().add_(10 * kit.ROWS)
    with mock.patch.object(_engine, "_has_warned", False), logged("recsys_kernels") as records:
        for output in pipeline.train(batches):
            output["loss"].item()
    assert pipeline.report().lookups_in_graph
    assert sum("outside its table" in record.getMessage() for record in records) == 1


def check_stats_are_those_of_a_plain_loop(setup):
    def counts(events):
        return sorted((e.step, e.name, e.tables, e.unit == "ms" or e.value) for e in events)

    for kind, interval, full_replays in (
        (kit.Model, 1, []),
        (kit.Model, 4, [5, 6, 7, 9, 10, 11]),
        (Twice, 5, [4, 6, 7, 9, 11, 12]),
    ):
        ours, theirs = [], []
        configs = [StatsReporterConfig(interval, [events.append]) for events in (ours, theirs)]
        pipeline, _, plain = pair(setup, kind, stats=configs)
        outputs, full = [], []
        for step, output in enumerate(pipeline.train(kit.make_batches(12)), 1):
            outputs.append(output)
            full += [step] * pipeline.report().lookups_in_graph
        kit.assert_same(outputs, plain.train(kit.make_batches(12)))
        assert (full, pipeline.report().graph_replays) == (full_replays, 9)
        assert all(config.flush() for config in configs)
        assert counts(ours) == counts(theirs)
        assert any(event.name == "tbe.ids" for event in ours)


def check_fbgemms_kernels_stay_outside(setup):
    pipeline, _, plain = pair(setup, accelerate=False)
    compare(pipeline, plain, kit.make_batches(6), False)


ranks = ranks_fixture(WORLDS)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


def sequences_that_sort_beside_their_copy(setup):
    with mock.patch.object(tiles, "sorts_beside_copy", return_value=True) as rule:
        check_sequences_are_looked_up_in_the_graph(setup)
    assert rule.called


@pytest.mark.gpu
def test_the_graph_holds_the_second_stream_of_a_wide_sequence():
    scenario = sequences_that_sort_beside_their_copy
    run_once("cuda", 1, kit.run_scenario, scenario, {"cuda_graphs": True})
