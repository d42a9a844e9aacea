"""Labels, the guess of each column's role, and the hash of ids."""

import random
import re
import struct

import numpy as np
import pyarrow as pa
import pytest

from recsys_tools.data import sources
from recsys_tools.data.ids import canonical, hash_numbers, hash_text
from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, read, write


def plain_mix(value):
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def plain_hash(text):
    data = text.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data) or 1, 8)]
    total = sum(plain_mix(word + place * 0x9E3779B97F4A7C15) for place, word in enumerate(words, 1))
    return plain_mix(total + len(data)) >> 32


def test_hashes_never_change():
    known = {
        "": 1210155558,
        "260": 780105715,
        "68fd1e64": 1569623883,
        "são paulo, a longer id": 647508157,
    }
    assert hash_text(pa.array(list(known))).tolist() == list(known.values())


@pytest.mark.parametrize("longest", [8, 40])
def test_the_hash_is_its_documented_formula(longest):
    rng = random.Random(longest)
    alphabet = "ab0" if longest == 8 else "ab0é字"
    cells = ["".join(rng.choices(alphabet, k=rng.randint(0, longest))) for _ in range(300)]
    assert hash_text(pa.array(cells)[7:]).tolist() == list(map(plain_hash, cells[7:]))


def test_an_id_has_one_spelling():
    spellings = {
        " 260.0": "260",
        "2.6E+02": "260",
        "1,234": "1234",
        "007": "007",
        "12e45678": "12e45678",
        "1.10": "1.10",
        "Straße": "strasse",
        None: "",
    }
    assert canonical(pa.array(list(spellings)), ".", False).to_pylist() == [*spellings.values()]
    assert canonical(pa.array([1e15, None]), ".", False).to_pylist() == ["1" + "0" * 15, ""]
    assert canonical(pa.array(["aB"]), ".", keep_case=True).to_pylist() == ["aB"]


@pytest.fixture
def ratings(tmp_path):
    rng = random.Random(0)
    rows = [
        {
            "row": str(number),
            "session": f"s{rng.getrandbits(60):x}",
            "userId": "guest" if number % 50 == 7 else str(rng.randrange(30)),
            "shop": str(rng.randrange(100)),
            "age": str(round(rng.gauss(40, 8))),
            "weight": f"{rng.random():.4f}",
            "genres": "|".join(rng.sample("abcdef", rng.randint(1, 3))),
            "day": f"{rng.randint(1, 28)} March 2024",
            "event": rng.choice(["Buy", "view"]),
            "rating": str(rng.randint(1, 10) / 2),
        }
        for number in range(1000)
    ]
    return write(tmp_path / "ratings.csv", as_text([rows[0], *map(dict.values, rows)])), rows


def test_roles_are_guessed_and_printed(ratings, capsys):
    schema, _ = read(ratings[0], label="rating>=4")
    assert (schema.dense, schema.binned) == (["age", "shop", "weight"], ["weight"])
    assert schema.categorical == ["age", "event", "shop", "userId"]
    assert schema.multi_hot == ["genres"]
    assert schema.ignored == {"day": "date", "row": "row id", "session": "row id"}
    assert "day (date), row (row id), session (row id)" in capsys.readouterr().err


def test_flags_override_the_guess(ratings):
    flags = {"dense": ["SHOP"], "categorical": ["5,day"], "ignore": ["w*", "genres"]}
    schema, _ = read(ratings[0], label="rating>=4", **flags)
    assert (schema.dense, schema.multi_hot) == (["shop"], [])
    assert schema.categorical == ["age", "day", "event", "userId"]
    schema, _ = read(ratings[0], label="rating>=4", dense=["weight"], categorical=["weight"])
    assert "weight" in set(schema.dense) & set(schema.categorical)


def read_column(tmp_path, cells, name="x", **settings):
    rows = [[str(n % 2), cell] for n, cell in enumerate(cells)]
    return read(write(tmp_path / "a.tsv", as_text([["label", name], *rows], "\t")), **settings)


def test_a_number_is_one_id_however_it_is_written_and_a_word_is_another(tmp_path, capsys):
    cells = ["7", "7.0", "$7", "007", "8", "0", "-0", "", "NA", "unknown", "UNKNOWN", "other"]
    _, rows = read_column(tmp_path, [*cells, *map(str, range(20, 90, 3))])
    ids = [row["ids"][0] for row in rows[: len(cells)]]
    assert list(map(ids.index, ids)) == [0, 0, 0, 0, 4, 5, 5, 7, 7, 9, 9, 11]
    assert [row["dense"][0] for row in rows[:12]] == [7, 7, 7, 7, 8, 0, 0, *[None] * 5]
    assert "not numbers, used only as ids: 3, the first at line 11" in capsys.readouterr().err


def test_a_numbers_hash_is_its_documented_formula():
    values = [260.0, 0.1, -3e15]
    bits = [struct.unpack("Q", struct.pack("d", x))[0] for x in (260, np.float32(0.1), -3e15)]
    expected = [plain_mix(each + 0x9E3779B97F4A7C15) >> 32 for each in bits]
    assert hash_numbers(np.array(values)).tolist() == expected


@pytest.mark.parametrize("mark", ["\N{EM DASH}", "\N{EN DASH}", "--", ".", "n.a."])
def test_a_mark_among_prices_is_a_missing_price(mark, tmp_path):
    cells = [mark if n % 3 else f"{n}.25" for n in range(90)]
    schema, rows = read_column(tmp_path, cells)
    assert schema.categorical == []
    assert [row["dense"][0] for row in rows] == [None if n % 3 else n + 0.25 for n in range(90)]


@pytest.mark.parametrize("words", [("none", "airbag"), ("+", "-"), ("st paul", "oslo", "a/b")])
def test_words_and_marks_with_no_numbers_are_categories(words, tmp_path):
    schema, _ = read_column(tmp_path, words * 30)
    assert (schema.dense, schema.categorical) == ([], ["x"])


@pytest.mark.parametrize("separator", "^|;# \x02")
def test_lists_are_split_whatever_joins_them(separator, tmp_path):
    rng = random.Random(0)
    lists = [[f"n{rng.randrange(9)}" for _ in range(rng.randint(1, 4))] for _ in range(200)]
    _, rows = read_column(tmp_path, map(separator.join, lists))
    assert [row["bag0"] for row in rows] == [list(map(plain_hash, each)) for each in lists]


def test_a_list_that_the_sample_does_not_show_is_split_under_multi_hot(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SAMPLE_ROWS", 10)
    _, rows = read_column(tmp_path, ["a"] * 19 + ["b^c"], multi_hot=["x"])
    assert rows[-1]["bag0"] == [plain_hash("b"), plain_hash("c")]


def test_a_header_may_declare_types(tmp_path):
    header = ["age:token", "title:token_seq", "rating:float", "seen:float", "marks:float_seq"]
    rows = [[str(n % 7), f"The Film {n}", str(n % 5), str(n % 9), "1.5 2"] for n in range(40)]
    write(tmp_path / "set/films.inter", as_text([header, *rows], "\t"))
    schema, rows = read(tmp_path / "set", label="rating>=3")
    assert [schema.categorical, schema.multi_hot, schema.dense] == [[header[n]] for n in (0, 1, 3)]
    assert rows[7]["bag0"] == list(map(plain_hash, ["the", "film", "7"]))


def test_rounded_ids_are_accepted_with_a_flag(tmp_path):
    cells = [f"0{n % 9}X" for n in range(38)] + ["9.78E+12"] * 2
    with pytest.raises(UserError, match=r"line 40: .* --allow-rounded-ids"):
        read_column(tmp_path, cells)
    _, rows = read_column(tmp_path, cells, allow_rounded_ids=True)
    assert rows[-1]["ids"] == [plain_hash("9780000000000")]


def test_the_later_numbers_of_a_very_wide_file_get_no_table(tmp_path):
    rows = [[str(n % 2), *[str(n % 5)] * 600] for n in range(20)]
    schema, _ = read(write(tmp_path / "wide.csv", as_text(rows)))
    assert (len(schema.dense), len(schema.categorical)) == (600, 128)


def test_a_column_that_gives_the_label_away_is_warned_of(tmp_path, capsys):
    rng = random.Random(0)
    rows = [
        [*row, ["1", "0"][y], ["", f"{rng.random():.3f}"][y], ["left", "paid"][y], ["a", "a|b"][y]]
        for row in click_rows()
        for y in [int(row[0])]
    ]
    header = [*HEADER, "nonclk", "spent", "state", "steps"]
    read(write(tmp_path / "log.csv", as_text([header, *rows])))
    warned = re.findall(r"warning: '(\w+)' alone predicts", capsys.readouterr().err)
    assert sorted(warned) == header[6:]


@pytest.mark.parametrize(
    ("label", "is_positive"),
    [
        ("rating>=4", lambda row: float(row["rating"]) >= 4),
        ("Rating < 2.5", lambda row: float(row["rating"]) < 2.5),
        ("event=buy", lambda row: row["event"] == "Buy"),
        ("event!='buy'", lambda row: row["event"] != "Buy"),
    ],
)
def test_a_label_may_be_a_test(label, is_positive, ratings):
    path, rows = ratings
    assert [row["label"] for row in read(path, label=label)[1]] == list(map(is_positive, rows))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "found no label .* --label 'rating>=4'"),
        ({"label": "stars"}, "'stars' is not among row, session"),
        ({"label": "rating"}, "line 2: .* is not 0 or 1"),
        ({"label": "rating>high"}, "needs a number"),
        ({"label": "rating>9"}, "single class"),
        ({"label": "row>=900"}, "training row.* single class .* --split random"),
        ({"label": "rating>3", "dense": ["rating"]}, "which is the label"),
        ({"label": "rating>3", "dense": ["age"], "ignore": ["age"]}, "both name 'age'"),
        ({"label": "rating>3", "ignore": ["*"]}, "no column is left"),
    ],
)
def test_unusable_choices_are_explained(settings, message, ratings):
    with pytest.raises(UserError, match=message):
        read(ratings[0], **settings)


def test_the_label_is_found_without_a_header_but_never_picked_among_two(tmp_path):
    rows = click_rows()
    schema, read_rows = read(write(tmp_path / "bare.csv", as_text([row[::-1] for row in rows])))
    assert (schema.label.column, len(read_rows)) == ("column_6", 300)
    both = [["conversion", *HEADER], *([row[0], *row] for row in rows)]
    with pytest.raises(UserError, match="could be any of conversion, click"):
        read(write(tmp_path / "two.csv", as_text(both)))
