import pytest

from testkit.ranks import Ranks

from .kit import share_meshes


@pytest.fixture(scope="session")
def gloo():
    with Ranks("cpu", 4) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def three():
    """Another world size, for checkpoints."""
    with Ranks("cpu", 3) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def nccl():
    with Ranks("cuda", 4, prepare=share_meshes) as ranks:
        yield ranks


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    """Four ranks, on each backend in turn."""
    return request.getfixturevalue(request.param)
