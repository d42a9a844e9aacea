import fsspec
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


@pytest.fixture(scope="session")
def s3_options():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    fsspec.filesystem("s3", **options).mkdir("bucket")
    yield options
    server.stop()


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """A path, and the options that s3fs needs for it."""
    if request.param == "disk":
        return str(tmp_path), {}
    return f"s3://bucket/{tmp_path.name} [1]", request.getfixturevalue("s3_options")
