"""Tests marked `gpu` are skipped without a GPU, unless `--require-gpu` is given."""

import gc
import os

import pytest
import torch

# Triton reads this as it is imported. Without a GPU, the kernels' tests run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail when there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but torch sees no CUDA device")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        # For the processes that tests start. Idle threads would spin on another worker's core.
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_collection_finish():
    gc.freeze()  # The imports made a million objects, which each full collection would walk.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
