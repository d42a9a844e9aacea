"""float16 training equals plain PyTorch's with a `GradScaler`, skipped updates included."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan

from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
from recsys_pipeline import TrainPipeline
from recsys_sharding import fused_params
from testkit import training as kit
from testkit.ranks import each_scenario, ranks_fixture, scenarios_in

from . import exact_kit as exact

WORLDS = [("cpu", 2), *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (1, 2))]
# Unscaled, a gradient of this size is zero in float16.
TINY = 2.0**-26
RATE = 0.05 / TINY
SGD = fused_params(optimizer="exact_sgd", learning_rate=RATE)


class Tiny(exact.Model):
    def __init__(self):
        super().__init__()
        self.top[1] = nn.Tanh()  # Rounding may put a ReLU's input on either side of 0.

    def forward(self, batch):
        loss, output = super().forward(batch)
        return loss * TINY, output


def with_overflows(count, steps):
    """At those steps, one sample of the last rank has a gradient that no scale makes finite."""
    batches = kit.make_batches(count)
    for step in steps if kit.rank() == dist.get_world_size() - 1 else ():
        batches[step].labels[0] = 1e30
    return batches


def expected_state(batches, accumulate=1):
    """The unsharded model in float32 on all ranks' batches, without the updates that overflow."""
    model = exact.unsharded(Tiny)
    for batch in map(exact.of_all_ranks, exact.in_groups(batches, accumulate)):
        if batch.labels.max() < 1e30:
            model.zero_grad()
            model(batch)[0].backward()
            torch.optim.SGD(model.parameters(), RATE).step()
    return dict(model.state_dict())


def build(setup, **layout):
    loop = exact.build(setup, kind=Tiny, **{"fused": SGD} | layout)
    loop.optimizer.param_groups[0].update(lr=RATE, momentum=0)
    return loop


def assert_trained_to(loop, expected):
    found, initial = exact.whole_state(loop.model, False), exact.unsharded(Tiny).state_dict()
    for name, value in expected.items():
        error, change = (found[name] - value).norm(), (value - initial[name]).norm()
        assert error < 0.02 * change, (name, error, change)


def start_high(scaler):
    scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**30, "growth_interval": 4})


def check_the_pipeline_scales_and_skips_on_any_kernels_and_in_a_graph(setup):
    batches = with_overflows(10, [1, 7])
    mixed = {"places": {"a": sharding_plan.data_parallel()}, "ours": False}
    for accumulate, layout in ((1, {}), (1, mixed), (3, {"size": 1})):
        ours = build(setup, **layout)
        pipeline = exact.pipeline_of(ours, setup, autocast=torch.float16, accumulate=accumulate)
        start_high(pipeline.scaler)
        list(pipeline.train(batches))
        assert_trained_to(ours, expected_state(batches, accumulate))
        # Halved twice, and doubled after four updates in a row.
        assert pipeline.scaler.get_scale() == 2.0 ** (29 if accumulate == 1 else 28)
        report = pipeline.report()
        assert report.graph_replays >= 6, report
        assert report.lookups_in_graph == (layout is not mixed)


def check_the_callers_own_autocast_is_scaled_and_a_clamp_keeps_its_limit(setup):
    clamp = {"gradient_clipping": True, "max_gradient": 0.002 * TINY}
    ours, plain = (build(setup, fused=SGD | clamp) for _ in range(2))
    pipeline, batches = exact.pipeline_of(ours, setup), with_overflows(7, [5])
    start_high(pipeline.scaler)
    with torch.autocast(setup.device.type, torch.float16):
        list(pipeline.train(batches))
    plain.train(batches[:5] + batches[6:])
    assert_trained_to(ours, exact.whole_state(plain.model, False))
    with pytest.raises(ValueError, match="gradient_clipping=True"):
        pipeline.scaler.step(defer_updates(ours.model))


def check_a_grad_scaler_steps_and_skips_deferred_tables_on_all_ranks(setup):
    batches = with_overflows(4, [1])
    for layout in ({}, {"size": 1}, {"size": 1, "average": "weights"}):
        ours = build(setup, **layout)
        tables, scaler = defer_updates(ours.model), torch.amp.GradScaler(setup.device.type, 2.0**30)
        for number, batch in enumerate(batches):
            ours.optimizer.zero_grad()
            tables.zero_grad()
            with torch.autocast(setup.device.type, torch.float16):
                loss, _ = ours.model(batch.to(setup.device))
            scaler.scale(loss).backward()
            if number == 2:
                scaler.unscale_(tables)
                assert 0 < tables.grad_norm() < TINY
            scaler.step(tables)
            scaler.step(ours.optimizer)
            scaler.update()
            if layout:
                ours.model.sync()
        assert scaler.get_scale() == 2.0**29
        assert_trained_to(ours, expected_state(batches))


def check_float16_outputs_on_fbgemm_are_refused_on_every_rank(setup):
    places = dict.fromkeys("abc", sharding_plan.table_wise(0, compute_kernel="fused"))
    stock = build(setup, ours=False, places=places, fused=SGD | fused_params(output_dtype="fp16"))
    pipeline = exact.pipeline_of(stock, setup, autocast=torch.float16)
    with pytest.raises(ValueError, match=r"tables \['a', 'b', 'c'\] would underflow"):
        next(pipeline.train(kit.make_batches(1)))


ranks = ranks_fixture(WORLDS)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


class Weighted(nn.Module):
    """The loss is `batch * weight * (row + sparse row + bias)`, and each starts at 1."""

    def __init__(self, kind):
        super().__init__()
        self.table = kind([(2, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)], learning_rate=1)
        self.table.split_embedding_weights()[0].fill_(1)
        self.sparse = nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
        self.weight, self.bias = (nn.Parameter(torch.ones(1)) for _ in range(2))
        _apply_optimizer_in_backward(torch.optim.SGD, [self.bias], {"lr": 1})

    def forward(self, batch):
        row = self.table(torch.tensor([0]), torch.tensor([0, 1]), self.weight)[0, 0]
        return batch * (row + self.weight * (self.sparse(torch.tensor(0)) + self.bias)), None


@pytest.mark.parametrize("kind", [SplitTableBatchedEmbeddingBagsCodegen, TableBatchedEmbeddingBags])
def test_every_kind_of_parameter_is_unscaled_once(kind):
    model = Weighted(kind)
    optimizer = torch.optim.SGD([model.weight, model.sparse.weight], 1)
    pipeline = TrainPipeline(model, optimizer, "cpu", autocast=torch.float16)
    list(pipeline.train(torch.tensor([torch.inf, 0.125])))
    trained = (
        model.table.split_embedding_weights()[0],
        model.sparse.weight,
        model.bias,
        model.weight,
    )
    assert [each.view(-1)[0].item() for each in trained] == [0.875, 0.875, 0.875, 0.625]
    with pytest.raises(FloatingPointError, match="at any loss scale"):
        list(pipeline.train(torch.full((50,), torch.nan)))
    assert model.weight == 0.625


def test_gradients_that_the_caller_adds_up_keep_their_size():
    model = Weighted(TableBatchedEmbeddingBags)
    model.bias = nn.Parameter(torch.ones(1))
    pipeline = TrainPipeline(model, None, "cpu", autocast=torch.float16)
    list(pipeline.train(torch.tensor([1.0, 2.0])))
    with model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        list(pipeline.train(torch.ones(1)))
    assert model.bias.grad == 3


def test_the_pipeline_leaves_a_step_that_the_callers_scaler_has_skipped():
    model, scaler = Weighted(TableBatchedEmbeddingBags), torch.amp.GradScaler("cpu")
    tables = defer_updates(model)
    optimizer = SimpleNamespace(
        zero_grad=tables.zero_grad, step=lambda: (scaler.step(tables), scaler.update())
    )
    pipeline = TrainPipeline(
        model, optimizer, "cpu", custom_model_fwd=lambda batch: model(scaler.scale(batch))
    )
    list(pipeline.train(torch.tensor([torch.inf, 0.125])))
    assert model.table.split_embedding_weights()[0][0, 0] == 0.875


def test_autocast_cannot_change_inside_a_group():
    model = Weighted(TableBatchedEmbeddingBags)
    model.bias = nn.Parameter(torch.ones(1))
    pipeline, batches = TrainPipeline(model, None, "cpu", accumulate=2), iter(torch.ones(3))
    pipeline.progress(batches)
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="finish_group"):
        pipeline.progress(batches)
