"""The exported program hashes each cell as the readers do, or refuses it."""

import random
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import torch

from recsys_tools.data.chunks import Chunk, Oddities
from recsys_tools.data.labels import Label
from recsys_tools.data.schema import Schema
from recsys_tools.scoring.refusals import Refusal, Refusals
from recsys_tools.scoring.torch_ids import Hasher

from .serving import padded

SCRIPTS = [
    *("ÄNNE", "Straße", "İSTANBUL", "ΟΔΌΣ", "МОСКВА", "Việt Nam", "서울특별시", "ｶﾞｲﾄﾞ", "हिन्दी"),  # noqa: RUF001
    *("ﬁ½™", "\ufdfa", "😀", "a\u0307\u0323", "\u0301a", "\ufeff a\xa0b\u3000", "\U000e0041"),
]
NUMBERS = [
    *(" 260", "260.0", "260,0", "+260.00", "-007.0", "-0.00", "1.10", "1,5", "1'234", "1.234"),
    *("1,234.50", "192.168.100.200", "10.0.0.1", "12e45678", "\uff10\uff17", "−5", ".5", "5."),
    *("1" * 41 + ".00", "", "\0a\0b", "['a[1]']", '"b"', "[]"),
]


def schema_of(kind, keep_case=False):
    dense, lists = ["x"] * (kind == "number"), ["x"] * (kind == "list")
    ids = ["x"] * (kind != "list")
    return Schema(
        ["x"],
        [Label("y")],
        dense,
        ids,
        lists,
        ["|"] * len(lists),
        {},
        cased=["x"] * keep_case,
        hash_ids=kind == "number" or keep_case,
    )


def hashed(schema, cells, decimal=None, number=torch.nan):
    """The program's hashes, and its refusal."""
    text, refusals = padded([[[cell]] for cell in cells]), Refusals(torch.tensor(0))
    numbers = torch.full((len(cells), len(schema.dense)), number, dtype=torch.float64)
    inputs = (None, text) if schema.multi_hot else (text[:, 0], None)
    ids, items = Hasher(schema, decimal)(numbers, *inputs, refusals)
    hashes = ids.flatten() if items is None else items[items >= 0]
    return hashes.tolist(), [None, *Refusal][refusals.code]


def read(schema, cells, decimal=None):
    table = pa.record_batch({"x": cells})
    chunk = Chunk("", table, np.arange(len(cells)), decimals={"x": decimal or ""})
    rows = schema.encode(chunk, Oddities(), labelled=False)
    return (rows.items if schema.multi_hot else rows.ids[:, 0]).tolist()


@pytest.mark.parametrize(
    ("kind", "keep_case", "decimal"), [("id", False, "."), ("id", True, ","), ("list", False, None)]
)
def test_every_spelling_has_the_readers_hash(kind, keep_case, decimal):
    rng, schema = random.Random(0), schema_of(kind, keep_case)
    characters = [chr(code) for code in (*range(0xA0, 0x340), *range(0x1100, 0x11C3))]
    parts = ["0", "1", "26", "000", "123", ".", ".0", ",", "'", " ", "-", "+", "\uff12", "[", "A"]
    cells = SCRIPTS + [unicodedata.normalize("NFD", cell) for cell in SCRIPTS] + NUMBERS
    for alphabet in (characters, parts):
        cells += ["".join(rng.choices(alphabet, k=rng.randint(1, 5))) for _ in range(2000)]
    assert hashed(schema, cells, decimal) == (read(schema, cells, decimal), None)


@pytest.mark.parametrize("keep_case", [False, True])
def test_text_among_numbers_is_missing_or_a_word(keep_case):
    cells = [
        "",
        "NA",
        " n/A",
        "NULL",
        "\\N",
        "-",
        "?",
        "\u2014",
        "Many",
        "18-24",
        "50+",
        "1.0.1",
        "#",
    ]
    schema = schema_of("number", keep_case)
    assert hashed(schema, cells) == (read(schema, cells), None)
    assert hashed(schema, ["$7"], number=7) == (read(schema, ["$7"]), None)


def test_an_id_that_cannot_be_spelled_like_the_readers_is_refused():
    for kind, refusal, cells in [
        ("id", Refusal.EXPONENT, ["2.6E+02", "1e+16"]),
        ("id", Refusal.AMBIGUOUS, ["1,234"]),
        ("id", Refusal.IOTA, ["\u1fb3\u0301"]),
        ("id", Refusal.NOT_UTF_8, ["a\udcc3", "\udca4a", "\udcc0\udc80", "\udcc4nne"]),
        ("number", Refusal.NUMBER_AS_TEXT, ["7", "$7", "(5)", "5-", "5 %", "1e5", "1,5", "True"]),
    ]:
        for cell in cells:
            assert hashed(schema_of(kind), ["a", cell])[1] == refusal, cell
