"""The scenarios, with sharded models on real ranks."""

import pytest

from testkit.ranks import Ranks, each_scenario, scenarios_in
from testkit.training import run_scenario

from . import module_scenarios, order_scenarios, overlap_scenarios


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", 2, False), id="gloo2"),
        pytest.param(("cuda", 1, True), id="nccl1-graphs", marks=pytest.mark.gpu),
        pytest.param(("cuda", 2, False), id="nccl2-eager", marks=pytest.mark.gpu),
        pytest.param(("cuda", 2, True), id="nccl2-graphs", marks=pytest.mark.gpu),
    ],
)
def run(request):
    kind, size, cuda_graphs = request.param
    with Ranks(kind, size) as ranks:
        yield lambda scenario: ranks.run(run_scenario, scenario, {"cuda_graphs": cuda_graphs})


@each_scenario(scenarios_in(overlap_scenarios, order_scenarios, module_scenarios))
def test_scenario(run, scenario):
    run(scenario)
