import json

from typer.testing import CliRunner

from recsys_tools import bench

SMALL = [
    "monitoring",
    "--device=cpu",
    "--tables=1",
    "--batch-size=4",
    "--interval=2",
    "--repeats=2",
]


def test_the_timed_steps_do_report():
    result = CliRunner().invoke(bench.app, [*SMALL, "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    (row,) = report["statistics"]
    # Three reports of two times and three counts, and the two sizes once.
    assert (row["batch_size"], row["events"]) == (4, 3 * 5 + 2)
    assert len(report["call_nanoseconds"]) == 5


def test_a_whole_dlrm_reports_each_of_its_tables():
    result = CliRunner().invoke(bench.app, [*SMALL, "--dlrm", "--json"])
    assert result.exit_code == 0, result.output
    (row,) = json.loads(result.stdout)["statistics"]
    assert (row["step"], row["events"]) == ("dlrm", 3 * (2 + 26 * 3) + 26 * 2)


def test_the_text_names_both_costs():
    result = CliRunner().invoke(bench.app, SMALL)
    assert "after its one emission" in result.stdout
    assert "Statistics every 2 steps" in result.stdout


def test_a_batch_too_large_is_refused():
    assert CliRunner().invoke(bench.app, [*SMALL, "--bag=1000000000"]).exit_code == 2
