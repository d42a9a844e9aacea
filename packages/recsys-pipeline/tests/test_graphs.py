"""The graph scenarios: simulated on gloo ranks, and for real on NCCL's."""

import pytest

from testkit.ranks import each_scenario, ranks_fixture, scenarios_in
from testkit.training import run_scenario

from . import forward_scenarios, graph_scenarios, sequence_scenarios, update_scenarios

GPU = pytest.mark.gpu
WORLDS = [("cpu", 2), *(pytest.param(("cuda", size), marks=GPU) for size in (1, 2))]


ranks = ranks_fixture(WORLDS)


@each_scenario(
    scenarios_in(graph_scenarios, update_scenarios, sequence_scenarios, forward_scenarios)
)
def test_scenario(ranks, scenario):
    ranks.run(run_scenario, scenario, {"cuda_graphs": True})
