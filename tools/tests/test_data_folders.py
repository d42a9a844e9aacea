"""Which files are read: of folders, partitions and lake tables, and beside `--test`."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, read, write


def day(seed, header=True):
    return as_text([HEADER] * header + click_rows(40, seed))


def rows_of(tmp_path, *seeds):
    return read(write(tmp_path / "expected", "".join(day(n, n == seeds[0]) for n in seeds)))[1]


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)


@pytest.fixture
def logs(tmp_path):
    for name, seed in {"a.csv": 0, "b.csv": 1, "new/c.csv": 2}.items():
        write(tmp_path / "logs" / name, day(seed))
    return tmp_path / "logs"


def test_a_folders_data_is_read_whatever_its_names(tmp_path, capsys):
    data = ["1.csv", "2.log", "3_license_ads.csv", "4_licenses.txt", "5.out"]
    for seed, name in enumerate(data):
        write(tmp_path / "logs" / name, day(seed, header=name != "5.out"))
    others = {
        "1.csv.bak": day(0),
        "_temporary/9.csv": day(9),
        "about_readme.txt": "Clicks\nof one day\nwith a, b, c, d, e, f\nand so on\n",
        "job.log": "10:00,1 started\n10:01,2 done\n",
        "run/settings.json": "{}",
        "run/.lock": "",
        "run/scores.txt": "0.5\n",
    }
    for name, content in others.items():
        write(tmp_path / "logs" / name, content)
    assert read(tmp_path / "logs")[1] == rows_of(tmp_path, *range(5))
    notes = capsys.readouterr().err
    assert all(f"logs/{name.split('/')[0]}" in notes for name in others)


@pytest.mark.parametrize("name", ["day_2.json", "more.jsonl"])
def test_rows_in_a_format_that_cannot_be_read_are_not_skipped(name, tmp_path):
    write(tmp_path / "day_1.csv", day(0))
    write(tmp_path / name, '{"click": 1}\n')
    with pytest.raises(UserError, match=f"{name}: line 1: this is JSON"):
        read(tmp_path)


def test_a_run_may_be_kept_among_its_data(logs, tmp_path):
    for name in ("settings.json", "tbe_stats.jsonl", "checkpoints/1", "tensorboard/events.0"):
        write(logs / name, '{"a": 1}')
    assert read(logs)[1] == rows_of(tmp_path, 0, 1, 2)


def test_no_spelling_or_copy_of_a_test_file_is_trained_on(logs, tmp_path):
    (tmp_path / "soft").symlink_to(logs / "new")
    os.link(logs / "new/c.csv", tmp_path / "hard")
    write(tmp_path / "copy.gz", gzip.compress(day(2).replace(",", ";").encode()))
    (logs / "z_latest.csv").symlink_to(logs / "b.csv")
    expected = rows_of(tmp_path, 0, 1)
    for name in ("logs/new/c.csv", "logs/new/../new", "soft", "hard", "copy.gz"):
        assert read(logs, test_files=[str(tmp_path / name)])[1] == expected
        with pytest.raises(UserError, match=r"c\.csv: --test has the same rows"):
            read(logs / "new", test_files=[str(tmp_path / name)])


def test_partition_folders_are_columns(tmp_path):
    table, rows = tmp_path / "seed=1", "0,a\n1,a\n0,b\n1,b\n"
    folders = {
        "slot=__HIVE_DEFAULT_PARTITION__/_hour=3": ",3",
        "slot=a%2Fb/_hour=3": "a/b,3",
        "slot=top/_hour=20": "top,20",
    }
    files = [write(table / folder / "0.csv", "click,user\n" + rows) for folder in folders]
    flat = "".join(rows.replace("\n", f",{values}\n") for values in folders.values())
    expected = read(write(tmp_path / "flat.csv", "click,user,slot,_hour\n" + flat))[1]
    schema, found = read(table, cache=tmp_path / "cache")  # All three files have one content.
    assert (found, read(*files)[1]) == (expected, expected)
    assert schema.ignored == {"seed": "one partition"}
    assert "seed" in read(table, categorical=["seed"])[0].categorical
    with pytest.raises(UserError, match="no column 'slot'"):
        read(table, write(tmp_path / "_hour=4/0.csv", "click,user\n" + rows))


def test_the_label_may_be_a_partition(tmp_path):
    for click in (0, 1):
        write(tmp_path / f"click={click}/0.csv", "a\tb\n" * 20)
    assert [
        row["label"] for row in read(tmp_path, split="random", header=False, label="click")[1]
    ] == [0] * 20 + [1] * 20


def commit(table, version, add=(), remove=(), **fields):
    actions = [{"add": {"path": path, **fields}} for path in add]
    actions += [{"remove": {"path": path}} for path in remove]
    write(table / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


@pytest.fixture
def delta(tmp_path):
    """Files 1 and 3 count: 0 was removed, and 2 was never committed."""
    table = tmp_path / "table"
    for number in range(4):
        write_parquet(
            table / f"a b/{number}.parquet", {"click": [0, 1] * 5, "n": [number + 5] * 10}
        )
    commit(table, 0, ["a%20b/0.parquet", "a%20b/1.parquet"])
    commit(table, 1, remove=["a%20b/0.parquet"])
    commit(table, 2, [(table / "a b/3.parquet").as_uri(), "a%20b/1.parquet"], ["a%20b/1.parquet"])
    return table


def files_read(*paths):
    return [int(row["dense"][0]) - 5 for row in read(*paths)[1][::10]]


def test_a_delta_table_gives_its_latest_version_however_it_is_named(delta, tmp_path):
    (tmp_path / "link.parquet").symlink_to(delta / "a b/0.parquet")
    for paths in (
        [delta],
        [delta / "a b"],
        [tmp_path / "link.parquet", *sorted(delta.glob("a*/*"))],
    ):
        assert files_read(*paths) == [1, 3]
    with pytest.raises(UserError, match="no longer in the Delta table"):
        read(delta / "a b/0.parquet")


@pytest.mark.parametrize("kind", ["single", "in parts", "with a sidecar"])
def test_a_checkpoint_stands_for_the_commits_before_it(kind, delta):
    log, adds = delta / "_delta_log", {"add": [{"path": "a%20b/1.parquet"}, None]}
    (log / f"{0:020}.json").unlink()
    name = f"{1:020}.checkpoint"
    if kind == "single":
        write_parquet(log / f"{name}.parquet", adds)
    elif kind == "in parts":
        write_parquet(log / f"{name}.{1:010}.{2:010}.parquet", {"txn": [1]})
        write_parquet(log / f"{name}.{2:010}.{2:010}.parquet", adds)
    else:
        write(log / f"{name}.80a083e8-7026.json", '{"sidecar": {"path": "s.parquet"}}')
        write_parquet(log / "_sidecars/s.parquet", adds)
    commit(delta, 2, ["a%20b/3.parquet"])
    write(log / f"{2:020}.checkpoint.{1:010}.{2:010}.parquet", "half written")
    assert files_read(delta) == [1, 3]


MAPPED = json.dumps({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: commit(table, 3, ["a%20b/1.parquet"], deletionVector={"x": 1}), "PURGE"),
        (lambda table: commit(table, 3, ["s3://bucket/4.parquet"]), "4.parquet is not in the"),
        (lambda table: commit(table, 4), "version 3 is missing"),
        (lambda table: write(table / f"_delta_log/{3:020}.json", "{"), "cannot read the Delta"),
        (lambda table: write(table / f"_delta_log/{3:020}.json", MAPPED), "maps its columns"),
    ],
)
def test_a_delta_table_that_cannot_be_followed_is_refused(change, message, delta):
    change(delta)
    with pytest.raises(UserError, match=message):
        read(delta)


@pytest.mark.parametrize("marker", ["metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_other_lake_tables_are_refused(marker, tmp_path):
    write(tmp_path / marker, "{}")
    write_parquet(tmp_path / "data/0.parquet", {"click": [0, 1] * 5, "n": range(10)})
    for path in (tmp_path, tmp_path / "data", tmp_path / "data/0.parquet"):
        with pytest.raises(UserError, match=r"(Iceberg|Hudi) table, .* plain Parquet"):
            read(path)
