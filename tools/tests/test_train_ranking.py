"""Several labels, weights, groups, times, shared tables and raw ids, from `train` to `export`."""

import random
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pytest
from torch.export.passes import move_to_device_pass

from recsys_tools import memory_cap
from recsys_tools.data import sizes, spool
from recsys_tools.data.features import fit_features
from recsys_tools.data.ids import mix
from recsys_tools.data.order import Split
from recsys_tools.data.spool import Rows
from recsys_tools.train.job import prepare_job
from recsys_tools.train.settings import Request
from testkit.ranks import KINDS

from . import serving
from .click_files import as_text, write
from .recsys_command import evaluate, recsys, refusal, train

HEADER = ["click", "buy", "w", "user", "item", "history", "ts", "seen_at", "views"]
FLAGS = ["--label", "click", "--label", "buy", "--weight", "w", "--group", "user"]
FLAGS += ["--share", "history,item", "--batch-size", 200]
FROZEN = "--learning-rate", 0, "--embedding-learning-rate", 0


def ranking_rows(count, seed, users=40):
    """A click depends on the hour of `ts`, and a buy on the weekday of `seen_at`."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ts, seen = (rng.randrange(1_700_000_000, 1_800_000_000) for _ in range(2))
        seen = datetime.fromtimestamp(seen, timezone.utc)
        click = (ts // 3600 % 6 < 3) == (rng.random() < 0.9)
        buy = (seen.weekday() in (1, 4)) == (rng.random() < 0.9)
        user = f"u{rng.randrange(users)}" * (rng.random() < 0.9)
        history = "|".join(map(str, rng.sample(range(50), rng.randrange(4))))
        views = rng.randrange(100) if rng.random() < 0.8 else -9999
        cells = (
            int(click),
            int(buy),
            rng.choice([0, 10, 35.5]),
            user,
            rng.randrange(50),
            history,
            ts,
        )
        rows.append([*map(str, cells), seen.isoformat(), str(views)])
    return rows


TRAIN, TEST = ranking_rows(4000, 0), ranking_rows(600, 1, users=50)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    return [write(folder / f"{n}.csv", as_text([HEADER, *r])) for n, r in enumerate((TRAIN, TEST))]


@pytest.fixture(scope="module")
def run(days, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(days[0], "--test", days[1], *FLAGS, "--out", folder)


def predictions(folder, file, device="cpu"):
    result = recsys("predict", folder, file, "--device", device)
    assert result.exit_code == 0, result.stderr
    return np.loadtxt(result.stdout.splitlines(), delimiter=",")


def without(names, rows, header=HEADER):
    return [
        [cell for name, cell in zip(header, row, strict=True) if name not in names]
        for row in [header, *rows]
    ]


def test_each_labels_weighted_scores_are_those_of_its_predictions(days, run, tmp_path):
    from sklearn import metrics as sk  # Slow, and ranks import this file.

    (folder, result), columns = run, dict(zip(HEADER, np.array(TEST).T, strict=True))
    unlabelled = write(tmp_path / "a.csv", as_text(without(["click", "buy", "w"], TEST)))
    weights = columns["w"].astype(float)
    users = [(columns["user"] == user) & (weights > 0) for user in set(columns["user"]) - {""}]
    for label, scores in zip(("click", "buy"), predictions(folder, unlabelled).T, strict=True):
        labels = columns[label].astype(int)
        mixed = [own for own in users if len(set(labels[own])) == 2]
        aucs = [sk.roc_auc_score(labels[u], scores[u], sample_weight=weights[u]) for u in mixed]
        ndcgs = [sk.ndcg_score([labels[u]], [scores[u]], k=10) for u in users]
        expected = {
            "auc": sk.roc_auc_score(labels, scores, sample_weight=weights),
            "log_loss": sk.log_loss(labels, scores, sample_weight=weights),
            "calibration": weights @ scores / (weights @ labels),
            "group_auc": np.average(aucs, weights=[weights[u].sum() for u in mixed]),
            "group_ndcg": np.average(ndcgs, weights=[weights[u].mean() for u in users]),
        }
        own = result["labels"][label]
        assert {key: own[key] for key in expected} == pytest.approx(expected, abs=2e-4)
        assert own["auc"] > 0.8
    assert result["auc"] == result["labels"]["click"]["auc"]
    evaluated = evaluate(folder, days[1], "--plot", tmp_path / "curves.svg")
    assert evaluated["labels"]["buy"] == pytest.approx(result["labels"]["buy"], abs=1e-5)
    assert (evaluated["test_rows"], result["tables"].keys()) == (
        600,
        {"item,history", "user", "views"},
    )
    assert (result["tables"]["item,history"]["ids"], result["tables"]["user"]["ids"]) == (50, 41)
    unweighted = write(tmp_path / "b.csv", as_text(without(["w"], TEST)))
    assert "no column 'w'" in refusal("evaluate", folder, unweighted)
    lines = recsys(
        "evaluate", folder, unweighted, "--weight", "", "--group", "ts"
    ).stdout.splitlines()
    assert lines[0].split() == ["Label", "click", "buy"]
    assert lines[5].split()[-2:] == ["none", "none"]


@pytest.mark.parametrize("device", KINDS)
def test_two_replicas_give_one_ranks_scores(days, run, device):
    result = train(
        days[0], "--test", days[1], *FLAGS, "--ranks", 2, "--sharding-group-size", 1, device=device
    )
    assert result["labels"]["buy"] == pytest.approx(run[1]["labels"]["buy"], abs=2e-3)
    assert result["tables"] == run[1]["tables"]


@pytest.mark.parametrize("device", KINDS)
def test_the_export_gives_predicts_scores(days, run, tmp_path, device):
    header = [*HEADER, "price"]  # A number that comes after the parent's times.
    rows = [[*row, f"{n / 7:.3f}"] for n, row in enumerate(TEST)]
    later, folder = write(tmp_path / "later.csv", as_text([header, *rows])), tmp_path / "run"
    train(later, "--from", run[0], "--out", folder)
    assert recsys("export", folder, tmp_path / "model.pt2").exit_code == 0
    program, inputs = serving.load(tmp_path / "model.pt2")
    module = move_to_device_pass(program, device).module()
    tensors = {
        name: each.to(device) for name, each in serving.tensors(inputs, header, rows).items()
    }
    np.testing.assert_allclose(
        module(**tensors).cpu(), predictions(folder, later, device), atol=1e-5
    )
    tensors = serving.tensors(inputs, header, [[*TEST[0][:7], "31/01/2027", "1", "2"]])
    with pytest.raises(RuntimeError, match="a time is not written as"):
        module(**{name: each.to(device) for name, each in tensors.items()})


def test_weights_count_in_the_loss(tmp_path):
    """Half of the rows are clicks, but a fifth of the weight."""
    rows = [[str(n % 2), f"u{n // 2 % 7}", "1" if n % 2 else "4"] for n in range(1500)]
    log = write(tmp_path / "a.csv", as_text([["click", "user", "w"], *rows]))
    train(log, "--weight", "w", "--batch-size", 100, "--out", tmp_path / "run")
    assert predictions(tmp_path / "run", log).mean() == pytest.approx(0.2, abs=0.02)


def test_a_shared_table_finds_an_item_in_its_history(tmp_path):
    rng, rows = random.Random(0), []
    for _ in range(10_000):
        seen, click = rng.sample(range(2000), 3), rng.randrange(2)
        item = rng.choice(seen) if click else rng.randrange(2000)
        rows.append([str(click), str(item), "|".join(map(str, seen))])
    log = write(tmp_path / "a.csv", as_text([["click", "item", "history"], *rows]))
    assert train(log, "--share", "item,history", "--batch-size", 64)["auc"] > 0.88


def test_a_date_of_birth_gives_the_age_and_keeps_its_scale_on_a_later_day(tmp_path):
    def log(name, first, days):
        born = [first + timedelta(days=n * 7919 % days) for n in range(1500)]
        rows = [
            [str(int((day.year < 1975) == (n % 10 < 9))), str(day)] for n, day in enumerate(born)
        ]
        return write(tmp_path / name, as_text([["click", "born"], *rows]))

    wide = log("0.csv", date(1945, 1, 1), 22_000)
    assert train(wide, "--batch-size", 32, "--out", tmp_path / "run")["auc"] > 0.85
    narrow = log("1.csv", date(1990, 1, 1), 7)
    with prepare_job(Request({"files": [narrow], "from_run": str(tmp_path / "run")})) as job:
        assert np.expm1(job.record.features.means[0]) == pytest.approx(27_000, rel=0.03)


def test_ids_whose_hashes_meet_have_a_row_each(tmp_path):
    rows = [[str(int(n % 2 == (n % 10 < 9))), ("item0", "item123")[n % 2]] for n in range(600)]
    log = write(tmp_path / "a.csv", as_text([["click", "item"], *rows]))
    assert train(log, "--hash-ids")["auc"] == 0.5
    assert train(log)["auc"] > 0.85


@pytest.mark.parametrize("device", KINDS)
def test_a_later_day_brings_ids_and_columns_and_starts_as_its_parent(days, run, tmp_path, device):
    rows, header = ranking_rows(3000, 2, users=5000), ["promo", "Cost", "at", *HEADER]
    rows = [
        ["ab"[int(row[0]) ^ (n % 9 == 0)], f"{n / 7:.3f}", row[7], *row]
        for n, row in enumerate(rows)
    ]
    later = write(tmp_path / "later.csv", as_text([header, *rows]))
    known = [row for row in rows if len(row[6]) < 3]
    known = write(tmp_path / "known.csv", as_text([header, *known]))
    options = later, "--from", run[0], "--test", known, "--batch-size", 1000
    result = train(*options, *FROZEN, "--out", tmp_path / "frozen", device=device)
    assert result["tables"]["user"]["ids"] == len(
        {row[3] for row in TRAIN} | {row[6] for row in rows}
    )
    # Only the new tables' small first values differ.
    before, after = (predictions(folder, known) for folder in (run[0], tmp_path / "frozen"))
    np.testing.assert_allclose(after, before, atol=0.006)

    gone = write(tmp_path / "gone.csv", as_text(without(["ts"], rows, header)))
    assert "uses ts, which is gone" in refusal("train", gone, "--from", run[0])
    options = gone, "--from", run[0], "--ignore", "ts", "--out", tmp_path / "next", "--resume"
    said = recsys("train", *options, "--device", device)
    assert "Columns that are taken up: Cost, at, promo" in said.stderr
    assert train(*options, device=device)["auc"] > 0.8  # From `promo` alone.


def test_a_column_that_has_filled_is_taken_up_wherever_it_stands(tmp_path):
    rows = [[str(n % 2), f"u{n % 7}", str(n % 5), "ab"[n % 2 ^ (n % 9 == 0)]] for n in range(600)]
    first = write(
        tmp_path / "0.csv",
        as_text([["click", "user", "age", "promo"], *([*r[:3], ""] for r in rows)]),
    )
    train(first, "--categorical", "3", "--out", tmp_path / "run")
    second = write(
        tmp_path / "1.csv", as_text(r[::-1] for r in [["click", "USER", "age", "promo"], *rows])
    )
    given = {"files": [second], "from_run": str(tmp_path / "run")}
    with prepare_job(Request(given)) as job:
        schema, settings = job.record.schema, job.record.settings
    assert (schema.categorical, schema.ignored) == (["age", "user", "promo"], {})
    assert (schema.columns, settings.categorical) == (["promo", "age", "user", "click"], ["age"])


def test_what_cannot_work_is_refused(days, run, tmp_path):
    bad = [[*row[:2], "-1" if n == 7 else row[2], *row[3:]] for n, row in enumerate(TEST)]
    no_buys = [[*row[:2], "0" if row[1] == "1" else row[2], *row[3:]] for row in TEST]
    bad, no_buys = (
        write(tmp_path / f"{n}.csv", as_text([HEADER, *r])) for n, r in enumerate((bad, no_buys))
    )
    unweighted = write(tmp_path / "2.csv", as_text([[*r[:2], *r[3:]] for r in (HEADER, *TEST)]))
    for options, message in [
        ([bad, *FLAGS], "line 9: column 'w': the weight is negative"),
        (
            [no_buys, *FLAGS],
            "label buy has a single class: it is 0 in all rows that have any weight",
        ),
        ([days[1], "--label", "buy", "--label", "BUY"], "--label names 'buy' twice"),
        ([days[1], "--label", "click,buy"], "names several columns; repeat --label"),
        ([unweighted, "--from", run[0]], "To do without it, pass --weight ''"),
        ([days[1], "--label", "buy", "--group", "shop"], "--group names no column"),
        ([days[1], "--label", "buy", "--share", "item"], "--share takes two or more columns"),
        ([days[1], *FLAGS, "--dense", "item"], "--dense and --share both name 'item'"),
        (
            [days[1], "--embedding-dim", 4, *(f"--label=views>{n}" for n in range(5))],
            "have 4 labels",
        ),
        (
            [days[1], "--from", run[0], "--kernel", "fbgemm"],
            "has dynamic tables, which FBGEMM lacks",
        ),
        (["--out", run[0], "--resume", "--hash-ids"], "has dynamic tables"),
        ([days[1], "--from", run[0], "--ignore", "item"], "only with the columns that share"),
    ]:
        assert message in refusal("train", *options)


def split_of(path, dense, ids):
    rows = Rows.of(np.arange(dense.shape[1]) % 2, dense.astype(np.float32), ids, [])
    return Split(spool.Spool(rows.widths, [(path, [spool.append(path, rows)])]), False, 0)


def test_a_table_has_rows_for_all_ids_though_most_are_not_in_the_sample(monkeypatch):
    monkeypatch.setattr(sizes, "SAMPLE_BLOCKS", 20)
    monkeypatch.setattr("recsys_tools.data.order._SAMPLED_VALUES", 20_000)
    rng, count = np.random.default_rng(0), 200_000
    columns = [rng.zipf(1.2, count), np.arange(count) // 30, rng.integers(500, size=count)]
    ids = mix(np.array(columns, np.uint64)) >> np.uint64(1)
    with spool.temporary_file() as path:
        counts = sizes.count_ids(split_of(path, np.empty((0, count)), ids), [[0], [1], [2], [1, 2]])
    for own, found in zip([*columns, columns[1:]], counts, strict=True):
        assert len(np.unique(own)) <= sizes.dynamic_rows(found.at_most) < 2.5 * len(np.unique(own))


def test_the_largest_tables_give_way_to_the_free_memory(tmp_path, monkeypatch, capsys):
    rows = [[str(n // 3 % 2), f"u{n // 2}", f"i{n % 2000}"] for n in range(20_000)]
    request = Request(
        {"files": [write(tmp_path / "a.csv", as_text([["click", "user", "item"], *rows]))]}
    )
    monkeypatch.setattr(memory_cap, "available_bytes", lambda: 4 * 124 * 8000)
    with prepare_job(request) as job:
        assert job.record.features.table_rows == [3072, 8000 - 3072]
    assert "to fit the free memory: user." in capsys.readouterr().err


def test_a_stand_in_for_a_missing_number_does_not_set_the_scale():
    counts = np.arange(1000.0) % 50
    columns = [np.where(counts < 10, value, counts) for value in (np.nan, -9999, 999, -1, 99)]
    with spool.temporary_file() as path:
        dense = np.array([*columns[:-1], columns[-1] + 30 * (counts >= 10)])
        features = fit_features(split_of(path, dense, np.empty((0, 1000))), labels=1)
    assert features.stand_ins == [[1, -9999], [2, 999]]
    assert features.means[:3] == [features.means[0]] * 3
