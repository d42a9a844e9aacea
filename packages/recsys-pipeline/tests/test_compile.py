"""`compile=True`: the scenarios on real ranks, and models that have no tables."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from recsys_pipeline import TrainPipeline
from recsys_pipeline._compat import dynamo
from testkit import simulated_graphs
from testkit.ranks import each_scenario, ranks_fixture, scenarios_in
from testkit.training import run_compiled

from . import compile_scenarios

WORLDS = [("cpu", 2), *(pytest.param(("cuda", size), marks=pytest.mark.gpu) for size in (1, 2))]


ranks = ranks_fixture(WORLDS, timeout=240)


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])
@each_scenario(scenarios_in(compile_scenarios))
def test_scenario(ranks, scenario, cuda_graphs):
    ranks.run(run_compiled, scenario, cuda_graphs)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.watched = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        loss = self.trained(x).square().mean()
        return loss * torch.tensor([1.0]).squeeze(), (loss.detach(), self.watched(x))


def assert_trains_as_without_compile(batches):
    models = [first := TwoHeads(), copy.deepcopy(first)]
    pipelines = [
        TrainPipeline(model, torch.optim.AdamW(model.parameters(), 0.1), "cpu", compile=compiles)
        for model, compiles in zip(models, (True, False), strict=True)
    ]
    torch.testing.assert_close(*(list(pipeline.train(batches)) for pipeline in pipelines))
    return pipelines[0].report()


def test_inductor_trains_only_what_the_loss_uses():
    report = assert_trains_as_without_compile(torch.randn(3, 8, 4))
    assert (report.compiled_graphs, report.not_compiled) == (1, {})


def test_batches_of_any_size_take_few_graphs():
    with simulated_graphs.without_inductor():
        report = assert_trains_as_without_compile([torch.randn(size, 4) for size in range(2, 20)])
    assert report.compiled_graphs == 2


def test_without_a_working_compiler_it_trains_and_says_why():
    with mock.patch.object(dynamo, "inductor", side_effect=OSError("no C++ compiler")):
        report = assert_trains_as_without_compile(torch.randn(3, 8, 4))
    assert report.compiled_graphs == 0
    assert "is not compiled: OSError: no C++ compiler" in str(report)


def test_the_option_is_a_flag():
    with pytest.raises(TypeError, match="compile must be True or False"):
        TrainPipeline(TwoHeads(), None, "cpu", compile="max-autotune")
