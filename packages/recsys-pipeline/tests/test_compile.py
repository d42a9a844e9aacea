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


class Split(nn.Module):
    """Three graphs, with writes in place. Which heads the loss uses changes with the batch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def forward(self, x):
        trunk, written, viewed, added, early, late = self.layers
        hidden = trunk(x).relu_()
        first, second, third = hidden * 2, hidden * 3, early(hidden)
        first[:, :2] = written(x)[:, :2]
        second.T[1:].add_(viewed(x).T[1:])
        alias, fourth = second[:], added(hidden.detach())
        torch._dynamo.graph_break()
        heads = [first, alias, late(third), fourth[:, :1]]
        used = [at for at in range(4) if x[0, at] > 0] or [0]
        return sum(heads[at].square().mean() for at in used), [head.detach() for head in heads]


def assert_trains_as_without_compile(batches, kind=TwoHeads):
    models = [first := kind(), copy.deepcopy(first)]
    pipelines = [
        TrainPipeline(model, torch.optim.AdamW(model.parameters(), 0.1), "cpu", compile=compiles)
        for model, compiles in zip(models, (True, False), strict=True)
    ]
    torch.testing.assert_close(*(list(pipeline.train(batches)) for pipeline in pipelines))
    return pipelines[0].report()


def test_inductor_trains_only_what_the_loss_uses():
    report = assert_trains_as_without_compile(torch.randn(3, 8, 4))
    assert (report.compiled_graphs, report.not_compiled) == (1, {})


def test_a_split_forward_trains_only_what_each_steps_loss_uses():
    torch.manual_seed(0)
    with simulated_graphs.without_inductor():
        report = assert_trains_as_without_compile(torch.randn(24, 8, 4), Split)
    assert report.compiled_graphs >= 2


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
