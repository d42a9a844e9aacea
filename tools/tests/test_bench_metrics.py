import json

import pytest
import torch
from typer.testing import CliRunner

from recsys_tools import bench
from recsys_tools.bench.metrics import measure

SMALL = ["metrics", "--batch-size", "8", "--window-batches", "2", "--repeats", "1"]


def test_compute_is_counted_beside_stock():
    result = CliRunner().invoke(bench.app, [*SMALL, "--ranks", "2", "--only", "compute", "--json"])
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["compute"]
    counts = [(row["stock"]["collectives"], row["packed"]["collectives"]) for row in rows]
    assert counts == [(1056, 1), (141, 2)]
    # 352 float64 states and their shapes, from each of two ranks.
    assert rows[0]["stock"]["nbytes"] == 352 * 16 * 2


def test_update_is_printed_as_a_table():
    result = CliRunner().invoke(bench.app, [*SMALL, "--only", "update"])
    assert result.exit_code == 0, result.output
    assert result.stdout.count("packed") == result.stdout.count("×") == len(measure.UPDATE_SETS)


def test_the_grouped_auc_is_timed_beside_stocks():
    result = CliRunner().invoke(bench.app, [*SMALL, "--only", "grouped", "--grouped-rows", "500"])
    assert result.exit_code == 0, result.output
    (line,) = (line for line in result.stdout.splitlines() if "×" in line)
    assert line.split()[:2] == ["500", "50"]


def test_no_time_is_given_for_wrong_values():
    with pytest.raises(AssertionError, match="the values differ from TorchRec's"):
        measure._require_same(measure.EIGHT_TASKS, {"ne": torch.ones(1)}, {"ne": torch.zeros(1)})


@pytest.mark.parametrize(
    "options", [["--ranks", "0"], ["--batch-size", "1000000", "--window-batches", "1000"]]
)
def test_bad_options_are_refused(options):
    assert CliRunner().invoke(bench.app, ["metrics", *options]).exit_code == 2
