"""Run many scenarios in one launch of ranks, and report each as a test of its own."""

import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pipeline_kit import Setup

from recsys_tools.ranks import RankFailure, run_ranks

_PASSED = "passed"


def scenarios_in(*modules):
    members = [member for module in modules for member in vars(module).items()]
    return [value for name, value in members if name.startswith("check_")]


def _run_on_rank(scenarios, kind, options, folder):
    torch.set_num_threads(1)
    device = torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
    for scenario in scenarios:
        result = Path(folder, f"{scenario.__name__}.{dist.get_rank()}")
        try:
            scenario(Setup(device, options))
            result.write_text(_PASSED)
        except (Exception, pytest.fail.Exception):
            result.write_text(traceback.format_exc())
        print(f"{result.name}: {result.read_text()}", flush=True)
        dist.barrier()


def launch(scenarios, kind, ranks, timeout=240, **options):
    """Run them all, and return a function that fails if the scenario it is given did."""
    failure = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            run_ranks(
                _run_on_rank, ranks, scenarios, kind, options, folder, device=kind, timeout=timeout
            )
        except RankFailure as error:
            failure = error
        results = {path.name: path.read_text() for path in Path(folder).iterdir()}

    def verify(scenario):
        unfinished = f"it did not finish: {failure}"
        outcomes = [results.get(f"{scenario.__name__}.{rank}", unfinished) for rank in range(ranks)]
        if faults := [f"rank {r}: {text}" for r, text in enumerate(outcomes) if text != _PASSED]:
            pytest.fail("\n".join(faults), pytrace=False)

    return verify
