"""Run on every rank, with real or simulated graphs: they either match or say why they cannot."""

import functools
import gc
import inspect
import random
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan

from recsys_pipeline import TrainPipeline
from recsys_pipeline._graphs import index_backward, recording
from testkit.logs import logged
from testkit.training import (
    WIDTH,
    Model,
    PlainLoop,
    WithSequence,
    assert_same,
    dense_optimizer,
    make_batch,
    make_batches,
    make_plan,
    make_sharders,
    rank,
)

from .kit import Echo, numbered
from .order_scenarios import OnDemand
from .overlap_scenarios import Hashing, train_both


def run_both_from_one_seed(setup, kind, batches, **options):
    """Train and evaluate a model that draws random numbers, beside a plain loop."""
    pipeline, _, plain = setup.pair(kind, **options)
    torch.manual_seed(1)
    outputs = [*pipeline.train(batches), *pipeline.evaluate(batches)]
    torch.manual_seed(1)
    assert_same(outputs, plain.train(batches) + plain.evaluate(batches))
    return pipeline.report()


def check_batches_that_are_read_on_demand_replay_too(setup):
    pipeline, _, plain = setup.pair()
    assert_same(pipeline.train(OnDemand(make_batches(6))), plain.train(make_batches(6)))
    assert pipeline.report().graph_replays == 3


def check_replays_train_and_evaluate_like_a_plain_loop(setup):
    pipeline, _, plain = setup.pair()
    for first in (0, 20):
        batches, held_out = make_batches(8, first), make_batches(6, first + 10)
        assert_same(pipeline.train(batches), plain.train(batches))
        assert_same(pipeline.evaluate(held_out), plain.evaluate(held_out))
    assert pipeline.report().why_no_graph is None
    assert pipeline.report().graph_replays >= 5 + 3 + 7 + 5


def check_replays_with_autocast_clipping_and_a_transform(setup):
    pipeline, _, plain = setup.pair(
        Hashing, autocast=torch.bfloat16, max_grad_norm=0.05, id_transforms=["hash"]
    )
    batches, dense = make_batches(8), plain.optimizer.param_groups[0]["params"]
    expected = plain.train(batches, torch.bfloat16, lambda: nn.utils.clip_grad_norm_(dense, 0.05))
    assert_same(pipeline.train(batches), expected)
    assert pipeline.report().graph_replays == 5


def check_replays_with_dropout_and_batch_norm(setup):
    class Noisy(Model):
        def __init__(self):
            super().__init__()
            self.bottom = nn.Sequential(self.bottom, nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))

    assert run_both_from_one_seed(setup, Noisy, make_batches(8)).graph_replays == 10


def check_gradients_accumulate_across_two_graphs(setup):
    model, _ = setup.build()
    twin, _ = setup.build()
    batches = [make_batch(tag, 6 if tag % 2 else 40) for tag in range(12)]
    pipeline = TrainPipeline(model, None, setup.device, cuda_graphs=True)
    for index, (batch, _) in enumerate(zip(batches, pipeline.train(batches), strict=True)):
        twin(batch.to(setup.device))[0].backward()
        if index == 6:
            model.module.top.zero_grad()
            twin.module.top.zero_grad()
    assert pipeline.report().graph_replays == 7
    grads = [[each.grad for each in one.module.top.parameters()] for one in (model, twin)]
    torch.testing.assert_close(*grads)


def check_replays_follow_changes_between_steps(setup):
    class Scaled(Model):
        def __init__(self):
            super().__init__()
            self.settings = {"scale": 1.0}

        def embed(self, batch):
            return super().embed(batch) * self.settings["scale"]

    def change(model, step):
        if step == 5:
            model.module.settings["scale"] = 3.0
        if step == 10:
            model.module.bottom.weight.data = model.module.bottom.weight.data * 0.5
        if step == 13:
            for group in model.fused_optimizer.param_groups:
                group["lr"] = 0.5
            model.fused_optimizer.step()

    pipeline, model, plain = setup.pair(Scaled)
    batches, outputs, expected = make_batches(17), [], []
    for step, output in enumerate(pipeline.train(batches)):
        outputs.append(output)
        expected += plain.train([batches[step]])
        change(model, step)
        change(plain.model, step)
    assert_same(outputs, expected)
    assert pipeline.report().graph_replays == 10


def check_what_cannot_be_captured_says_why(setup):
    def scaled_by(factor):
        class Scaled(Model):
            def __init__(self):
                super().__init__()
                self.steps, self.random = 0, random.Random(0)

            def embed(self, batch):
                return super().embed(batch) * factor(self, batch)

        return Scaled

    def counting(model, _):
        model.steps += 1
        return model.steps / 10

    class Hooked(Model):
        def __init__(self):
            super().__init__()
            self.top.register_forward_hook(lambda *_: None)

    for kind, reason in (
        (scaled_by(lambda model, _: 2 if model.bottom.bias.sum() > 0 else 1), "value on the host"),
        (scaled_by(lambda _, batch: float(batch.dense.sum()) / 9), "host that keeps changing"),
        (scaled_by(lambda _, batch: batch.dense[batch.dense > 0].mean()), "depends on values"),
        (scaled_by(lambda _, batch: batch.ids.values().float().mean() / 50), "padding"),
        (
            scaled_by(lambda model, _: model.random.random()),
            "the state of Scaled.random keeps changing",
        ),
        (scaled_by(counting), "keeps changing"),
        (Hooked, "top has hooks"),
        (WithSequence, "padding"),
        (Hashing, "bags is not overlapped"),
    ):
        batches = functools.partial(make_batches, 30 if "keeps changing" in reason else 7)
        with logged() as records:
            report = train_both(setup, kind, batches)
        assert report.graph_replays == 0, reason
        assert reason in report.why_no_graph
        assert sum(reason in record.getMessage() for record in records) == 1


def check_padding_can_be_turned_off(setup):
    report = train_both(setup, WithSequence, pad_sequences=False)
    assert (report.graph_replays, report.obstacles[0].remedy) == (0, "Pass pad_sequences=True")


def check_a_custom_forward_goes_through_the_wrappers_or_not(setup):
    for inner in (lambda model: model, lambda model: model.module):
        (model, optimizer), plain = setup.build(), PlainLoop(*setup.build(), setup.device)

        def doubled(batch, model=model, inner=inner):
            loss, output = inner(model)(batch)
            return 2 * loss, output

        plain.model = functools.partial(doubled, model=plain.model)
        options = {"custom_model_fwd": doubled, **setup.options}
        pipeline = TrainPipeline(model, optimizer, setup.device, **options)
        assert_same(pipeline.train(make_batches(7)), plain.train(make_batches(7)))
        assert pipeline.report().graph_replays == 4, pipeline.report()


def check_a_model_that_syncs_itself_keeps_its_loss_code(setup):
    class Syncing(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Model()

        def forward(self, batch):
            loss, output = self.inner(batch)
            return loss * 3, output

        def maybe_sync(self):
            pass

    def build():
        torch.manual_seed(rank())
        module = Syncing()
        tables = make_plan(module.inner, dist.get_world_size(), setup.device).plan["bags"]
        plan = ShardingPlan({"inner.bags": tables})
        model = DistributedModelParallel(
            module, device=setup.device, plan=plan, sharders=make_sharders()
        )
        return model, dense_optimizer(model), setup.device

    pipeline, batches = TrainPipeline(*build(), **setup.options), make_batches(7)
    assert_same(pipeline.train(batches), PlainLoop(*build()).train(batches))
    assert pipeline.report().graph_replays == 4


def check_an_interaction_layer(setup):
    class Interacting(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("pairs", torch.triu_indices(3, 3, offset=1))

        def embed(self, batch):
            vectors = super().embed(batch).view(-1, 3, WIDTH)
            return (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]].repeat(1, WIDTH)

    with mock.patch.object(
        index_backward._Gather, "apply", wraps=index_backward._Gather.apply
    ) as quicker:
        assert train_both(setup, Interacting).graph_replays == 4
    quicker.assert_called()


def check_graphs_are_freed_before_their_own_group_ends(setup):
    def train(pipeline):
        assert len(list(pipeline.train(numbered(4)))) == 4
        assert (pipeline.report().why_no_graph, pipeline.report().outside_graph) == (None, {})
        return pipeline

    def on(group):
        echo = Echo().to(setup.device)
        model = nn.parallel.DistributedDataParallel(echo, process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return train(TrainPipeline(model, optimizer, setup.device, **setup.options))

    def methods():
        return [vars(dist.ProcessGroup)[name] for name in ("shutdown", "abort")]

    gc.collect()  # the graphs of earlier scenarios
    originals, has_collectives = methods(), dist.get_world_size() > 1
    assert not any(map(inspect.isfunction, originals))
    bystander = on(dist.group.WORLD)
    for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
        spy = {"autospec": True, "side_effect": recording.Recorder.free}
        with mock.patch.object(recording.Recorder, "free", **spy) as free:
            pipeline = on(group := dist.new_group())
        if end is not dist.destroy_process_group and setup.device.type == "cuda":
            torch.cuda.synchronize()  # An abort fails the collectives that a peer has in flight.
        dist.barrier()
        end(group)
        assert free.call_count == has_collectives
        pipeline.reset()
    assert train(bystander).report().graph_captures == 1
    assert (methods() != originals) == has_collectives
    bystander.reset()
    assert methods() == originals
