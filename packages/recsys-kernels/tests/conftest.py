import pytest

from testkit.interpreter import tune_interpreter


@pytest.fixture(scope="session", autouse=True)
def _tuned_interpreter():
    tune_interpreter()
