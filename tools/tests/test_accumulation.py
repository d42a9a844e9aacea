"""Deferred tables in sharded models, and the pipeline's `accumulate` and `clip_tables`.

The references are FBGEMM on the joined batches, and plain PyTorch on all ranks' batches.
"""

import gc
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan

from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
from recsys_pipeline import TrainPipeline
from recsys_pipeline._graphs.snapshot import Snapshot
from recsys_sharding import fused_params
from testkit import training as kit
from testkit.ranks import Ranks, each_scenario, scenarios_in

from . import exact_kit as exact

WORLDS = [
    ("cpu", 2, False),
    ("cpu", 2, True),
    *(pytest.param(("cuda", n, True), marks=pytest.mark.gpu) for n in (1, 2)),
]
SGD = fused_params(optimizer="exact_sgd", learning_rate=0.05)
FUSED = {"compute_kernel": "fused"}


def check_groups_equal_joined_batches_with_a_short_last_one_and_uneven_ranks(setup):
    for places in (None, {"a": sharding_plan.data_parallel()}):
        ours, plain = (exact.build(setup, ours=each, places=places) for each in (True, False))
        pipeline = exact.pipeline_of(ours, setup, accumulate=3)
        for count in (11, 7):
            batches = kit.make_batches(count + kit.rank())
            assert kit.tags(pipeline.train(batches)) == list(range(count))
            plain.train(exact.in_groups(batches[:count], 3))
            exact.assert_same_state(ours, plain)
        if setup.options["cuda_graphs"] and not places:
            report = pipeline.report()
            assert (report.lookups_in_graph, list(report.outside_graph)) == (True, ["optimizer"])
        # Between groups the model is as it was: its backward updates the tables.
        for loop in (ours, plain):
            loop.train(kit.make_batches(1))
        exact.assert_same_state(ours, plain)


def check_a_group_takes_one_all_reduce(setup):
    def counting(calls, bucket):
        calls.append(len(outputs))
        return allreduce_hook(None, bucket)

    ours, calls, outputs = exact.build(setup), [], []
    ours.model._dmp_wrapped_module.register_comm_hook(calls, counting)
    outputs.extend(exact.pipeline_of(ours, setup, accumulate=4).train(kit.make_batches(10)))
    # TorchRec's DDP all-reduces in its first two passes, even inside a group.
    assert calls == [0, 1, 3, 7, 9]


def check_an_evaluation_inside_a_group_loses_nothing_and_a_checkpoint_is_refused(setup):
    fused = fused_params(optimizer="adam") if setup.device.type == "cuda" else None
    ours, plain = (exact.build(setup, ours=each, fused=fused) for each in (True, False))
    pipeline, batches = exact.pipeline_of(ours, setup, accumulate=3), kit.make_batches(11)
    iterator = iter(batches)
    for step in range(1, 9):
        pipeline.progress(iterator)
        if step in (3, 7):
            assert len(list(pipeline.evaluate(kit.make_batches(5, 20)))) == 5
        if step % 3:
            with pytest.raises(RuntimeError, match=r"would lose the gradients.*finish_group"):
                ours.model.state_dict()
        else:
            ours.model.state_dict()
    pipeline.finish_group()
    pipeline.finish_group()
    assert kit.tags(pipeline.train(iterator)) == [8, 9, 10]
    plain.train(exact.in_groups(batches[:8], 3) + exact.in_groups(batches[8:], 3))
    exact.assert_same_state(ours, plain, 1e-4)


def check_a_group_that_is_finished_early_averages_data_parallel_tables_too(setup):
    places, batches = {"a": sharding_plan.data_parallel()}, kit.make_batches(9)
    ours, plain = (exact.build(setup, ours=each, places=places) for each in (True, False))
    pipeline, iterator = exact.pipeline_of(ours, setup, accumulate=4), iter(batches)
    for _ in range(6):
        pipeline.progress(iterator)
    pipeline.finish_group()
    list(pipeline.train(iterator))
    plain.train([*exact.in_groups(batches[:6], 4), exact.joined(batches[6:])])
    exact.assert_same_state(ours, plain)


def layouts(setup):
    """Yield options for `build`, one for each way to shard. With SGD, all of them are exact."""
    last = dist.get_world_size() - 1
    yield {}
    yield {"places": dict.fromkeys("abc", sharding_plan.table_wise(last, **FUSED))}
    columns = sharding_plan.column_wise([0, last], **FUSED)
    yield {"places": {"a": columns, "b": sharding_plan.data_parallel()}}
    yield {"size": 1}
    yield {"size": 1, "average": "weights"}


def check_clipping_by_all_gradients_equals_plain_pytorchs(setup):
    batches, reference, norms = kit.make_batches(9), exact.unsharded(), []
    tables = list(reference.bags.parameters())
    dense = [each for name, each in reference.named_parameters() if not name.startswith("bags")]
    for batch in exact.in_groups(batches, 2):
        reference.zero_grad()
        reference(exact.of_all_ranks(batch))[0].backward()
        norms.append(torch.nn.utils.clip_grad_norm_([*tables, *dense], 0.5))
        torch.optim.SGD([*tables, *dense], 0.05).step()
    assert max(norms) > 0.6
    for layout in layouts(setup):
        ours = exact.build(setup, fused=SGD, **layout)
        ours.optimizer.param_groups[0]["momentum"] = 0
        options = {"accumulate": 2, "max_grad_norm": 0.5, "clip_tables": True}
        list(exact.pipeline_of(ours, setup, **options).train(batches))
        found = exact.whole_state(ours.model, with_optimizer=False)
        torch.testing.assert_close(found, dict(reference.state_dict()), rtol=1e-5, atol=1e-6)


def check_the_norm_is_plain_pytorchs_under_every_sharding(setup):
    batches, reference = kit.make_batches(2), exact.unsharded()
    for batch in batches:
        reference(exact.of_all_ranks(batch))[0].backward()
    grads = {name: bag.weight.grad for name, bag in reference.bags.embedding_bags.items()}
    for layout in layouts(setup):
        model = exact.build(setup, **layout).model
        updates = defer_updates(model)
        for batch in batches:
            model(batch.to(setup.device))[0].backward()
        plan = model.plan.get_plan_for_module("bags")
        held = [grads[name] for name in plan if plan[name].sharding_type != "data_parallel"]
        torch.testing.assert_close(updates.grad_norm().cpu(), torch.nn.utils.get_total_norm(held))


def check_the_pipeline_steps_tables_that_the_user_has_deferred(setup):
    ours, plain = exact.build(setup), exact.build(setup, ours=False)
    defer_updates(ours.model)
    pipeline, batches = exact.pipeline_of(ours, setup), kit.make_batches(7)
    list(pipeline.train(batches))
    plain.train(batches)
    exact.assert_same_state(ours, plain)
    assert not pipeline.report().outside_graph


def check_a_sync_of_weights_may_come_between_backward_and_the_step(setup):
    loops = [exact.build(setup, 1, average="weights", touched_rows=each) for each in (True, False)]
    for loop in loops:
        updates = defer_updates(loop.model)
        for number, batch in enumerate(kit.make_batches(4, size=1)):
            if number != 2:  # That step applies the last one's gradient again.
                updates.zero_grad()
            loop.model(batch.to(setup.device))[0].backward()
            loop.model.sync()
            updates.step()
            loop.model.sync()
    exact.assert_same_state(*loops, 0)


def check_a_table_on_fbgemm_is_refused_by_name_on_every_rank(setup):
    places = dict.fromkeys("abc", sharding_plan.table_wise(0, **FUSED))
    stock = exact.build(setup, ours=False, places=places)
    with pytest.raises(ValueError, match=r"\['a', 'b', 'c'\] cannot be deferred"):
        defer_updates(stock.model)
    with pytest.raises(ValueError, match=r"accumulate needs tables \['a', 'b', 'c'\]"):
        exact.pipeline_of(stock, setup, accumulate=2)
    mixed = exact.build(setup, places={"c": sharding_plan.table_wise(0, compute_kernel="dense")})
    exact.pipeline_of(mixed, setup, accumulate=2)
    with pytest.raises(ValueError, match=r"clip_tables needs tables \['c'\]"):
        exact.pipeline_of(mixed, setup, max_grad_norm=1, clip_tables=True)


@pytest.fixture(scope="module", params=WORLDS, ids=lambda world: "{}{}-graphs{}".format(*world))
def world(request):
    kind, size, graphs = request.param
    with Ranks(kind, size) as ranks:
        yield ranks, {"cuda_graphs": graphs}


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(world, scenario):
    ranks, options = world
    ranks.run(kit.run_scenario, scenario, options)


class Bare(torch.nn.Module):
    """A model with one row, whose gradient is the batch. A negative batch raises."""

    def __init__(self):
        super().__init__()
        self.table = TableBatchedEmbeddingBags([(1, 1)], learning_rate=1, device="cpu")

    def forward(self, batch):
        if batch < 0:
            raise ArithmeticError
        return self.table(torch.tensor([0]), torch.tensor([0, 1])) * batch, None


def test_a_batch_that_fails_leaves_its_group_intact():
    model = Bare()
    pipeline = TrainPipeline(model, None, "cpu", accumulate=2)
    batches = iter(torch.tensor([-1.0, 2, -1, 4, 10, -1]))
    for expected in (None, 0, None, -3, -3, None):
        if expected is None:
            with pytest.raises(ArithmeticError):
                pipeline.progress(batches)
        else:
            pipeline.progress(batches)
            assert model.table.weights.item() == expected
    with pytest.raises(StopIteration):
        pipeline.progress(batches)
    assert model.table.weights.item() == -13


def test_a_bare_modules_held_gradient_does_not_look_like_changing_state():
    model = Bare()
    model.table.held_gradient()
    snapshot = Snapshot([("table", model.table)], [], [], torch.device("cpu"))
    model(torch.tensor(1.0))[0].backward()
    snapshot.note_attribute(model.table, "_engine", None)
    model(torch.tensor(1.0))[0].backward()
    assert (snapshot.obstacles, snapshot.changes()) == ({}, [])


def test_a_dropped_pipeline_gives_the_model_back():
    model = Bare()
    pipeline = TrainPipeline(model, None, "cpu", accumulate=2)
    pipeline.progress(iter(torch.ones(3)))
    with pytest.raises(RuntimeError, match="would lose"):
        pickle.dumps(model)
    del pipeline
    gc.collect()
    model(torch.tensor(5.0))[0].backward()
    assert model.state_dict()["table.weights_host"].item() == -5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"accumulate": each}, "number of batches") for each in (0, 1.5, True, None)),
        ({"clip_tables": True}, "needs a max_grad_norm"),
        ({"accumulate": 2}, "apply_optimizer_in_backward"),
    ],
)
def test_bad_options_are_named(options, message):
    model = torch.nn.Linear(1, 1)
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 1})
    with pytest.raises(ValueError, match=message):
        TrainPipeline(model, None, "cpu", **options)
