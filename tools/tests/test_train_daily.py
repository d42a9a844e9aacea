"""`--from` starts from a finished run's weights, and `--test` tests on other files."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from recsys_tools.data import spool
from recsys_tools.data.features import continue_features, fit_features
from recsys_tools.data.order import Split
from recsys_tools.data.spool import Rows
from recsys_tools.train import placement
from testkit.ranks import KINDS

from .click_files import HEADER, as_text, click_rows, read, write
from .recsys_command import evaluate, predict, recsys, refusal, train

SCORES = ["auc", "log_loss", "normalized_entropy", "calibration", "test_rows"]
FROZEN = "--learning-rate", 0, "--embedding-learning-rate", 0


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The second day has 1,200 new users."""
    folder, rows = tmp_path_factory.mktemp("days"), [click_rows(n, n) for n in (600, 1500, 300)]
    for number, row in enumerate(rows[1][:1200]):
        row[3] = f"new{number}"
    return [write(folder / f"{n}.csv", as_text([HEADER, *day])) for n, day in enumerate(rows)]


@pytest.fixture(scope="module")
def first(days, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder, train(
        days[0], "--test", days[2], "--out", folder, "--embedding-dim", 8, "--hash-ids"
    )


def stored(run, ending):
    path = max(run.glob("checkpoints/step-*"))
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {key: torch.zeros(entry.size) for key, entry in entries.items() if key.endswith(ending)}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return next(iter(state.values()))


def test_with_test_files_all_rows_are_trained_on(days, first):
    folder, result = first
    assert (result["train_rows"], result["test_rows"]) == (600, 300)
    assert evaluate(folder, days[2]) == pytest.approx(
        {key: result[key] for key in SCORES}, abs=1e-5
    )
    schema, rows = read(days[0], hash_ids=True)
    used = len({row["ids"][schema.categorical.index("user_id")] % 8192 for row in rows})
    assert result["tables"]["user_id"] == {"rows": 8192, "full": used / 8192, "ids": used}


@pytest.mark.parametrize("device", KINDS)
def test_a_grown_table_keeps_every_ids_vector_and_state(days, first, tmp_path, device):
    (before, result), after = first, tmp_path / "next"
    options = "--from", before, "--test", days[2], "--out", after, "--batch-size", 100
    users = train(days[1], *options, *FROZEN, device=device)["tables"]["user_id"]
    assert predict(after, days[1]) == pytest.approx(predict(before, days[1]), abs=1e-6)
    assert users["rows"] == 32768
    assert users["ids"] == pytest.approx(1240, rel=0.02)
    assert (
        stored(after, "user_id.momentum1").view(4, -1) >= stored(before, "user_id.momentum1")
    ).all()
    assert stored(after, "linear.weight.step") == result["steps"] + 15
    again = train(days[1], "--from", after, "--test", days[2], *FROZEN, device=device)
    assert again["tables"]["user_id"] == users


@pytest.mark.parametrize("device", KINDS)
def test_it_resumes_on_two_replicas_from_a_parent_that_has_moved(days, first, tmp_path, device):
    parent, out = shutil.copytree(first[0], tmp_path / "parent"), ("--out", tmp_path / "next")
    expected = train(days[1], "--from", parent, "--batch-size", 100, *out, device=device)
    shutil.rmtree(tmp_path / "next/checkpoints")
    parent = parent.rename(tmp_path / "moved")
    assert "is not a folder made by" in refusal("train", *out, "--resume", "--device", "cpu")
    replicas = "--ranks", 2, "--sharding-group-size", 1
    result = train(*out, "--resume", "--from", parent, *replicas, device=device)
    assert [result[key] for key in SCORES] == pytest.approx(
        [expected[key] for key in SCORES], abs=2e-4
    )
    assert result["tables"] == expected["tables"]


@pytest.mark.gpu
def test_tables_grow_in_host_memory_too(days, first, tmp_path, monkeypatch):
    options = days[1], "--from", first[0], "--batch-size", 100
    train(*options, "--out", tmp_path / "cpu")
    memory = [placement.FreeMemory("host", 1 << 34, 2_000_000)]
    monkeypatch.setattr(placement, "measure_free_memory", lambda _: memory)
    assert "host memory" in recsys("train", *options, "--out", tmp_path / "host").stderr
    expected = pytest.approx(predict(tmp_path / "cpu", days[1]), abs=1e-3)
    assert predict(tmp_path / "host", days[1]) == expected


def test_a_drifted_number_keeps_what_was_learned(days, first, tmp_path):
    """Even with no training, since the prices' logarithms have only moved."""
    rows = [[row[0], f"{1000 * float(row[1]) + 999:.0f}", *row[2:]] for row in click_rows(600, 600)]
    dearer = write(tmp_path / "dearer.csv", as_text([HEADER, *rows]))
    options = "--from", first[0], "--test", days[2], "--batch-size", 600, *FROZEN
    train(dearer, *options, "--out", tmp_path / "next")
    assert predict(tmp_path / "next", dearer) == pytest.approx(predict(first[0], days[0]), abs=1e-4)


DRIFTS = {
    "level": (lambda z: 100 * 1.1**z, lambda z: 400 * 1.1**z, True),
    "wider": (lambda z: 100 * 1.1**z, lambda z: 100 * 1.5**z, True),
    "narrower": (lambda z: 100 * 1.5**z, lambda z: 100 * 1.01**z, True),
    "timestamp": (lambda z: 1.7e9 + 15000 * z, lambda z: 1.7e9 + 86400 + 15000 * z, True),
    "two values": (lambda z: 100 + 10 * (z > 0), lambda z: 400 + 40 * (z > 0), True),
    "a little": (lambda z: 100 * 1.1**z, lambda z: 110 * 1.12**z, False),
    "commoner flag": (lambda z: z > 2.5, lambda z: z > 1, False),
    "rarer flag": (lambda z: z > 0, lambda z: z > 2, False),
    "missing": (lambda z: z, lambda z: z * np.nan, False),
}


@pytest.mark.parametrize("kind", DRIFTS)
def test_only_a_number_that_has_drifted_gets_a_new_scale(kind):
    *makers, has_drifted = DRIFTS[kind]
    z = np.random.default_rng(0).normal(size=1000)
    with spool.temporary_file() as path:
        features = []
        for make in makers:
            rows = Rows.of(z > 0, np.float32(make(z))[None], np.empty((0, 1000)), [])
            part = Split(spool.Spool(rows.widths, [(path, [spool.append(path, rows)])]), False, 0)
            features.append(fit_features(part, labels=1))
        scaled, drifted = continue_features(*features, [0], part)
    wanted = features[has_drifted]
    assert (scaled.means, scaled.deviations) == (wanted.means, wanted.deviations)
    assert drifted == [0] * has_drifted


def test_a_parents_column_that_gives_the_label_away_must_be_asked_for(days, first, tmp_path):
    rows = [[row[0], f"{9 * int(row[0])}.5", *row[2:]] for row in click_rows(200)]
    options = write(tmp_path / "a.csv", as_text([HEADER, *rows])), "--from", first[0]
    assert "uses 'price', which gives the label away" in refusal("train", *options)
    assert "'city', which the run of --from uses as categorical" in refusal(
        "train", *options, "--dense", "price,city"
    )
    done = recsys("train", *options, "--dense", "pri*", "--batch-size", 200, "--device", "cpu")
    assert done.exit_code == 0
    assert "warning: 'price'" in done.stderr


def test_tables_at_their_limit_are_warned_of(days):
    said = recsys("train", days[1], "--table-rows", 64, "--batch-size", 600, "--device", "cpu")
    assert "such as 'user_id', are full" in said.stderr
    said = recsys("train", days[1], "--table-rows", 64, "--hash-ids", "--device", "cpu")
    assert "100.0% of 64 rows in use" in said.stdout
    assert "such as 'user_id', have fewer than two rows for each id" in said.stderr


def test_what_would_mislead_is_refused(days, first, tmp_path):
    parent = shutil.copytree(first[0], tmp_path / "parent")
    zeros = write(
        tmp_path / "zeros.csv", as_text([HEADER, *(["0", *r[1:]] for r in click_rows(9))])
    )
    for options, message in [
        (["--from", parent], "--from needs FILE"),
        (["--test", days[2]], "--test needs FILE"),
        ([days[1], "--from", parent, "--embedding-dim", 16], "--embedding-dim differs from"),
        ([days[1], "--from", parent, "--out", parent], "already holds a run"),
        ([days[1], "--test", days[2], "--split", "random"], "leave out --split"),
        ([days[1], "--test", zeros], "testing needs both 0 and 1"),
    ]:
        assert message in refusal("train", *options)
    (max(parent.glob("checkpoints/*")) / "__0_0.distcp").write_bytes(b"")
    assert "--resume rebuilds it" in refusal("train", days[1], "--from", parent, "--device", "cpu")
    (parent / "results.json").unlink()
    assert "has not finished" in refusal("train", days[1], "--from", parent)
