"""Run on every rank of a GPU: streams, and CUDA graphs that either match or say why they cannot."""

import itertools
import random
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.sparse.jagged_tensor import permute_multi_embedding, regroup_kts

from recsys_pipeline import TrainPipeline
from recsys_pipeline._graphs import index_backward
from testkit.logs import logged
from testkit.training import (
    WIDTH,
    Batch,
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

from .overlap_scenarios import Hashing, train_both

CYCLES_PER_MS = 1_500_000


def pinned(batch):
    return Batch(*(part.pin_memory() for part in vars(batch).values()))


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

    pipeline, _, plain = setup.pair(Noisy)
    batches = make_batches(8)
    torch.manual_seed(1)
    outputs = [*pipeline.train(batches), *pipeline.evaluate(batches)]
    torch.manual_seed(1)
    assert_same(outputs, plain.train(batches) + plain.evaluate(batches))
    assert pipeline.report().graph_replays == 10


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
        (scaled_by(lambda _, batch: 2 if batch.dense.sum() > 0 else 1), "value on the host"),
        (scaled_by(lambda _, batch: batch.dense[batch.dense > 0].mean()), "depends on values"),
        (scaled_by(lambda _, batch: batch.ids.values().float().mean() / 50), "reads ids"),
        (scaled_by(lambda model, _: model.random.random()), "random generator"),
        (scaled_by(counting), "keeps changing"),
        (Hooked, "top has hooks"),
        (WithSequence, "jagged embeddings"),
        (Hashing, "bags is not overlapped"),
    ):
        with logged() as records:
            report = train_both(setup, kind, lambda: make_batches(12))
        assert report.graph_replays == 0, reason
        assert reason in report.why_no_graph
        assert sum(reason in record.getMessage() for record in records) == 1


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


def check_training_goes_on_after_a_capture_fails(setup):
    class Waiting(Model):
        def embed(self, batch):
            if rank() == 0:
                torch.cuda.current_stream().synchronize()
            return super().embed(batch)

    report = train_both(setup, Waiting)
    assert ("another rank" if rank() else "the capture failed") in report.why_no_graph
    assert torch.rand(4, device=setup.device).max() < 1
    assert train_both(setup).graph_replays == 4


def check_operators_that_upload_their_own_arguments(setup):
    def regrouping(regroup):
        class Regrouping(Model):
            def embed(self, batch):
                return torch.cat(regroup([self.bags(batch.ids)], [["c", "a"], ["b"]]), 1)

        return Regrouping

    def batches():
        for batch in make_batches(12):
            # Fills whatever pinned memory has been freed, which a graph must not be reading.
            held = [torch.zeros(2**n, dtype=torch.uint8).pin_memory() for n in [*range(12)] * 8]
            del held
            yield batch

    # These upload from C++, where the check of a forward cannot see it.
    for regroup in (permute_multi_embedding, regroup_kts):
        report = train_both(setup, regrouping(regroup), batches)
        assert report.graph_replays == 9, report
    report = train_both(setup, regrouping(KeyedTensor.regroup), batches)
    assert "uses a CPU tensor" in report.why_no_graph, report


def check_a_slow_device_and_a_loader_that_reuses_its_memory(setup):
    class Slow(Model):
        def embed(self, batch):
            torch.cuda._sleep(5 * CYCLES_PER_MS)
            return super().embed(batch)

    def reusing():
        shared = pinned(make_batch(0))
        for batch in make_batches(12):
            for name in ("dense", "labels", "tag"):
                getattr(shared, name).copy_(getattr(batch, name))
            shared.ids = batch.ids
            yield shared

    expected = setup.pair(Slow)[2].train(make_batches(12))
    for cuda_graphs, inplace_copy in ((False, False), (False, True), (True, True)):
        model, optimizer = setup.build(Slow)
        options = {"cuda_graphs": cuda_graphs, "inplace_copy": inplace_copy}
        assert_same(
            TrainPipeline(model, optimizer, setup.device, **options).train(reusing()), expected
        )


def check_ids_changed_behind_their_version_on_a_busy_gpu(setup):
    class Changing(Model):
        steps = 0

        def embed(self, batch):
            torch.cuda._sleep(50 * CYCLES_PER_MS)
            if (step := self.steps) >= 2:
                batch.ids.values().data.remainder_(7)
            self.steps = step + 1
            return super().embed(batch)

    pipeline, _, plain = setup.pair(Changing, cuda_graphs=False)
    with logged() as records:
        outputs = list(pipeline.evaluate(make_batches(9)))
    assert sum("through .data" in record.getMessage() for record in records) == 1
    expected = plain.evaluate(make_batches(9))
    assert_same(outputs[:2] + outputs[5:], expected[:2] + expected[5:])


def the_host_runs_ahead_of_the_compute_stream(setup):
    assert dist.get_world_size() == 1, "ranks that share a GPU wait for each other's kernels"
    for cuda_graphs in (False, True):
        pipeline = TrainPipeline(*setup.build(), setup.device, cuda_graphs=cuda_graphs)
        iterator = itertools.repeat(make_batch(0))
        for _ in range(8):
            pipeline.progress(iterator)
        torch.cuda.synchronize()
        torch.cuda._sleep(500 * CYCLES_PER_MS)
        slept = torch.cuda.current_stream().record_event()
        pipeline.progress(iterator)
        assert not slept.query()


def check_evaluation_in_inference_mode(setup):
    pipeline, _, plain = setup.pair()
    batches = make_batches(6)
    assert_same(pipeline.train(batches[:2]), plain.train(batches[:2]))
    with torch.inference_mode():
        outputs = list(pipeline.evaluate(batches))
    assert_same(outputs, plain.evaluate(batches))
    assert pipeline.report().overlapped
    assert pipeline.report().graph_replays == 3
    assert_same(pipeline.train(batches), plain.train(batches))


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
    quicker.assert_called_once()
