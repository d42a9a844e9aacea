"""A run survives kills, full disks and damage, and is never overwritten or trusted with code."""

import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys

import pytest

from recsys_sharding._checkpoint.files import chains
from recsys_tools.train.run_folder import RunFolder
from testkit.pickles import MakesFolder

from .click_files import HEADER, as_text, click_rows, write
from .recsys_command import finish, predict, recsys, refusal, start, train

ROWS = click_rows(600)
OPTIONS = ["--checkpoint-every", 5, "--device", "cpu", "--hash-ids"]  # 15 steps, on any kernel.


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "clicks.csv", as_text([HEADER, *ROWS]))


@pytest.fixture(scope="module")
def finished(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(log, *OPTIONS, "--out", folder)
    return folder


@pytest.fixture(scope="module")
def expected(log, finished):
    return pytest.approx(predict(finished, log), abs=1e-6)


@pytest.fixture
def interrupted(finished, tmp_path):
    """The run as it was after its checkpoint of step 10."""
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step-000000015")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def die_before(event, name, count, max_links=chains.MAX_LINKS):
    chains.MAX_LINKS, seen = max_links, itertools.count(1)

    def watch(happening, arguments):
        if happening == event and name in str(arguments[0]) and next(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_kills_at_each_stage_of_saving_do_not_change_the_result(log, expected, tmp_path):
    folder = tmp_path / "run"
    command = ["train", log, *OPTIONS, "--out", folder, "--resume"]
    moments = [
        (("os.rename", "settings.json", 1), []),
        (("open", ".metadata", 1), []),  # The tensors are written, and nothing else.
        (("os.remove", "step-000000010/unfinished", 1), [5]),
        # It is being deleted, since with no links step 10 does not build on it.
        (("os.remove", "step-000000005/checksums.json", 1, 0), [10, 15]),
    ]
    for moment, intact_steps in moments:
        assert finish(start(tmp_path / "log", command, die_before, *moment)) == -signal.SIGKILL
        assert "damaged" not in (tmp_path / "log").read_text()
        found = [
            path for path in folder.glob("checkpoints/*") if not (path / "unfinished").exists()
        ]
        assert sorted(int(path.name[5:]) for path in found) == intact_steps
    train("--out", folder, "--resume")
    assert predict(folder, log) == expected


def test_a_checkpoint_has_only_changed_rows_but_the_last_needs_no_other(
    log, finished, expected, tmp_path
):
    folder = shutil.copytree(finished, tmp_path / "run")
    first, second, _ = sorted(folder.glob("checkpoints/*"))
    sizes = [sum(map(len, contents(each).values())) for each in (first, second)]
    assert sizes[1] < sizes[0] / 2
    shutil.rmtree(first)
    assert predict(folder, log) == expected


def test_a_failed_write_leaves_the_last_checkpoint(log, expected, interrupted, tmp_path):
    (interrupted / "tbe_stats.jsonl").unlink()
    before = contents(interrupted / "checkpoints")
    command = ["train", *OPTIONS, "--out", interrupted, "--resume"]
    assert finish(start(tmp_path / "log", command, limit_file_size, 100_000)) == 1
    said = (tmp_path / "log").read_text()
    assert "step-000000015' (File too large); free some space" in said
    assert "Traceback" not in said
    assert contents(interrupted / "checkpoints") == before
    train("--out", interrupted, "--resume")
    assert predict(interrupted, log) == expected


@pytest.mark.parametrize("kernel", ["triton", "fbgemm"])
def test_statistics_continue_after_a_resume(interrupted, kernel):
    path = interrupted / "tbe_stats.jsonl"
    before = {json.loads(line)["module"] for line in path.read_text().splitlines()}
    path.unlink()
    step = 10
    train("--out", interrupted, "--resume", "--kernel", kernel)
    events = [json.loads(line) for line in path.read_text().splitlines()]
    assert min(event["step"] for event in events) in (step, step + 1)  # FBGEMM sizes come first.
    assert {event["module"] for event in events} == (before if kernel == "triton" else {"tbe"})


def test_a_run_resumes_on_other_ranks_and_another_kernel(log, finished, interrupted):
    train("--out", interrupted, "--resume", "--ranks", 2, "--kernel", "fbgemm")
    assert predict(interrupted, log) == pytest.approx(predict(finished, log), abs=1e-4)


def test_a_damaged_checkpoint_is_replaced_by_the_one_before(log, finished, expected, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    [file] = folder.glob("checkpoints/step-000000015/*.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    said = recsys("train", "--out", folder, "--resume", "--device", "cpu").stderr
    assert "has changed since it was written" in said
    assert "Resuming after step 10 of 15" in said
    assert predict(folder, log) == expected


def test_a_run_is_not_overwritten_or_continued_as_another(log, interrupted, tmp_path):
    before, out = contents(interrupted), ["--out", interrupted]
    other = write(tmp_path / "other.csv", as_text([HEADER, *ROWS[::-1]]))
    assert "already holds a run" in refusal("train", log, *out)
    assert "--seed set to 0, not 1" in refusal("train", *out, "--resume", "--seed", 1)
    assert "are not the 600 that the run started on" in refusal("train", other, *out, "--resume")
    with RunFolder(interrupted).locked():
        assert "still going" in refusal("train", *out, "--resume")
    assert contents(interrupted) == before


def test_a_mistyped_folder_does_not_resume_as_a_generated_run(tmp_path):
    assert "holds no run to resume" in refusal("train", "--out", tmp_path / "typo", "--resume")


def test_a_stack_that_cannot_train_leaves_no_run_behind(log, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = recsys("train", log, "--out", tmp_path, "--device", "cuda")
    assert result.exit_code == 1
    assert "no GPU is visible" in result.stderr
    assert train(log, "--out", tmp_path)["steps"] == 15


def test_loading_runs_no_code(interrupted, tmp_path):
    shutil.rmtree(interrupted / "checkpoints/step-000000010")
    [metadata] = interrupted.glob("checkpoints/*/.metadata")
    metadata.write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    (metadata.parent / "checksums.json").unlink()
    assert "mkdir, which no index holds" in refusal("train", "--out", interrupted, "--resume")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["settings.json", "checkpoints/step-000000010/checkpoint.json"])
def test_a_later_format_asks_for_an_upgrade(name, log, interrupted):
    path = interrupted / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    (interrupted / "checkpoints/step-000000010/checksums.json").unlink()
    assert "upgrade recsys-" in refusal("predict", interrupted, log)


def test_a_renamed_checkpoint_and_changed_settings_are_not_used(interrupted):
    path = interrupted / "checkpoints/step-000000010"
    path.rename(path.with_name("step-000000007"))
    assert "gives step 10" in recsys("train", "--out", interrupted, "--resume").stderr
    path = interrupted / "settings.json"
    path.write_text(path.read_text().replace('"epochs": 1', '"epochs": 2'))
    assert "settings.json cannot be read (it has changed" in refusal("predict", interrupted, path)
