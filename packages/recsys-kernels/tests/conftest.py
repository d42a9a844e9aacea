import pytest

from recsys_kernels._triton import tiles
from testkit.interpreter import tune_interpreter


@pytest.fixture(scope="session", autouse=True)
def _tuned_interpreter():
    tune_interpreter()


@pytest.fixture(autouse=True)
def _routes_of_large_batches(request, monkeypatch):
    """Count small tables in batches of any size. Spare the interpreter the merge sort."""
    monkeypatch.setattr(tiles, "FEWEST_COUNTED_ELEMENTS", 0)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(tiles, "MOST_MERGED_IDS", 0)
