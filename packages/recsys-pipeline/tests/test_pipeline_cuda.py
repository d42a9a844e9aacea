"""The CUDA scenarios, on one and on two NCCL ranks."""

import pipeline_cuda_scenarios
import pytest
from pipeline_launch import launch, scenarios_in

pytestmark = pytest.mark.gpu

SCENARIOS = scenarios_in(pipeline_cuda_scenarios)


@pytest.fixture(scope="module", params=[1, 2], ids=["nccl1", "nccl2"])
def verify(request):
    return launch(SCENARIOS, "cuda", request.param, cuda_graphs=True)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_scenario(verify, scenario):
    verify(scenario)
