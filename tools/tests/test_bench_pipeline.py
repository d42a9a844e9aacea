import json

import pytest
import torch
from typer.testing import CliRunner

from recsys_tools.bench import app
from recsys_tools.bench.common import dlrm, dlrm_shape
from recsys_tools.bench.pipeline import command, measure, meters, results
from recsys_tools.errors import UserError

SMALL = ["pipeline", "--batch-size=8", "--max-rows=50", "--steps=2", "--rounds=1"]
NAMES = ["plain", "stock", "ours", "+in-place", "+kernels"]


def result(variant, p50):
    return results.Result(8, variant, p50, p50, p50, 2**30, None, None, None, 0.0)


@pytest.mark.parametrize("model", ["cross", "sequence"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_run(device, model, tmp_path):
    arguments = [*SMALL, f"--device={device}", "--ragged", f"--trace={tmp_path}", "--json"]
    arguments += [f"--model={model}", f"--chart={tmp_path}/chart.svg"]
    run = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert run.exit_code == 0, run.output
    rows = json.loads(run.stdout)["results"]
    assert [row["variant"] for row in rows] == NAMES + ["+graphs"] * (device == "cuda")
    for row in rows:
        assert 0 < row["p50_ms"] <= row["p90_ms"]
        assert row["peak_rss_bytes"] > 2**26
        assert (row["gpu_busy_ms"] is None) == (device == "cpu")
        assert (row["peak_allocated_bytes"] is None) == (device == "cpu")
        assert row["model"] == model
    assert device == "cpu" or 0 < rows[-1]["launches"] < rows[1]["launches"]
    assert f"{rows[-1]['speedup']:.1f}×" in (tmp_path / "chart.svg").read_text()
    assert len(list(tmp_path.glob("*.json"))) == len(rows)
    assert json.loads((tmp_path / f"{model}-ours-batch8-rank0.json").read_text())["traceEvents"]


def test_shares_add_up_to_the_gain():
    rows = [result(*each) for each in zip(NAMES, (12, 10, 8, 9, 2), strict=True)]
    results.compare_with_stock(rows)
    assert [row.share_of_gain for row in rows] == [None, None, 0.25, -0.125, 0.875]
    assert rows[-1].speedup == 5
    columns = {column.header: list(column.cells) for column in command._table("", rows).columns}
    assert columns["share"] == ["-", "-", "25%", "-12%", "88%"]
    assert columns["RSS MB"] == ["1,024"] * 5


def test_without_a_gain_there_are_no_shares():
    rows = [result(name, 10) for name in NAMES]
    results.compare_with_stock(rows)
    assert {row.share_of_gain for row in rows} == {None}


def test_busy_time_counts_overlapping_streams_once():
    assert meters.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.parametrize("loss", [0.71, float("nan")])
def test_a_variant_with_other_losses_gets_no_time(loss):
    plain, other = measure._Run([0.7, 0.7], [1.0], {}), measure._Run([0.7, loss], [1.0], {})
    with pytest.raises(UserError, match="differ from the first row's"):
        measure._summarize(
            measure._Case(results.Model.dlrm, 8, []), results.VARIANTS[2], [other], plain
        )


def test_batch_sizes_are_logged_and_ids_are_in_range(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    batches = dlrm.make_batches(1000, 1024, torch.device("cpu"))[:2]
    features = batches[0].sparse_features.to_dict().values()
    for ids, rows in zip(features, dlrm_shape.capped_rows(1000), strict=True):
        assert 0 <= ids.values().min() < ids.values().max() < rows
    measure._log_sizes(batches, 1024)
    # 214 ids of 8 bytes; 26 lengths, 13 dense values and a label of 4.
    assert "rank 1: batches of 1,024 samples take 1.83 MB, 1.83 MB; 3.66 MB in total" in (
        capsys.readouterr().err
    )


def test_a_trace_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    run = CliRunner().invoke(app, [*SMALL, "--device=cpu", f"--trace={tmp_path}/file/traces"])
    assert run.exit_code == 1
    assert "cannot write traces" in run.stderr
