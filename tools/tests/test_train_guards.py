"""No command trains on test files, writes over a run or an input, or takes one run for another."""

import shutil
from unittest import mock

import pytest

from .click_files import HEADER, as_text, click_rows, write
from .recsys_command import predict, recsys, refusal, train

QUICK = "--batch-size", 50, "--checkpoint-every", 2, "--table-rows", 64  # Four steps.


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """`first` is the parent of `next`, and `twin` has the rows of `first` and another seed."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for day in range(3):
            write(folder / f"{day}.csv", as_text([HEADER, *click_rows(200, day)]))
        train("0.csv", *QUICK, "--out", "first")
        train("0.csv", *QUICK, "--out", "twin", "--seed", 1)
        train("1.csv", *QUICK, "--out", "next", "--from", "first", "--test", "2.csv")
    return folder


@pytest.fixture
def copy(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path, dirs_exist_ok=True))
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "trained", "tested"),
    [
        ("d --test a b", "d", "a b"),
        ("d e --test=a b c --seed 1", "d e", "a b c"),
        ("d --json e --test a b --label x --test=c f", "d e", "a b c f"),
        ("--test a b -- d --test", "d --test", "a b"),
        ("--test a d", "d", "a"),
        ("--test a --test=b --json d e", "d e", "a b"),
        ("d --label --test e --test a", "d e", "a"),
        ("--test a b d", None, None),
        ("--test=a b --seed 1 d", None, None),
        ("--test a b --test c d", None, None),
        ("d --test a --json b", None, None),
    ],
)
def test_the_files_after_test_are_tested_on_or_asked_about(words, trained, tested):
    with mock.patch("recsys_tools.train.launch.launch", return_value=None) as launch:
        result = recsys("train", *words.split())
    if trained:
        given = launch.call_args.args[0].given
        assert (given["files"], given["test_files"]) == (trained.split(), tested.split())
    else:
        assert (result.exit_code, launch.called) == (2, False)
        assert "is 'b' to train on or to test on?" in result.stderr


def test_no_output_replaces_a_run_or_an_input(stored, copy):
    (copy / "link.pt2").symlink_to("next/settings.json")
    (copy / "rows.png").symlink_to("0.csv")
    (copy / "next/checkpoints").rename(copy / "scratch")
    (copy / "next/checkpoints").symlink_to(copy / "scratch")
    before = contents(copy)
    for words, message in [
        ("predict next 0.csv -o next/settings.json", "part of the run"),
        ("predict next 0.csv -o twin/../first/results.json", "part of the run"),
        ("predict next 0.csv -o next/tbe_stats.jsonl", "part of the run"),
        ("predict next 0.csv -o next/checkpoints/step-000000009", "part of the run"),
        ("predict next 0.csv -o scratch/step-000000004/.metadata", "the run's checkpoints"),
        ("predict next 0.csv -o next", "is a folder"),
        ("predict next 0.csv -o ./0.csv", "an input too"),
        (f"predict next 0.csv -o {stored}/1.csv", "an input too"),
        (f"predict next 0.csv -o {stored}/2.csv", "an input too"),
        ("evaluate next 0.csv --plot rows.png", "an input too"),
        ("export next link.pt2", "part of the run"),
        ("train 0.csv --out first/checkpoints/step-000000009", "part of the run"),
    ]:
        assert message in refusal(*words.split()), words
    assert contents(copy) == before
    write(copy / "settings.json", '{"editor": "vi"}')
    (copy / "checkpoints").mkdir()
    for output in ("next/scores.txt", "checkpoints/scores.txt"):
        predict("next", "0.csv", "-o", output)
        assert len((copy / output).read_text().split()) == 200


def test_a_resume_takes_no_other_parent_and_no_other_test_rows(stored, copy):
    before, resume = contents(copy), ["--out", "next", "--resume"]
    for options, message in [
        ("--from twin", "twin is not the run that this one began from"),
        ("--from typo", "typo is not a folder made by"),
        ("--test 0.csv", "the rows of --test are not those"),
        ("--split tail", "has --test; leave out --split"),
    ]:
        assert message in refusal("train", *resume, *options.split())
    assert contents(copy) == before
    assert train(*resume, "--from", "first", "--test", "2.csv")["steps"] == 4  # Both have moved.


def test_the_full_command_resumes_once_its_parent_is_deleted_but_not_replaced(copy):
    command = "1.csv", "--from", "first", "--out", "other", "--resume"
    expected = train(*command)["log_loss"]
    shutil.rmtree("first")
    assert train(*command)["log_loss"] == expected
    (copy / "first").symlink_to("twin")
    assert "first is not the run that this one began from" in refusal("train", *command)


def test_a_half_trained_model_never_stands_in_for_the_finished_one(copy):
    uses = ["export first m.pt2", "predict first 0.csv", "evaluate first 0.csv"]
    uses += ["train 1.csv --from first"]
    last = copy / "first/checkpoints/step-000000004"
    for harm in (lambda: (last / "__0_0.distcp").write_bytes(b""), lambda: shutil.rmtree(last)):
        harm()
        for words in uses:
            on_cpu = [] if "export" in words else ["--device", "cpu"]
            assert "--resume" in refusal(*words.split(), *on_cpu), words
    (copy / "first/results.json").unlink()
    assert "has not finished" in refusal(*uses[0].split())
    assert not (copy / "m.pt2").exists()
