import json

import pytest
from typer.testing import CliRunner

from recsys_tools.__main__ import app
from recsys_tools.bench.collectives import measure
from recsys_tools.ranks import RankFailure
from testkit.ranks import run_once

NAMES = [
    "reduce-scatter forward",
    "reduce-scatter backward",
    "all-to-all forward",
    "all-to-all backward",
    "replica all-reduce",
]


def bench(arguments):
    return CliRunner().invoke(app, ["bench", "collectives", *arguments.split()])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_collective_is_reported_at_every_size(device):
    result = bench(f"--device {device} --size 8KiB --size 1000 --dim 10 --repeats 3 --json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["machine"].startswith("gloo via TCP loopback" if device == "cpu" else "NCCL via")
    # Sizes round down to whole rows for each rank.
    expected = [(name, nbytes) for name in NAMES for nbytes in (960, 8160)]
    assert [(row["collective"], row["nbytes"]) for row in report["results"]] == expected
    for row in report["results"]:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        sent = row["nbytes"] if "all-reduce" in row["collective"] else row["nbytes"] / 2
        assert row["bus_gb_per_s"] == pytest.approx(sent / 1e9 / (row["p50_ms"] / 1e3))


def test_groups_of_one_have_only_the_all_reduce():
    result = bench("--ranks 3 --sharding-group-size 1 --size 4K --repeats 1")
    assert result.exit_code == 0, result.output
    assert [name for name in NAMES if name in result.stdout] == ["replica all-reduce"]
    assert "4,096" in result.stdout


def with_an_all_reduce_that_does_nothing(_kind):
    measure.all_reduce_coalesced = lambda *_: None
    measure.measure(measure.Settings(1, False, [64], 4, 1))


def test_a_wrong_result_gets_no_time():
    with pytest.raises(RankFailure, match="all-reduce of 64 bytes gave a wrong result"):
        run_once("cpu", 2, with_an_all_reduce_that_does_nothing)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size big", "'big' is not a size"),
        ("--size 0", "'0' is not a size"),
        ("--size 100000G", "lower --size"),
        ("--sharding-group-size 3", "must divide the 4 rank(s)"),
    ],
)
def test_bad_options_are_refused_in_one_line(arguments, message):
    result = bench(arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert len(result.output.splitlines()) == 1
