import json

import pytest
from typer.testing import CliRunner

from recsys_tools.__main__ import app
from recsys_tools.bench.votes import command, measure
from recsys_tools.ranks import RankFailure
from testkit.ranks import run_once

CASES = ["graph step", "eager step", "all-reduce", "all-to-all"]


def bench(arguments):
    result = CliRunner().invoke(app, ["bench", "votes", "--steps", "3", *arguments.split()])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_both_sides_of_every_case_are_timed_at_every_size():
    report = json.loads(bench("--ranks 3 --lookups 2 --json"))
    assert list(report["measured_us"]) == ["2", "3"]
    assert list(report["model_us"]) == CASES
    for cases in report["measured_us"].values():
        assert list(cases) == CASES
        assert all(sides["ours"] > 0 and sides["gloo"] > 0 for sides in cases.values())


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_table_has_a_model_if_there_are_two_sizes(ranks):
    assert ("2,046" in bench(f"--ranks {ranks}")) == (ranks > 2)


def test_the_model_extends_each_sides_line():
    measured = {
        ranks: {name: {"ours": 5 + 10 * hops, "gloo": 3 * ranks} for name in CASES}
        for hops, ranks in enumerate((2, 4, 8), 1)
    }
    model = command._extrapolate(measured, packing_us=100, lookups=2)
    assert [model[name]["ours"] for name in CASES] == pytest.approx([105, 305, 105, 205])
    assert [model[name]["gloo"] for name in CASES] == pytest.approx([3072] * 4)


def with_a_union_that_does_nothing(_kind):
    measure._Ours.union = lambda _, masks: lambda: masks
    measure.measure(measure.Settings(1, 0, 1))


def test_a_wrong_result_gets_no_time():
    with pytest.raises(RankFailure, match="graph step on 2 ranks gave a wrong result"):
        run_once("cpu", 2, with_a_union_that_does_nothing)
