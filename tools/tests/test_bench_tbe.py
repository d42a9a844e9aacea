import json

import pytest
import torch
from typer.testing import CliRunner

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_tools.__main__ import app
from recsys_tools.bench.tbe import measure
from recsys_tools.bench.tbe.batches import compulsory_bytes, make_batches
from recsys_tools.bench.tbe.workloads import load_workloads
from recsys_tools.errors import UserError

SMALL = {"tables": 3, "rows": [1000, 50], "dim": 8, "batch": 64, "bag": 3}
CPU = torch.device("cpu")


def write(tmp_path, **workloads):
    path = tmp_path / "shapes.json"
    path.write_text(json.dumps({"workloads": workloads}))
    return path


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "tbe", *map(str, arguments)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_times_the_users_shapes(tmp_path, device):
    name = "[red]$x$"
    path = write(tmp_path, **{name: {**SMALL, "ragged": True, "zipf": 1.1}}, other=SMALL)
    arguments = [path, "--device", device, "--only", name, "--batch-scale", 2]
    summary = json.loads(bench(*arguments, "--json", "--chart", tmp_path / "a.svg").stdout)
    (entry,) = summary["workloads"]
    assert entry["ids"] == pytest.approx(3 * 128 * 3, rel=0.1)
    best = min(figures["wall_ms"] for figures in entry["fbgemm_settings"].values())
    assert entry["speedup"]["wall"] == best / entry["ours"]["wall_ms"]
    assert set(entry["speedup"]) == ({"wall", "forward", "step"} if device == "cuda" else {"wall"})
    assert name in (tmp_path / "a.svg").read_text()
    assert name in bench(*arguments).stdout


def test_wrong_results_are_not_timed(tmp_path):
    (workload,) = load_workloads(write(tmp_path, small=SMALL), [])
    batch = make_batches(workload, CPU)[0]
    ours = measure.build(TableBatchedEmbeddingBags, workload, CPU, learning_rate=0.0101)
    theirs = measure.build(measure.SplitTableBatchedEmbeddingBagsCodegen, workload, CPU)
    with pytest.raises(UserError, match="our tables and FBGEMM's differ"):
        measure.check_agreement("small", ours, theirs, batch)


def test_batches_follow_the_power_law_and_differ(tmp_path):
    shapes = {"tables": 1, "rows": 4, "dim": 4, "batch": 5000, "bag": 2, "zipf": 1}
    (workload,) = load_workloads(write(tmp_path, small=shapes), [])
    first, second, *_ = make_batches(workload, CPU)
    shares = first.indices.bincount().sort().values / 10_000
    assert shares.tolist() == pytest.approx([0.12, 0.16, 0.24, 0.48], abs=0.02)
    assert not torch.equal(first.indices, second.indices)
    assert compulsory_bytes(workload, first) == 10_000 * 8 + 2 * 5000 * 16 + 3 * 4 * 16


def test_the_built_in_suite_loads():
    workloads = load_workloads(None, [])
    assert len(workloads) == 9
    assert sum(workloads[0].bags) == 214


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 6}, "multiple of 4"),
        ({"rows": [5, 0]}, "rows must be a whole number"),
        ({"rows": [5] * 4}, "4 values for 3 tables"),
        ({"batch": 10**9}, "more than 2,000,000,000 ids"),
        ({"zipf": "steep"}, "zipf must be a number"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"bags": 3}, "'bags' is not one of"),
    ],
)
def test_a_bad_workload_gets_one_line(tmp_path, changes, message):
    result = bench(write(tmp_path, mine={**SMALL, **changes}))
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "shapes.json: workload 'mine'" in line
    assert message in line


@pytest.mark.parametrize(
    ("text", "message"), [("{\n,", "line 2"), ("[]", "expected"), (None, "No")]
)
def test_a_bad_file_gets_one_line(tmp_path, text, message):
    path = tmp_path / "shapes.json"
    if text is not None:
        path.write_text(text)
    (line,) = bench(path).stderr.splitlines()
    assert f"{path}: " in line
    assert message in line
