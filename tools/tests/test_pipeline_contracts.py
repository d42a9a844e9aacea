"""The siblings meet what the pipeline asks of them, and look-alikes do not."""

import inspect

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import nn

import recsys_sharding
from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline, _model
from recsys_pipeline._common import contracts
from recsys_sharding import ModelParallel2D
from testkit import training as kit
from testkit.ranks import run_once

SPECS = [(10, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)]
BATCH = torch.tensor([1, 2]), torch.tensor([0, 2])


def assert_takes_the_calls_of(protocol, provider):
    methods = [each for name, each in vars(protocol).items() if not name.startswith("_")]
    methods = list(filter(callable, methods))
    assert methods
    for method in methods:
        arguments = list(inspect.signature(method).parameters)
        inspect.signature(getattr(provider, method.__name__)).bind(*arguments)


def accelerated(**options):
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(SPECS, **options)
    assert accelerate(module).switched
    return module


def standalone(**options):
    return TableBatchedEmbeddingBags(SPECS, **options)


@pytest.mark.parametrize("provider", [ModelParallel2D, recsys_sharding.ReplicaSync])
def test_sharding_offers_replica_syncs(provider):
    assert_takes_the_calls_of(contracts.ReplicaSync, provider)
    assert_takes_the_calls_of(contracts.EarlySync, provider)


@pytest.mark.parametrize("make", [accelerated, standalone])
def test_the_kernels_hold_gradients_for_the_pipeline_and_for_sharding(make):
    protocol = contracts.HeldGradient
    held = contracts.held_gradient(module := make())
    assert held is module.held_gradient()
    assert_takes_the_calls_of(protocol, type(held))
    assert all(hasattr(held, name) for name in (*protocol.__annotations__, "is_on"))


@pytest.mark.parametrize("make", [accelerated, standalone])
def test_the_kernels_are_replayable_and_count_replays(make):
    assert contracts.is_replayable(make())
    assert make().step_counter() is None
    events = []
    config = StatsReporterConfig(3, [events.append])
    module = make(stats_reporter_config=config)
    counter = module.step_counter()
    assert_takes_the_calls_of(contracts.ReplayableLookup, type(module))
    assert_takes_the_calls_of(contracts.StepCounter, type(counter))
    module(*BATCH)
    with counter.uncounted():
        module(*BATCH)
    assert (counter.reports_within(1), counter.reports_within(2)) == (False, True)
    counter.count_replayed_step()
    module(*BATCH)
    assert config.flush()
    assert {event.step for event in events} == {3}


def test_any_other_forward_is_not_replayable():
    class Scaled(TableBatchedEmbeddingBags):
        def forward(self, *args):
            return super().forward(*args) * 2

    patched = standalone()
    patched.forward = lambda *_: None
    others = Scaled(SPECS), patched, fbgemm.SplitTableBatchedEmbeddingBagsCodegen(SPECS)
    assert not any(map(contracts.is_replayable, others))


class Weighted2D(ModelParallel2D):
    def forward(self, batch):
        loss, output = super().forward(batch)
        return 2 * loss, output


def transparency_of_wrappers(kind):
    found, device = [], torch.device(kind)
    for wrapper in (ModelParallel2D, Weighted2D):
        module = kit.Model()
        plan, sharders = kit.make_plan(module, 1, device), kit.make_sharders()
        model = wrapper(module, device=device, sharding_group_size=1, plan=plan, sharders=sharders)
        found.append((_model.is_wrapper(model), _model.has_transparent_forward(model)))
    return found


def test_model_parallel_2d_is_transparent_until_its_forward_is_overridden():
    assert run_once("cpu", 1, transparency_of_wrappers) == [[(True, True), (True, False)]]


def test_a_users_model_that_syncs_itself_is_no_wrapper():
    class Syncing(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.syncs = nn.Linear(1, 1), 0

        def forward(self, batch):
            return self.tower(batch).square().sum(), None

        def maybe_sync(self):
            self.syncs += 1

    model = Syncing()
    assert not _model.is_wrapper(model)
    list(TrainPipeline(model, None, "cpu").train([torch.ones(1)] * 3))
    assert model.syncs == 3
