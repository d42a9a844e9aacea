"""Labels, the guess of each column's role, and the hash of ids."""

import random
import re
import string
import struct
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from recsys_tools.data import sources
from recsys_tools.data.ids import canonical_ids, hash_numbers, hash_text
from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, read, write

BASE_62 = string.digits + string.ascii_letters


def plain_mix(value):
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def plain_hash(text, bits=63):
    data = text.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data) or 1, 8)]
    total = sum(
        plain_mix(word + position * 0x9E3779B97F4A7C15) for position, word in enumerate(words, 1)
    )
    return plain_mix(total + len(data)) >> 64 - bits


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
    for bits in (32, 63):
        expected = [plain_hash(cell, bits) for cell in cells[7:]]
        assert hash_text(pa.array(cells)[7:], bits).tolist() == expected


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
    assert canonical_ids(pa.array(list(spellings)), ".", False).to_pylist() == [*spellings.values()]
    assert canonical_ids(pa.array([1e15, None]), ".", False).to_pylist() == ["1" + "0" * 15, ""]
    assert canonical_ids(pa.array(["aB"]), ".", keep_case=True).to_pylist() == ["aB"]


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
    assert schema.times == ["day"]
    assert schema.ignored == {"row": "row id", "session": "row id"}
    assert "row (row id), session (row id)" in capsys.readouterr().err


def test_flags_override_the_guess(ratings):
    flags = {"dense": ["SHOP"], "categorical": ["5,day"], "ignore": ["w*", "genres"]}
    schema, _ = read(ratings[0], label="rating>=4", **flags)
    assert (schema.dense, schema.multi_hot) == (["shop"], [])
    assert schema.categorical == ["age", "day", "event", "userId"]
    schema, _ = read(ratings[0], label="rating>=4", dense=["weight"], categorical=["weight"])
    assert "weight" in set(schema.dense) & set(schema.categorical)


def read_column(tmp_path, cells, name="x", **settings):
    rows = [[str(n // 2 % 2), cell] for n, cell in enumerate(cells)]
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
    expected = [plain_mix(word + 0x9E3779B97F4A7C15) >> 32 for word in bits]
    assert hash_numbers(np.array(values)).tolist() == expected


@pytest.mark.parametrize("mark", ["\N{EM DASH}", "\N{EN DASH}", "--", ".", "n.a."])
def test_punctuation_among_prices_is_a_missing_price(mark, tmp_path):
    cells = [mark if n % 3 else f"{n}.25" for n in range(90)]
    schema, rows = read_column(tmp_path, cells)
    assert schema.categorical == []
    assert [row["dense"][0] for row in rows] == [None if n % 3 else n + 0.25 for n in range(90)]


@pytest.mark.parametrize("words", [("none", "airbag"), ("+", "-"), ("st paul", "oslo", "a/b")])
def test_words_and_punctuation_with_no_numbers_are_categories(words, tmp_path):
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


def random_ids(length, count=40):
    rng = random.Random(length)
    return ["".join(rng.choices(BASE_62, k=length)) for _ in range(count)]


@pytest.mark.parametrize(
    ("cells", "is_apart"),
    [
        (["a0Bx", "k9Qz"], True),
        (["abXY", "ABxy"], True),
        ([f"001D000000{each}" for each in BASE_62], True),
        ([a + b for a in "123" for b in BASE_62], True),
        ([f"https://example.com/{each}" for each in random_ids(6)], True),
        ([f"{each}|{each[::-1]}" for each in random_ids(3)], True),
        ([re.sub(r"\d", "", each) for each in random_ids(8)], True),
        (["Oslo", "OSLO", "New York", "McAllen", "Us", "us"], False),
        (["iOS", "tvOS", "macOS", "Android", "iPhone12Pro", "GalaxyS21", "addToCart"], False),
        (["PhD", "BSc", "MSc", "phd"], False),
        (["68fd1e64", "68FD1E64", "0xAb58c1De", "U12", "u12", "Item_7", "4G", "5Gb"], False),
        (["Pixel6a", "iPhone5s", "User12x@example.com", "A8fd1e64", "68Fd1E64"], False),
    ],
)
def test_case_tells_ids_apart_but_not_words(cells, is_apart, tmp_path):
    log = as_text([["label", "x"], *([str(y), cell] for cell in cells for y in (0, 1))], "\t")
    files = write(tmp_path / "a.tsv", log), write(tmp_path / "b.tsv", "label\tx\n0\tQ\n1\tq\n")
    with mock.patch.object(sources, "_SAMPLE_ROWS", 2 * len(cells)):
        *_, upper, lower = read(*files, split="random", test_fraction=0.5, seed=1)[1]
    assert (upper | {"label": 0} != lower | {"label": 0}) == is_apart


@pytest.mark.parametrize("keep_case", [False, True])
def test_an_option_settles_the_case_for_all_columns(keep_case, tmp_path):
    log = as_text([["label", "x", "z"], *[["0", "a0Bx", "Oslo"], ["1", "a0BX", "OSLO"]] * 5])
    first, second, *_ = read(write(tmp_path / "a.csv", log), keep_case=keep_case)[1]
    assert np.not_equal(first["ids"], second["ids"]).tolist() == [keep_case] * 2


LEAKS = {
    "nonclk": lambda y, rng: 1 - y,
    "x1": lambda y, rng: int(y and rng.random() < 0.1),
    "x2": lambda y, rng: "" if rng.random() < 0.1 else y * rng.randrange(3) * rng.random(),
    "x3": lambda y, rng: round(rng.gauss(9 * y, 1), 3),
    "buy": lambda y, rng: int(rng.random() < (0.1 if y else 0.004)),
    "skipped": lambda y, rng: int(not y and rng.random() < 0.3),
    "dwell_ms": lambda y, rng: round(rng.expovariate(0.1 if y else 1), 3),
    "order_id": lambda y, rng: rng.getrandbits(9) if y and rng.random() < 0.3 else "",
    "state": lambda y, rng: rng.choice(["left", "seen", "paid" if y else "seen"]),
    "steps": lambda y, rng: rng.choice(["a", "a|b" if y else "a"]),
    "reason": lambda y, rng: "" if y else f"r{rng.randrange(40)}",
    "trail": lambda y, rng: f"e{rng.randrange(40)}|start" + "|end" * y,
    "action_id": lambda y, rng: rng.randrange(2) + 2 * y,
}
HONEST = {
    "strong": lambda y, rng: y if rng.random() < 0.95 else 1 - y,
    "score": lambda y, rng: round(rng.gauss(2.4 * y, 1), 3),
    "in_stock": lambda y, rng: int(y or rng.random() < 0.5),
    "past_clicks": lambda y, rng: rng.randrange(5) + 2 * y,
    "purchased": lambda y, rng: int(rng.random() < 0.2 + 0.2 * y),
    "item": lambda y, rng: f"i{rng.randrange(4)}{y}",
    "x4": lambda y, rng: f"i{rng.randrange(20)}{y}",
    "x5": lambda y, rng: int(rng.random() < 0.003),
}


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    """Sorted by the label, so that its first rows show nothing."""
    rng, makers = random.Random(0), LEAKS | HONEST
    rows = [
        [*row, *(str(make(int(row[0]), rng)) for make in makers.values())]
        for row in sorted(click_rows(1500), key=lambda row: row[0])
    ]
    return write(tmp_path_factory.mktemp("leaky") / "a.csv", as_text([[*HEADER, *makers], *rows]))


def test_columns_that_give_the_label_away_are_left_out(leaky, capsys):
    options = {"label": "click", "split": "random"}
    schema, rows = read(leaky, **options)
    assert schema.ignored.keys() == LEAKS.keys()
    assert set(re.findall(r"Left out '(\w+)'", capsys.readouterr().err)) == LEAKS.keys()
    assert rows == read(leaky, ignore=list(LEAKS), **options)[1]


def test_a_leak_stays_if_a_flag_names_it(leaky, tmp_path, capsys):
    schema, _ = read(leaky, label="click", split="random", dense=["buy"], multi_hot=["steps"])
    assert schema.ignored.keys() == LEAKS.keys() - {"buy", "steps"}
    assert re.findall(r"warning: '(\w+)'", capsys.readouterr().err) == ["buy", "steps"]
    with pytest.raises(UserError, match=r"no column is left .* nonclk gives the label away"):
        read(write(tmp_path / "a.csv", "click,nonclk\n" + "0,1\n1,0\n" * 20))


def test_a_label_may_have_comparison_signs_in_its_value_or_name(tmp_path):
    log = "job,income,age>40\n" + "a,>50K,1\na,<=50K,1\nb,<=50K,0\nb, >50K,0\n" * 4
    path = write(tmp_path / "a.csv", log)
    for label in ("income==>50K", "income=>50K", "Income != <=50K", "income=='>50k'"):
        assert [row["label"] for row in read(path, label=label)[1][:4]] == [1, 0, 0, 1]
    assert [row["label"] for row in read(path, label="age>40==0")[1][:4]] == [0, 0, 1, 1]
    for label in (">50K", "income>50K"):
        with pytest.raises(UserError, match="write 'income==>50K'"):
            read(path, label=label)


@pytest.mark.parametrize(
    ("first", "later", "missing"),
    [
        ("discount,discount_%", "discount,other", "discount_%"),
        ("discount,discount_%", "Discount %,other", "discount"),
        ("discount_%,b", "discount,b", "discount_%"),
        ("price_$,b", "price_€,b", "price_$"),
        ("f_1_12,f_11_2", "f_1_12,other", "f_11_2"),
        ("Click,b", "other,b", "Click"),
    ],
)
def test_a_missing_column_is_not_filled_from_a_similar_name(first, later, missing, tmp_path):
    rows = "0,1,2\n1,3,5\n" * 5
    files = [
        write(tmp_path / n, f"click,{names}\n{rows}") for n, names in [("a", first), ("b", later)]
    ]
    with pytest.raises(UserError, match=f"b: no column '{re.escape(missing)}'"):
        read(*files, label="click")


def test_similar_names_match_when_both_are_spelled_differently(tmp_path):
    first = write(tmp_path / "a", "click,discount,discount_%\n" + "0,1,2\n1,3,5\n" * 2)
    later = write(tmp_path / "b", "Click,Discount (%),DISCOUNT\n" + "0,2,1\n1,5,3\n" * 2)
    rows = read(first, later)[1]
    assert rows[4:] == rows[:4]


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
        ({"label": "rating=>4"}, "write a test like"),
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
    assert (schema.labels[0].column, len(read_rows)) == ("column_6", 300)
    both = [["conversion", *HEADER], *([row[0], *row] for row in rows)]
    with pytest.raises(UserError, match="could be any of conversion, click"):
        read(write(tmp_path / "two.csv", as_text(both)))
