"""The CUDA scenarios, on one and on two NCCL ranks."""

import pytest

from testkit.ranks import Ranks, each_scenario, run_once, scenarios_in
from testkit.training import run_scenario

from . import cuda_scenarios

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=[1, 2], ids=["nccl1", "nccl2"])
def ranks(request):
    with Ranks("cuda", request.param) as ranks:
        yield ranks


@each_scenario(scenarios_in(cuda_scenarios))
def test_scenario(ranks, scenario):
    ranks.run(run_scenario, scenario, {"cuda_graphs": True})


def test_the_host_runs_ahead_of_the_compute_stream():
    run_once("cuda", 1, run_scenario, cuda_scenarios.the_host_runs_ahead_of_the_compute_stream, {})
