import json

import pytest
from typer.testing import CliRunner

from recsys_sharding import SyncStats
from recsys_sharding._sync.syncer import GradientSyncer, Syncer
from recsys_tools.__main__ import app
from recsys_tools.bench.sync import measure
from recsys_tools.bench.sync.workload import Settings
from recsys_tools.ranks import RankFailure
from testkit.ranks import run_once

SMALL = "--rows 20000 --tables 2 --dim 8 --batch-size 8 --repeats 1"


def bench(arguments):
    return CliRunner().invoke(app, ["bench", "sync", *arguments.split()])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_bytes_are_those_of_the_touched_rows(device):
    result = bench(
        f"{SMALL} --ranks 2 --sharding-group-size 1 --device {device} --json "
        "--steps 1 --percent 100"
    )
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["machine"].startswith("gloo via TCP loopback" if device == "cpu" else "NCCL via")
    step, everything = report["comparisons"]
    row_bytes, ids, counts = 8 * 4 + 4, 2 * 2 * 8 * 2, 2 * 3 * 8
    assert step["dense_nbytes"] == 20000 * row_bytes
    assert 0.9 * ids < step["rows"] <= ids
    assert 0 < step["nbytes"] - counts - step["rows"] * row_bytes <= 4 * ids
    assert everything["rows"] == 20000
    assert everything["nbytes"] == everything["dense_nbytes"] + counts
    step, everything = report["gradients"]
    assert 0 < step["nbytes"] - counts - step["rows"] * 8 * 4 <= 4 * ids
    assert everything["nbytes"] == 20000 * (8 * 4 + 1) + counts
    assert report["table_bytes"] == 20000 * 8 * 4


def test_the_table_shows_ours_beside_dense():
    result = bench(f"{SMALL} --steps 2 --inter-host")
    assert result.exit_code == 0, result.output
    for text in ("2 replicas", "2 steps", "stock ms", "dense is 0.7 MB", "Averaging gradients"):
        assert text in result.stdout


def with_a_sync_that_does_nothing(_kind, syncer):
    syncer.sync = lambda *_: SyncStats()
    measure.measure(Settings(1, False, 1, 100, 8, 4, 1, [1], [], 1))


@pytest.mark.parametrize(("syncer", "name"), [(Syncer, "the"), (GradientSyncer, "gradients'")])
def test_a_wrong_sync_gets_no_time(syncer, name):
    with pytest.raises(RankFailure, match=f"{name} sync after 1 step gave a wrong result"):
        run_once("cpu", 2, with_a_sync_that_does_nothing, syncer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 3", "must divide the 3 rank(s)"),
        ("--ranks 2", "two or more"),
        ("--dim 6", "multiple of 4"),
        ("--rows 2 --tables 3", "too few"),
        ("--percent nan", "--percent must be"),
        ("--rows 1000000000000", "lower --rows"),
        ("--steps 100000 --batch-size 100000", "--steps or the batch"),
    ],
)
def test_bad_options_are_refused_in_one_line(arguments, message):
    result = bench(arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert len(result.output.splitlines()) == 1
