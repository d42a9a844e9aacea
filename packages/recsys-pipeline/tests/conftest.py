import contextlib

import pytest

from testkit import simulated_graphs
from testkit.ranks import KINDS


@pytest.fixture(params=KINDS)
def device(request):
    """A device on which pipelines capture graphs: a GPU, or the CPU with simulated ones."""
    with simulated_graphs.simulating() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param
