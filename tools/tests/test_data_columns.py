"""Labels, the guess of each column's role, and the hash of ids."""

import random

import pyarrow as pa
import pytest

from recsys_tools.data.ids import canonical, hash_text
from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, read, write


def plain_hash(text):
    def mix(value):
        value %= 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    data = text.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data) or 1, 8)]
    total = sum(mix(word + place * 0x9E3779B97F4A7C15) for place, word in enumerate(words, 1))
    return mix(total + len(data)) >> 32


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
    assert schema.dense == ["age", "weight"]
    assert schema.categorical == ["event", "shop", "userId"]
    assert schema.multi_hot == ["genres"]
    assert schema.ignored == {"day": "date", "row": "row id", "session": "row id"}
    assert "day (date), row (row id), session (row id)" in capsys.readouterr().err


def test_flags_override_the_guess(ratings):
    flags = {"dense": ["SHOP"], "categorical": ["5,day"], "ignore": ["w*", "genres"]}
    schema, _ = read(ratings[0], label="rating>=4", **flags)
    assert (schema.dense, schema.multi_hot) == (["shop"], [])
    assert schema.categorical == ["age", "day", "event", "userId"]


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
