import contextlib

import pytest
from sharding_ranks import Ranks


@pytest.fixture(scope="session")
def gloo():
    with contextlib.closing(Ranks("cpu", 4)) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def nccl():
    with contextlib.closing(Ranks("cuda", 4)) as ranks:
        yield ranks


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    """Four ranks, on each backend in turn."""
    return request.getfixturevalue(request.param)
