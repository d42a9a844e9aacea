"""The scenarios, with sharded models on real ranks."""

import pipeline_module_scenarios
import pipeline_order_scenarios
import pipeline_overlap_scenarios
import pytest
from pipeline_launch import launch, scenarios_in

SCENARIOS = scenarios_in(
    pipeline_overlap_scenarios, pipeline_order_scenarios, pipeline_module_scenarios
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", 2, False), id="gloo2"),
        pytest.param(("cuda", 1, True), id="nccl1-graphs", marks=pytest.mark.gpu),
        pytest.param(("cuda", 2, False), id="nccl2-eager", marks=pytest.mark.gpu),
        pytest.param(("cuda", 2, True), id="nccl2-graphs", marks=pytest.mark.gpu),
    ],
)
def verify(request):
    kind, ranks, cuda_graphs = request.param
    return launch(SCENARIOS, kind, ranks, cuda_graphs=cuda_graphs)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_scenario(verify, scenario):
    verify(scenario)
