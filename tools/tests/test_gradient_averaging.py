"""On our kernels `ModelParallel2D` trains as 1D sharding does, and syncs need not wait."""

import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import comm_ops, sharding_plan

from recsys_kernels import accelerate, defer_updates
from recsys_pipeline import _step
from recsys_sharding import fused_params, load_checkpoint, save_checkpoint
from recsys_sharding._sync.exchange import RowExchange
from testkit import training as kit
from testkit.ranks import each_scenario, ranks_fixture, run_once, scenarios_in

from . import exact_kit as exact

WORLDS = [("cpu", 4), ("cpu", 3), pytest.param(("cuda", 4), marks=pytest.mark.gpu)]
GRADIENTS = {"average": "gradients"}


def group_size():
    return dist.get_world_size() // 2


def decaying_optimizer(setup):
    """An optimizer that would move a row if it were given a gradient of zero."""
    if setup.device.type == "cuda":
        return fused_params(optimizer="adam", weight_decay=0.1)
    return fused_params(weight_decay=0.1, weight_decay_mode="decouple")


def sparse_batches(count):
    """Few ids, with padding, and none of row 0, which a wrong reading of padding would train."""
    batches = kit.make_batches(count, size=2)
    for batch in batches:
        values = batch.ids.values().clamp(min=1)
        batch.ids = kit.with_values(batch.ids, values.masked_fill(values % 16 < 3, -1))
    return batches


def train_without_waiting(pipeline, batches):
    """Only the first sync of a pass may read what a step has written."""
    real = RowExchange._agreement_stream
    with mock.patch.object(RowExchange, real.__name__, autospec=True, side_effect=real) as spy:
        list(pipeline.train(batches))
    first, *later = (is_early for (_, is_early), _ in spy.call_args_list)
    assert (first, set(later)) == (False, {True})


def check_any_number_of_replicas_equals_fbgemm_in_1d(setup):
    world = dist.get_world_size()
    plain = exact.build(setup, ours=False, kind=exact.WithSequence)
    # A few rows are listed, more are masked, and then the tables are crowded.
    batches = [kit.make_batch(*each) for each in enumerate((1, 6, 40, 2))]
    plain.train(batches)
    for size in sorted({1, group_size(), world}):
        ours = exact.build(setup, size, kind=exact.WithSequence)
        ours.train(batches, after_step=ours.model.maybe_sync)
        exact.assert_same_state(ours, plain)


def check_the_pipeline_finds_exactly_the_rows_a_step_early(setup):
    fused, batches = decaying_optimizer(setup), sparse_batches(11)
    for accumulate in (1, 3):
        ours, plain = (
            exact.build(setup, group_size(), fused=fused),
            exact.build(setup, fused=fused),
        )
        for loop in (ours, plain):
            loop.model.module.bags.embedding_bags["c"].weight.requires_grad_(False)
        pipeline = exact.pipeline_of(ours, setup, accumulate=accumulate)
        train_without_waiting(pipeline, batches)
        plain.train(exact.in_groups(batches, accumulate))
        exact.assert_same_state(ours, plain, 1e-4)
        report = pipeline.report()
        assert report.lookups_in_graph
        assert list(report.outside_graph) == ["optimizer"] * (accumulate > 1)


class ChangingIds(kit.Model):
    """At some steps it looks up other ids than the batch's, or ignores what it has looked up."""

    def embed(self, batch):
        ids = batch.ids
        if int(batch.tag) == 3:
            ids = KeyedJaggedTensor(kit.KEYS, (ids.values() + 7) % kit.ROWS, lengths=ids.lengths())
        pooled = self.bags(ids).values()
        return pooled.detach() if int(batch.tag) == 5 else pooled


def check_announced_ids_that_are_not_trained_change_no_result(setup):
    options = {"kind": ChangingIds, "fused": decaying_optimizer(setup)}
    batches, eager = sparse_batches(8), kit.Setup(setup.device)
    for average in ("gradients", "weights"):
        ours, plain = (exact.build(setup, group_size(), average=average, **options) for _ in "ab")
        list(exact.pipeline_of(ours, eager).train(batches))
        plain.train(batches, after_step=plain.model.sync)
        exact.assert_same_state(ours, plain, 1e-6)


def check_early_rows_average_the_weights_as_a_dense_sync_does(setup):
    for accumulate, sync_every in ((1, 2), (2, 1)):
        options = {"sync_every": sync_every, "average": "weights"}
        ours = exact.build(setup, group_size(), **options)
        plain = exact.build(setup, group_size(), **options, touched_rows=False)
        batches = sparse_batches(8)
        train_without_waiting(exact.pipeline_of(ours, setup, accumulate=accumulate), batches)
        plain.train(exact.in_groups(batches, accumulate), after_step=plain.model.maybe_sync)
        exact.assert_same_state(ours, plain)


class LookingUpTwice(exact.Model):
    def embed(self, batch):
        return super().embed(batch) * super().embed(batch).cos()


def check_each_pass_is_applied_before_the_next_however_rarely_the_program_syncs(setup):
    batches, eager = kit.make_batches(7), kit.Setup(setup.device)
    ours = exact.build(setup, group_size(), kind=LookingUpTwice, touched_rows=False)
    plain = exact.build(setup, kind=LookingUpTwice)
    found, expected = [], []
    for loop, outputs in ((ours, found), (plain, expected)):
        outputs += loop.train(batches[:2])
        with torch.inference_mode():
            outputs.append(loop.model.module(batches[2].to(setup.device))[1])
        outputs += loop.train(batches[3:5])
    ours.model.sync()
    found += exact.pipeline_of(ours, eager).train(batches)
    expected += plain.train(batches)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    exact.assert_same_state(ours, plain, 1e-4)


def check_the_update_uses_the_rate_that_1d_sharding_would(setup):
    for options in ({}, GRADIENTS):
        loops = exact.build(setup, group_size(), **options), exact.build(setup)
        for loop in loops:
            fused = loop.model.fused_optimizer
            for batch in kit.make_batches(3):
                loss, _ = loop.model(batch.to(setup.device))
                fused.zero_grad()  # It passes the rate to the TBEs, too late for this pass.
                loss.backward()
                for passes_rate in (True, False):
                    for group in fused.param_groups:
                        group["lr"] *= 0.5
                    if passes_rate:
                        fused.step()
                if loop is loops[0]:
                    loop.model.maybe_sync()
        exact.assert_same_state(*loops)


def check_replicas_may_take_different_numbers_of_steps_between_syncs(setup):
    ours = exact.build(setup, 1, fused=fused_params(optimizer="exact_sgd", learning_rate=1))
    name, world = "bags.embedding_bags.a.weight", dist.get_world_size()
    expected = exact.whole_state(ours.model)[name]
    ids = KeyedJaggedTensor(list("abc"), torch.tensor([5]), lengths=torch.tensor([1, 0, 0]))
    for _ in range(kit.rank()):
        ours.model.module.bags(ids.to(setup.device))["a"].sum().backward()
    for group in ours.model.fused_optimizer.param_groups:
        group["lr"] = 100
    ours.model.fused_optimizer.step()
    ours.model.sync()
    expected[5] -= sum(range(world)) / world
    torch.testing.assert_close(exact.whole_state(ours.model)[name], expected)


def check_tables_on_fbgemm_average_weights_beside_accelerated_ones(setup):
    def some_on_ours(size):
        loop = exact.build(setup, size, ours=False, kind=exact.WithSequence, fused=sgd)
        loop.train(batches[:1])  # On FBGEMM, and not synced before the switch.
        accelerate(loop.model.module.bags)
        return loop

    # Under SGD the two ways agree, as long as every step is synced.
    sgd, batches = fused_params(optimizer="exact_sgd"), kit.make_batches(7)
    ours, plain = some_on_ours(group_size()), some_on_ours(None)
    ours.model.sync()
    train_without_waiting(exact.pipeline_of(ours, kit.Setup(setup.device)), batches[1:])
    plain.train(batches[1:])
    exact.assert_same_state(ours, plain)


def check_a_save_keeps_rows_and_state_that_one_replica_wrote_through_data(setup):
    for options in ({}, {"average": "weights"}, {"ours": False}):
        ours, world = exact.build(setup, 1, **options), dist.get_world_size()
        expected = exact.whole_state(ours.model)
        weight, state = "bags.embedding_bags.a.weight", "bags.embedding_bags.b.weight"
        [momentum] = ours.model.fused_optimizer.state_dict()["state"][state].values()
        if kit.rank() == world - 1:
            ours.model.module.bags.embedding_bags["a"].weight.data[7].neg_()
            momentum.local_tensor().data[3] = world
        expected[weight][7] *= (world - 2) / world
        expected[f"{state}.b.momentum1"][3] = 1
        ours.model.state_dict()
        torch.testing.assert_close(exact.whole_state(ours.model), expected)


def check_a_load_replaces_an_update_that_was_waiting(setup):
    ours, saved = exact.build(setup, group_size()), exact.build(setup, group_size())
    ours.train(kit.make_batches(1))
    ours.model.load_state_dict(saved.model.state_dict())
    found, expected = (exact.whole_state(loop.model, False) for loop in (ours, saved))
    torch.testing.assert_close(found, expected)


def check_a_deferred_step_averages_and_a_sync_leaves_it_to_its_owner(setup):
    ours, plain = exact.build(setup, group_size(), **GRADIENTS), exact.build(setup, ours=False)
    updates, batches = defer_updates(ours.model), kit.make_batches(6)
    for number, batch in enumerate(batches):
        ours.model(batch.to(setup.device))[0].backward()
        if number in (0, 3):
            ours.model.sync()
        if number % 2:
            updates.scale_gradients(0.5)
            updates.step()
            updates.zero_grad()
            assert ours.model.maybe_sync().rows > 0 or number == 3
    plain.optimizer.param_groups[0]["lr"] = 0
    plain.train(exact.in_groups(batches, 2))
    exact.assert_same_state(ours, plain)


def check_a_deferred_step_applies_a_pass_that_only_another_replica_has_had(setup):
    ours = exact.build(setup, 1, fused=fused_params(optimizer="exact_sgd", learning_rate=1))
    updates, weight = defer_updates(ours.model), ours.model.module.bags.embedding_bags["a"].weight
    expected = weight[5].detach() - 1 / dist.get_world_size()
    ids = KeyedJaggedTensor(list("abc"), torch.tensor([5]), lengths=torch.tensor([1, 0, 0]))
    ours.model.sync()
    if kit.rank() == 0:
        ours.model.module.bags(ids.to(setup.device))["a"].sum().backward()
    updates.step()
    torch.testing.assert_close(weight[5], expected)


def check_replicas_round_alike_and_sync_a_table_that_is_written_to(setup):
    torch.manual_seed(kit.rank())
    ours = exact.build(setup, 1, precision=DataType.FP16, **GRADIENTS)
    torch.manual_seed(kit.rank())
    before = exact.whole_state(ours.model)
    ours.train(kit.make_batches(2), after_step=ours.model.sync)
    name = "bags.embedding_bags.a.weight"
    assert not torch.equal(exact.whole_state(ours.model)[name], before[name])
    torch.nn.init.constant_(ours.model.module.bags.embedding_bags["a"].weight, kit.rank())
    assert ours.model.sync().dense_tables
    assert (exact.whole_state(ours.model)[name] == (dist.get_world_size() - 1) / 2).all()
    ours.train(kit.make_batches(1))  # Its update waits for a sync, which saving does.
    assert len(exact.whole_state(ours.model)[name].unique()) > 1


def check_a_checkpoint_holds_the_waiting_update_and_training_goes_on_from_it(setup):
    ours, resumed = (exact.build(setup, size, **GRADIENTS) for size in (group_size(), 1))
    plain, batches = exact.build(setup, ours=False), kit.make_batches(3)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        ours.train(batches[:1])
        save_checkpoint(ours.model, folder[0], optimizer=ours.optimizer)
        load_checkpoint(resumed.model, folder[0], optimizer=resumed.optimizer)
        dist.barrier()
    moved = []
    resumed.train(batches[1:], after_step=lambda: moved.append(resumed.model.maybe_sync()))
    plain.train(batches)
    exact.assert_same_state(resumed, plain)
    assert not any(stats.dense_tables for stats in moved)


def check_averaging_gradients_moves_no_more_bytes_than_averaging_weights(setup):
    optimizers = ["exact_sgd", "exact_rowwise_adagrad", "exact_adagrad"]
    for optimizer in optimizers + ["adam"] * (setup.device.type == "cuda"):
        moved = {"weights": [], "gradients": []}
        for average, sizes in moved.items():
            loop = exact.build(setup, 1, fused=fused_params(optimizer=optimizer), average=average)
            for size in (1, 6, 200):
                loop.train([kit.make_batch(0, size)])
                sizes.append(loop.model.sync().nbytes)
        most = {"exact_adagrad": 0.65, "adam": 0.45}.get(optimizer, 1)
        assert all(g <= most * w for w, g in zip(*moved.values(), strict=True)), (optimizer, moved)


def check_the_gradient_has_the_size_that_it_has_in_1d_at_the_clamp_and_the_step(setup):
    fused = {"gradient_clipping": True, "max_gradient": 0.002}
    for divides in (True, False):
        with mock.patch.object(comm_ops, "GRADIENT_DIVISION", divides):
            loops = exact.build(setup, group_size(), fused=fused), exact.build(setup, fused=fused)
            norms = []
            for loop in loops:
                updates = defer_updates(loop.model)
                loop.train(kit.make_batches(2), after_step=getattr(loop.model, "sync", None))
                norms.append(updates.grad_norm())
                updates.step()
        torch.testing.assert_close(*norms)
        exact.assert_same_state(*loops)


def check_unsupported_options_are_refused_on_every_rank(setup):
    for options in ({"sync_every": 2}, {"fully_sharded": True}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}=.* needs average='weights'"):
            exact.build(setup, 1, **options, **GRADIENTS)
    with pytest.raises(ValueError, match="'weights' or 'gradients', not 'grads'"):
        exact.build(setup, 1, average="grads")
    places = dict.fromkeys("abc", sharding_plan.table_wise(0, compute_kernel="fused"))
    stock = exact.build(setup, group_size(), ours=False, places=places, **GRADIENTS)
    with pytest.raises(ValueError, match=r"needs tables \['a', 'b', 'c'\] on recsys-kernels"):
        stock.train(kit.make_batches(1))


def check_a_job_that_started_with_few_hardware_queues_is_warned_once(setup):
    pipeline = exact.pipeline_of(exact.build(setup, group_size()), setup)
    with mock.patch.object(_step, "_warn_of_few_hardware_queues") as warn:
        list(pipeline.train(kit.make_batches(6)))
    assert warn.called
    for environment, warnings in (({"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, 0), ({}, 1)):
        _step._warn_of_few_hardware_queues.cache_clear()
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch("torch.cuda.is_initialized", return_value=True),
            mock.patch.object(_step, "one_time_logger") as logger,
        ):
            for _ in range(2):
                _step._warn_of_few_hardware_queues()
        assert logger().warning.call_count == warnings


def no_sync_waits_for_its_step(setup):
    for average, graphs in (("weights", True), ("gradients", True), ("gradients", False)):
        ours = exact.build(setup, group_size(), average=average)
        pipeline = exact.pipeline_of(ours, kit.Setup(setup.device, {"cuda_graphs": graphs}))
        outputs = pipeline.train([kit.make_batch(0) for _ in range(13)])
        for _ in range(8):
            next(outputs)
        torch.cuda.synchronize()
        dist.barrier()
        torch.cuda._sleep(10_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        next(outputs)
        assert not busy.query(), (average, graphs)
        # A write that only the spot check sees is averaged a sync late.
        for table in ours.model.module.bags.parameters():
            table.data.add_(kit.rank())
        list(outputs)
        exact.whole_state(ours.model)


ranks = ranks_fixture(WORLDS)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


@pytest.mark.gpu
def test_no_sync_waits_for_its_step(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # As the docs ask of such a job.
    run_once("cuda", 4, kit.run_scenario, no_sync_waits_for_its_step, {})
