"""What users stored with a release opens today, and goes on to give the values that it gave."""

import csv
import json
import pickle
import tarfile
import unicodedata
from pathlib import Path

import pytest

from recsys_monitoring import JsonLinesSink
from testkit.ranks import Ranks

from .. import serving
from ..recsys_command import predict, recsys, refusal, train
from . import checkpoint, job_state
from .compare import assert_holds
from .pickles import EVENTS, SAMPLES

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/samples.tar.xz"))
# 0.1.0 had no manager, and its run has an archive of its own.
LATER_RELEASES = [release for release in RELEASES if release != "0.1.0"]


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


@pytest.fixture(scope="module")
def ranks():
    with Ranks("cpu", 2) as ranks:
        yield ranks


def losses_under_each_plan(_kind, path):
    return {plan: checkpoint.load_and_go_on(path, plan) for plan in checkpoint.PLANS}


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_trains_on_under_any_plan(samples, ranks):
    stored = json.loads((samples / "checkpoint_losses.json").read_text())
    for losses in ranks.run(losses_under_each_plan, samples / "checkpoint"):
        assert_holds(losses, dict.fromkeys(checkpoint.PLANS, stored))


def restored_jobs(_kind, samples):
    return {
        "manager": job_state.restore_and_go_on(samples / "manager", "as_saved"),
        "resharded": job_state.restore_and_go_on(samples / "manager", "other_split"),
        "notes": job_state.load_notes_and_go_on(samples / "notes"),
    }


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_a_job_gets_back_its_rates_metrics_and_own_objects(samples, ranks):
    stored = json.loads((samples / "jobs.json").read_text())
    stored["resharded"] = stored["manager"]
    for rank, jobs in enumerate(ranks.run(restored_jobs, samples)):
        assert_holds(jobs, {name: of_ranks[rank] for name, of_ranks in stored.items()})


@pytest.mark.parametrize("release", RELEASES)
def test_an_event_file_is_appended_to_with_the_same_fields(samples):
    path = samples / "events.jsonl"
    stored = path.read_text().splitlines()
    for event in EVENTS:
        JsonLinesSink(path)(event)
    lines = path.read_text().splitlines()
    assert lines[: len(stored)] == stored
    assert_holds(list(map(json.loads, lines[len(stored) :])), list(map(json.loads, stored)))


@pytest.fixture
def scores(samples, monkeypatch):
    """Those of `day_1.csv`, by run. The runs look for their files in the working directory."""
    monkeypatch.chdir(samples)
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_a_stopped_run_resumes_to_the_scores_it_had(scores):
    assert predict("halfway", "day_1.csv") == pytest.approx(scores["halfway"], abs=1e-5)
    for stopped, finished in ("halfway", "run"), ("next", "next"):
        train("--out", stopped, "--resume")
        assert predict(stopped, "day_1.csv") == pytest.approx(scores[finished], abs=1e-3)


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_a_finished_run_is_scored_gone_on_from_and_served_as_before(scores):
    stored = pytest.approx(scores["run"], abs=1e-5)
    assert predict("run", "day_1.csv") == stored
    frozen = "--learning-rate", 0, "--embedding-learning-rate", 0
    train("day_1.csv", "--from", "run", "--out", "frozen", *frozen)
    assert predict("frozen", "day_1.csv") == stored

    assert recsys("export", "run", "model.pt2").exit_code == 0
    program, inputs = serving.load("model.pt2")
    described = json.loads(Path("inputs.json").read_text())["inputs"]
    for each in described.values():
        del each["values"]  # Prose.
    assert_holds(inputs, described)
    header, *rows = csv.reader(Path("day_1.csv").read_text("utf-8").splitlines())
    rows = [list(map(spelt_for_the_export, row)) for row in rows]
    assert program.module()(**serving.tensors(described, header, rows)).tolist() == stored


def spelt_for_the_export(cell):
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).casefold()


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
