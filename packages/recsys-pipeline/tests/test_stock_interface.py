"""Code written for `TrainPipelineSparseDist` works, or is told what to change."""

import inspect
import logging

import pytest
import torch
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from recsys_pipeline import TrainPipeline
from testkit.logs import logged

from .kit import Echo, echoing, numbered, numbers

TAKEN = ("model", "optimizer", "device", "execute_all_batches", "custom_model_fwd")
OTHERS = [
    name for name in inspect.signature(TrainPipelineSparseDist).parameters if name not in TAKEN
]


@pytest.mark.parametrize("execute_all_batches", [True, False])
def test_every_batch_runs_with_its_own_iterator(execute_all_batches, monkeypatch):
    monkeypatch.setattr("recsys_pipeline._pipeline.one_time_logger", logging.getLogger)
    with logged(level=logging.WARNING) as warnings:
        pipeline = TrainPipeline(Echo(), None, "cpu", execute_all_batches)
    assert [numbers(pipeline.train(numbered(3))) for _ in range(2)] == [[0, 1, 2]] * 2
    assert len(warnings) == (not execute_all_batches)


def test_a_custom_forward_gives_the_loss_and_the_output():
    def scaled(batch):
        loss, output = model(batch)
        return loss * 5, output + 10

    model = Echo()
    pipeline = TrainPipeline(model, None, "cpu", custom_model_fwd=scaled)
    assert numbers(pipeline.train(numbered(3))) == [10, 11, 12]
    assert model.weight.grad == 3 * 5 * 2


@pytest.mark.parametrize("name", OTHERS)
def test_each_other_option_is_refused_by_name(name):
    with pytest.raises(TypeError, match=f"of TrainPipelineSparseDist. {name}: "):
        echoing(**{name: None})


def test_a_misspelt_option_is_not_blamed_on_torchrec():
    with pytest.raises(TypeError, match="unexpected keyword argument 'cuda_graph'"):
        echoing(cuda_graph=True)


@pytest.mark.parametrize(
    "hook", ["_backward", "_optimizer_step", "_next_batch", "fill_pipeline", "sync_embeddings"]
)
def test_a_hook_that_would_never_run_is_refused(hook):
    mixin = type("Mixin", (), {hook: lambda *_: None})
    with pytest.raises(TypeError, match=f"Mine overrides hooks.* {hook}: "):
        type("Mine", (mixin, TrainPipeline), {})(Echo(), None, "cpu")
    pipeline = echoing()
    setattr(pipeline, hook, print)
    with pytest.raises(TypeError, match=hook):
        pipeline.progress(iter(numbered(1)))


def test_a_subclass_may_wrap_what_callers_call():
    class Doubling(TrainPipeline):
        def progress(self, dataloader_iter):
            return super().progress(dataloader_iter) * 2

        def detach(self):
            self.reset()

    assert Doubling(Echo(), None, "cpu").progress(iter([torch.tensor(4)])) == 8
