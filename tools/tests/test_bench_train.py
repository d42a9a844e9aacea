"""`recsys bench train` reports the command's own speed beside stock's."""

import json

import pytest

from recsys_tools.bench.train.log import write_log

from .click_files import read
from .recsys_command import recsys, refusal


def test_the_generated_file_is_read_as_criteos(tmp_path):
    write_log(tmp_path / "log.tsv", 300)
    schema, rows = read(tmp_path / "log.tsv")
    assert (len(schema.dense), len(schema.categorical), len(rows)) == (13, 26, 300)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_reports_each_figure(device):
    options = ["--rows", 400, "--batch-size", 32, "--steps", 2, "--device", device, "--json"]
    done = recsys("bench", "train", *options)
    assert done.exit_code == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["rows"], result["batch_size"]) == (400, 32)
    assert result["speedup"] == result["samples_per_second"] / result["stock_samples_per_second"]
    assert result["command_seconds"] > 320 / result["samples_per_second"] > 0


def test_losses_that_differ_from_stocks_are_refused(monkeypatch):
    def spoil(model):
        model.module.linear.weight.data.fill_(0.1)

    monkeypatch.setattr("recsys_tools.bench.train.stock.accelerate", spoil)
    assert "differ from stock's" in refusal("bench", "train", "--rows", 200, "--device", "cpu")
