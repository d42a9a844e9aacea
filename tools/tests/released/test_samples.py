"""What users stored with a release opens today, and goes on to give the values that it gave."""

import csv
import json
import pickle
import tarfile
from pathlib import Path

import pytest

from recsys_monitoring import JsonLinesSink
from testkit.ranks import run_once

from .. import serving
from ..recsys_command import predict, recsys, refusal, train
from . import checkpoint
from .compare import assert_holds
from .pickles import EVENTS, SAMPLES

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/samples.tar.xz"))


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder


def stored_pickles(release):
    with tarfile.open(HERE / release / "samples.tar.xz") as files:
        return [Path(name).stem for name in files.getnames() if name.endswith(".pickle")]


@pytest.fixture
def samples(release, tmp_path):
    return unpack(HERE / release / "samples.tar.xz", tmp_path / "samples")


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in stored_pickles(release)],
)
def test_a_pickle_loads_and_works(name, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = pickle.loads((samples / f"pickles/{name}.pickle").read_bytes())
    stored = json.loads((samples / f"pickles/{name}.json").read_text())
    assert_holds(SAMPLES[name].use(loaded), stored)


def losses_under_each_plan(_kind, path):
    return {plan: checkpoint.load_and_go_on(path, plan) for plan in checkpoint.PLANS}


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_trains_on_under_any_plan(samples):
    stored = json.loads((samples / "checkpoint_losses.json").read_text())
    for losses in run_once("cpu", 2, losses_under_each_plan, samples / "checkpoint"):
        assert_holds(losses, dict.fromkeys(checkpoint.PLANS, stored))


@pytest.mark.parametrize("release", RELEASES)
def test_an_event_file_is_appended_to_with_the_same_fields(samples):
    path = samples / "events.jsonl"
    stored = path.read_text().splitlines()
    for event in EVENTS:
        JsonLinesSink(path)(event)
    lines = path.read_text().splitlines()
    assert lines[: len(stored)] == stored
    assert_holds(list(map(json.loads, lines[len(stored) :])), list(map(json.loads, stored)))


def test_a_run_stored_in_format_1_resumes_to_the_scores_it_had(tmp_path):
    unpack(HERE / "0.1.0/run_format_1.tar.xz", tmp_path)
    stored = json.loads((tmp_path / "scores.json").read_text())
    log, folder = tmp_path / "clicks.csv", tmp_path / "run"
    assert predict(folder, log) == pytest.approx(stored["at_step_10"], abs=1e-5)
    train(log, "--out", folder, "--resume")
    assert predict(folder, log) == pytest.approx(stored["at_the_end"], abs=1e-3)


def test_a_run_stored_in_format_1_is_exported_gone_on_from_and_checked(tmp_path):
    unpack(HERE / "0.1.0/run_format_1.tar.xz", tmp_path)
    stored = pytest.approx(
        json.loads((tmp_path / "scores.json").read_text())["at_step_10"], abs=1e-5
    )
    log, folder = tmp_path / "clicks.csv", tmp_path / "run"
    (folder / "results.json").write_text('{"format_version": 1, "steps": 10}')
    frozen = "--learning-rate", 0, "--embedding-learning-rate", 0
    train(log, "--from", folder, "--out", tmp_path / "next", *frozen)
    assert predict(tmp_path / "next", log) == stored
    assert recsys("export", folder, tmp_path / "model.pt2").exit_code == 0
    program, inputs = serving.load(tmp_path / "model.pt2")
    header, *rows = csv.reader(log.read_text().splitlines())
    assert program.module()(**serving.tensors(inputs, header, rows)).tolist() == stored
    [data] = folder.glob("checkpoints/*/*.distcp")
    data.write_bytes(data.read_bytes()[::-1])
    assert "has changed since it was written" in refusal("predict", folder, log)
